"""Prints the instruction sets that this CPU has, other than its best one."""

from autocast._numerics.kernels.backend import native

supported = [name for name, _ in native.instruction_sets() if native.use_instruction_set(name)]
print(*supported[1:])
