"""Real models, written as people write NumPy, with no thought of precision."""
