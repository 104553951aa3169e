"""Speed and memory, beside NumPy and, where installed, torch and JAX: ``python -m benchmarks``."""
