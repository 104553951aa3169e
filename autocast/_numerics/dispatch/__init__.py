"""Values that stand for arrays, and the rules by which NumPy's operations treat them."""
