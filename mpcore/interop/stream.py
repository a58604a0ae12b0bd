"""A source's tensors on their way to a destination: chosen, cast, counted, and cut into a layout's shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from mpcore.dist_checkpointing import ShardedTensor, Source, TensorInfo
from mpcore.dist_checkpointing.boxes import Box, corner, extent
from mpcore.dist_checkpointing.tensors import convert

Progress = Callable[[int, int], object]
"""Takes the bytes that were just converted, and the total. Several threads call it."""


def size_of(info: TensorInfo) -> int:
    return prod(info.shape) * info.dtype.itemsize


class Stream(Source):
    def __init__(self, source: Source, dtypes: Mapping[str, torch.dtype], on_progress: Progress) -> None:
        self._source, self._on_progress = source, on_progress
        self.tensors = {key: TensorInfo(source.tensors[key].shape, dtype) for key, dtype in dtypes.items()}
        self.size = sum(map(size_of, self.tensors.values()))

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        dtype = self._source.tensors[key].dtype
        if dtype == out.dtype:
            self._source.read(key, offset, out)
        else:
            stored = torch.empty(out.shape, dtype=dtype)
            self._source.read(key, offset, stored)
            out.copy_(convert(stored.float(), out.dtype))  # through fp32, so that fp16 rounds as in the trainer
        self._on_progress(out.nbytes, self.size)


class _LazyBox:
    device = torch.device("cpu")

    def __init__(self, source: Source, key: str, box: Box) -> None:
        self._source, self._key, self._corner = source, key, corner(box)
        self.shape, self.dtype = extent(box), source.tensors[key].dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        out = torch.empty([part.stop - part.start for part in index], dtype=self.dtype)
        self._source.read(self._key, [at + part.start for at, part in zip(self._corner, index, strict=True)], out)
        return out

    def __setitem__(self, index: tuple[slice, ...], value: Tensor) -> None:
        raise TypeError("a source cannot be changed")


def lazy_shards(source: Source, key: str, boxes: Iterable[Box]) -> list[ShardedTensor]:
    """Shards that a save reads from `source` as it goes."""
    return [ShardedTensor(key, _LazyBox(source, key, box), source.tensors[key].shape, corner(box)) for box in boxes]
