"""The derivative rules. Importing them enters them in `HANDLERS`."""

from autocast._autodiff.rules import elementwise, formulas, moves, products, reductions, writes

__all__ = ["elementwise", "formulas", "moves", "products", "reductions", "writes"]
