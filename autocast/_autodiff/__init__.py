"""Reverse-mode gradients of plain NumPy."""

from autocast._autodiff import rules

__all__ = ["rules"]
