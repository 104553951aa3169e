"""Values that stand for arrays, and the rules by which NumPy's operations treat them."""

from autocast._numerics.dispatch import dispatcher

__all__ = ["dispatcher"]  # importing it connects `Value` to NumPy's protocols
