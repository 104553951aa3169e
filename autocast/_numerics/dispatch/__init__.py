"""Values that stand for arrays, and the rules by which NumPy's operations treat them."""

from autocast._numerics.dispatch import dispatcher

__all__ = ["dispatcher"]  # Importing it connects `Value` to NumPy's protocols.
