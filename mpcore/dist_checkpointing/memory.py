"""Host buffers, and moving bytes between them and tensors of any kind."""

import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from mpcore.dist_checkpointing.boxes import Box, Shape, corner, slabs, slices
from mpcore.dist_checkpointing.tensors import LazyTensor, ShardedTensor, convert

MIB = 1 << 20
_MADV_WIPEONFORK = 18  # Linux's; Python has no name for it
_RAW_TYPES = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}


def allocate(size: int) -> np.ndarray:
    """Page-aligned bytes that go back to the system when dropped."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Huge pages are several times faster to touch for the first time. Pages that a forked data loader shared would
        # be copied at the next write: a second snapshot's worth of memory, and unsafe under direct I/O or a GPU's DMA.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                pages.madvise(advice)
    return np.frombuffer(pages, np.uint8, size)


class BufferPool:
    """Buffers that threads borrow. The one returned last goes out first, while it is still in the cache."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free: list[np.ndarray] = []

    @contextmanager
    def borrow(self) -> Iterator[np.ndarray]:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = allocate(self._size)
        try:
            yield buffer
        finally:
            self._free.append(buffer)


def in_host_memory(data: Tensor | LazyTensor) -> TypeGuard[Tensor]:
    """Whether `raw_array` shows its values. A subclass that wraps other tensors has no memory of its own."""
    return isinstance(data, Tensor) and data.is_cpu and data.data_ptr() != 0 and not (data.is_conj() or data.is_neg())


def raw_array(tensor: Tensor) -> np.ndarray:
    """A host tensor's bits. Unlike `.numpy()`, this takes any dtype and leaves the storage resizable."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "shape": tuple(tensor.shape),
        "strides": tuple([stride * size for stride in tensor.stride()]),
        "typestr": _RAW_TYPES[size],
        "data": (tensor.data_ptr(), False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def shaped(buffer: np.ndarray, shape: Shape, dtype: torch.dtype) -> np.ndarray:
    """The start of a byte buffer, as a raw array."""
    return np.ndarray(shape, _RAW_TYPES[dtype.itemsize], buffer)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).view(dtype)


def window(array: np.ndarray, box: Box, origin: Shape) -> np.ndarray:
    return array[slices(box, origin)] if box else array


def copy_out(shard: ShardedTensor, box: Box, out: np.ndarray, non_blocking: bool = False) -> None:
    """Copy a box of a shard into a raw array."""
    data = shard.data
    if in_host_memory(data):
        np.copyto(out, window(raw_array(data), box, shard.global_offset))
        return
    with _current(data.device):
        for piece in _pieces(box, data):
            target = as_tensor(window(out, piece, corner(box)), data.dtype)
            target.copy_(data[slices(piece, shard.global_offset)], non_blocking=non_blocking)


def copy_in(shard: ShardedTensor, box: Box, value: Tensor) -> None:
    """Set a box of a shard from a host tensor, converting on the shard's device."""
    data = shard.data
    with _current(data.device):
        for piece in _pieces(box, data):
            moved = value[slices(piece, corner(box))].to(data.device)
            data[slices(piece, shard.global_offset)] = convert(moved, data.dtype)


def synchronize(shards: Iterable[ShardedTensor]) -> None:
    """Wait for every stream of the shards' GPUs: worker threads do not share the caller's stream."""
    for device in {shard.data.device for shard in shards}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def _pieces(box: Box, data: Tensor | LazyTensor) -> Iterator[Box]:
    # Temporaries should fit a CPU's cache; on a GPU, launches cost more than they do.
    return slabs(box, (MIB // 2 if data.device.type == "cpu" else 8 * MIB) // data.dtype.itemsize)


def _current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def pin(buffer: np.ndarray, gpu: torch.device, owner: object) -> None:
    """Page-locks `buffer` while `owner` lives. torch's own pinned allocator rounds sizes up to a power of two."""
    with torch.cuda.device(gpu):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, buffer.nbytes, 1))
    weakref.finalize(owner, _unpin, buffer, gpu).atexit = False


def _unpin(buffer: np.ndarray, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):  # a background thread's device is GPU 0, where every rank would make a context
        torch.cuda.cudart().cudaHostUnregister(buffer.ctypes.data)
