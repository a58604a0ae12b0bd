"""The ranks of a job, their collectives, and layers that are split over them."""

from mpcore.labels import IGNORED
from mpcore.parallel.embedding import VocabParallelEmbedding
from mpcore.parallel.linear import ColumnParallelLinear, RowParallelLinear
from mpcore.parallel.state import Axis, ParallelState
from mpcore.parallel.weights import sharded_state_dict

__all__ = [
    "IGNORED",
    "Axis",
    "ColumnParallelLinear",
    "ParallelState",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "sharded_state_dict",
]
