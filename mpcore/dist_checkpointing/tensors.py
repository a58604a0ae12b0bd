"""Shards of logical tensors, and the one rule for converting between dtypes."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from mpcore.errors import CheckpointError


class LazyTensor(Protocol):
    """Data that is computed or stored piece by piece. A save or a load touches some MiB of it at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Tensor: ...

    def __setitem__(self, index: tuple[slice, ...], value: Tensor, /) -> None: ...


@dataclass(eq=False, slots=True)
class ShardedTensor:
    """The box of the logical tensor `key` that starts at `global_offset` and holds `data`.

    Ranks that hold the same box give it different `replica_id`s. Where any rank gives `master` shards of a key, the
    other shards of that key are lower-precision copies: a save skips them and a load fills them.
    """

    key: str
    data: Tensor | LazyTensor
    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    replica_id: int = 0
    master: bool = False

    def __post_init__(self) -> None:
        self.global_shape = tuple(map(int, self.global_shape))
        self.global_offset = tuple(map(int, self.global_offset))
        shape = tuple(self.data.shape)
        if not len(shape) == len(self.global_shape) == len(self.global_offset) or any(
            start < 0 or start + size > limit
            for start, size, limit in zip(self.global_offset, shape, self.global_shape, strict=True)
        ):
            raise CheckpointError(
                f"{self.key}: a shard of shape {shape} at {self.global_offset} does not fit in {self.global_shape}"
            )

    @classmethod
    def from_rank_offsets(
        cls, key: str, data: Tensor | LazyTensor, *splits: tuple[int, int, int], replica_id: int = 0
    ) -> Self:
        """Part `index` of an even split into `parts` along `axis`, for each `(axis, index, parts)`."""
        shape, offset = list(data.shape), [0] * len(data.shape)
        for axis, index, parts in splits:
            if not (-len(shape) <= axis < len(shape) and 0 <= index < parts):
                raise CheckpointError(f"{key}: shape {tuple(data.shape)} has no part {index} of {parts} on axis {axis}")
            offset[axis] += index * shape[axis]
            shape[axis] *= parts
        return cls(key, data, tuple(shape), tuple(offset), replica_id)


def to_bfloat16(x: Tensor) -> Tensor:
    """Round fp32 to bf16 with ties away from zero, as the optimizer's split does. Every NaN becomes 0x7FC0."""
    if x.is_cpu and not torch.compiler.is_compiling():  # faster, but a compiler or a GPU may choose another NaN
        bits = x.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)
    else:
        bits = torch.where(x != x, 0x7FC00000, x.view(torch.int32))
    return bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` in `dtype`; `x` itself where it has that dtype."""
    return to_bfloat16(x) if (x.dtype, dtype) == (torch.float32, torch.bfloat16) else x.to(dtype)
