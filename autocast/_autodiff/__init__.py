"""Reverse-mode gradients of plain NumPy. Importing the rules enters them in `HANDLERS`."""

from autocast._autodiff import elementwise, formulas, moves, products, reductions, writes

__all__ = ["elementwise", "formulas", "moves", "products", "reductions", "writes"]
