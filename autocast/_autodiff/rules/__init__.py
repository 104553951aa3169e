"""The derivative rules. Importing them enters them in `HANDLERS`."""

from autocast._autodiff.rules import (
    composites,
    elementwise,
    linalg,
    moves,
    products,
    reductions,
    writes,
)

__all__ = ["composites", "elementwise", "linalg", "moves", "products", "reductions", "writes"]
