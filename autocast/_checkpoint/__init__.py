"""Weights in safetensors, GGUF and .npz files."""
