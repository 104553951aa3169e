"""Narrow values: formats, casts, `Array` and the kernels under them."""
