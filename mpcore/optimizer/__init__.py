"""AdamW with its state sharded over the data-parallel ranks."""

from mpcore.optimizer.distributed import DistributedOptimizer
from mpcore.optimizer.rates import learning_rate

__all__ = ["DistributedOptimizer", "learning_rate"]
