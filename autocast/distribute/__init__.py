"""Variables that have a copy on each replica."""

from autocast._variables.distributed import DistributedVariable

__all__ = ["DistributedVariable"]
