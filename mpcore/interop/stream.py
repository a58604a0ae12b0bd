"""A source's tensors on their way to a destination: chosen, cast, counted, and cut into a layout's shards."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from mpcore.dist_checkpointing import ShardedTensor, Source, TensorInfo
from mpcore.dist_checkpointing.boxes import Box, Shape, box_at, corner, extent, slabs, slices, whole
from mpcore.dist_checkpointing.memory import allocate, as_tensor, shaped
from mpcore.dist_checkpointing.plan import CHUNK_BYTES
from mpcore.dist_checkpointing.tensors import convert

_CAST_ELEMENTS = 1 << 17
Progress = Callable[[int, int], object]
"""Takes the bytes that were just converted, and the total. Several threads call it."""


def size_of(info: TensorInfo) -> int:
    return prod(info.shape) * info.dtype.itemsize


class _Scratch(threading.local):
    """Memory that each thread keeps, since touching new pages costs more than a copy."""

    _buffer = np.empty(0, np.uint8)

    def tensor(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Valid until this thread asks again."""
        if len(self._buffer) < (size := size_of(TensorInfo(shape, dtype))):
            self._buffer = allocate(max(size, CHUNK_BYTES))
        return as_tensor(shaped(self._buffer, shape, dtype), dtype)


def in_cached_blocks(shape: Shape) -> Iterator[tuple[slice, ...]]:
    """The indices of blocks whose temporaries stay in a CPU's cache."""
    return (slices(box, (0,) * len(shape)) for box in slabs(whole(shape), _CAST_ELEMENTS))


def _cast(stored: Tensor, out: Tensor) -> None:
    for index in in_cached_blocks(out.shape):
        out[index] = convert(stored[index].float(), out.dtype)  # through fp32, so that fp16 rounds as in the trainer


class Stream(Source):
    def __init__(self, source: Source, dtypes: Mapping[str, torch.dtype], on_progress: Progress) -> None:
        self._source, self._on_progress, self._scratch = source, on_progress, _Scratch()
        self.tensors = {key: TensorInfo(source.tensors[key].shape, dtype) for key, dtype in dtypes.items()}
        self.size = sum(map(size_of, self.tensors.values()))

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        dtype = self._source.tensors[key].dtype
        if dtype == out.dtype:
            self._source.read(key, offset, out)
        else:
            for piece in self._source.pieces(key, box_at(offset, out.shape)):
                stored = self._scratch.tensor(extent(piece), dtype)
                self._source.read(key, corner(piece), stored)
                _cast(stored, out[slices(piece, offset)])
        self._on_progress(out.nbytes, self.size)


class _LazyBox:
    device = torch.device("meta")  # it is in no memory; of data on a CPU, a save would ask for small pieces

    def __init__(self, source: Source, key: str, box: Box, scratch: _Scratch) -> None:
        self._source, self._key, self._corner, self._scratch = source, key, corner(box), scratch
        self.shape, self.dtype = extent(box), source.tensors[key].dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        out = self._scratch.tensor(tuple(part.stop - part.start for part in index), self.dtype)
        self._source.read(self._key, [at + part.start for at, part in zip(self._corner, index, strict=True)], out)
        return out

    def __setitem__(self, index: tuple[slice, ...], value: Tensor) -> None:
        raise TypeError("a source cannot be changed")


def lazy_shards(source: Source, boxes: Mapping[str, Iterable[Box]]) -> list[ShardedTensor]:
    """Shards that a save reads from `source` as it goes. A tensor that has no `boxes` is one shard."""
    scratch = _Scratch()
    return [
        ShardedTensor(key, _LazyBox(source, key, box, scratch), shape, corner(box))
        for key, (shape, _) in source.tensors.items()
        for box in boxes.get(key, [whole(shape)])
    ]
