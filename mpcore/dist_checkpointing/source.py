"""What every readable format offers: boxes of named tensors, JSON values and attached files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpcore.dist_checkpointing.boxes import Box, box_at, corner, extent, slabs, volume
from mpcore.dist_checkpointing.group import THREADS
from mpcore.dist_checkpointing.memory import BufferPool, as_tensor, copy_in, in_host_memory, raw_array, shaped
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.errors import CheckpointError


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source(ABC):
    """A subclass sets `tensors` and implements `read`; the rest is optional."""

    tensors: Mapping[str, TensorInfo]
    values: Any = MappingProxyType({})  # the saved tree, without its tensors
    files: Mapping[str, bytes] = MappingProxyType({})
    threads: int = THREADS  # how many reads a load runs at once
    fingerprint: str | None = None  # of the contents; a load refuses ranks that differ in it

    @abstractmethod
    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        """Fill `out` with the box of its shape at `offset`.

        `load` passes CPU tensors of the stored dtype, which may be strided, and calls from several threads at once.
        """

    def pieces(self, key: str, box: Box) -> Iterable[Box]:
        """`box` in pieces of at most 8 MiB that are cheap to read one by one."""
        return slabs(box, CHUNK_BYTES // self.tensors[key].dtype.itemsize)


class StoredSource(Source):
    """A source over files of raw bytes. Its `read` takes a tensor on any device, and of any dtype that `load` does."""

    format: str
    path: str

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        if key not in self.tensors:
            raise CheckpointError(f"{self.path} has no tensor {key}")
        shard = ShardedTensor(key, out, self.tensors[key].shape, tuple(offset))
        box = box_at(shard.global_offset, out.shape)
        if not volume(box):
            return
        if in_host_memory(out) and out.dtype == self.tensors[key].dtype:
            self.read_raw(key, box, raw_array(out))
            return
        check_convertible(key, self.tensors[key].dtype, out.dtype)
        buffers = BufferPool(CHUNK_BYTES)
        with torch.no_grad():
            for piece in self.pieces(key, box):
                read_through_buffer(self, shard, piece, buffers)

    @abstractmethod
    def read_raw(self, key: str, box: Box, out: np.ndarray) -> None:
        """Fill a raw array with a box, checking every byte that is read."""

    @abstractmethod
    def verify(self) -> list[str]:
        """Read everything, and describe each damaged file."""


def check_convertible(key: str, stored: torch.dtype, wanted: torch.dtype) -> None:
    if stored != wanted and not (stored.is_floating_point and wanted.is_floating_point):
        raise CheckpointError(f"{key} is stored as {stored} and cannot be loaded as {wanted}")


def read_through_buffer(source: Source, shard: ShardedTensor, piece: Box, buffers: BufferPool) -> None:
    dtype = source.tensors[shard.key].dtype
    with buffers.borrow() as buffer:
        value = as_tensor(shaped(buffer, extent(piece), dtype), dtype)
        source.read(shard.key, corner(piece), value)
        copy_in(shard, piece, value)
