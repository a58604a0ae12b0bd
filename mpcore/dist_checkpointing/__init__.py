"""Sharded checkpoints for any PyTorch program: atomic, checksummed, and loadable on any layout."""

from mpcore.dist_checkpointing.source import Source, TensorInfo
from mpcore.dist_checkpointing.tensors import LazyTensor, ShardedTensor, to_bfloat16

__all__ = ["LazyTensor", "ShardedTensor", "Source", "TensorInfo", "to_bfloat16"]
