"""Prints the instruction sets that this CPU has, between its best one and portable C."""

from autocast._numerics.kernels.backend import native

supported = [name for name, _ in native.instruction_sets() if native.use_instruction_set(name)]
print(*supported[1:-1])
