"""AdamW with its state sharded over the data-parallel ranks."""

from mpcore.optimizer.distributed import MOMENTS, UPDATES, DistributedOptimizer
from mpcore.optimizer.rates import learning_rate

__all__ = ["MOMENTS", "UPDATES", "DistributedOptimizer", "learning_rate"]
