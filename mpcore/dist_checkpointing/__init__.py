"""Sharded checkpoints for any PyTorch program: atomic, checksummed, and loadable on any layout."""

from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.loading import (
    KeyReport,
    compare_keys,
    differences,
    load,
    load_plain_tensors,
    open_checkpoint,
)
from mpcore.dist_checkpointing.saving import Saver, async_save, save
from mpcore.dist_checkpointing.series import CheckpointSeries, find_latest
from mpcore.dist_checkpointing.source import Source, TensorInfo
from mpcore.dist_checkpointing.tensors import LazyTensor, ShardedTensor, to_bfloat16
from mpcore.errors import CheckpointError

__all__ = [
    "CheckpointError",
    "CheckpointSeries",
    "DamagedCheckpointError",
    "KeyReport",
    "LazyTensor",
    "Saver",
    "ShardedTensor",
    "Source",
    "TensorInfo",
    "async_save",
    "compare_keys",
    "differences",
    "find_latest",
    "load",
    "load_plain_tensors",
    "open_checkpoint",
    "save",
    "to_bfloat16",
]
