"""Parameters in one flat buffer, of which each data-parallel rank owns an equal range."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mpcore.dist_checkpointing import LazyTensor, ShardedTensor
from mpcore.parallel.collectives import Pending, all_gather
from mpcore.parallel.sharding import Holding, Piece
from mpcore.parallel.state import ParallelState

_ALIGNMENT = 128  # elements; every parameter and every rank's shard starts on a boundary that suits any kernel


class Packing(NamedTuple):
    starts: dict[int, int]
    """The offset of each parameter, by its index."""
    size: int


def pack(sizes: Mapping[int, int], shards: int) -> Packing:
    starts, end = {}, 0
    for index, size in sizes.items():
        starts[index] = end
        end += size + -size % _ALIGNMENT
    return Packing(starts, end + -end % (shards * _ALIGNMENT))


class FlatBox(NamedTuple):
    start: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[FlatBox]:
    """The boxes that tile elements [start, stop) of a row-major tensor: at most three for a matrix."""
    if start >= stop:
        return
    if not shape:
        yield FlatBox(0, (), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield FlatBox(start, (index, *(0 for _ in shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            base = index * row
            for box in boxes_of_range(shape[1:], inside, min(stop - base, row)):
                yield FlatBox(base + box.start, (index, *box.offset), (1, *box.shape))
            start = base + row


@dataclass(frozen=True)
class Segment:
    """A box of a logical tensor that lies in this rank's shard."""

    key: str
    piece: Piece
    global_offset: tuple[int, ...]
    box: FlatBox
    index: tuple[slice, ...]
    replica_id: int

    def of(self, shard: Tensor) -> Tensor:
        return shard[self.box.start :][: math.prod(self.box.shape)].view(self.box.shape)[self.index]

    def stored(self, data: Tensor | LazyTensor, prefix: str = "", master: bool = False) -> ShardedTensor:
        box = (self.piece.global_shape, self.global_offset, self.replica_id)
        return ShardedTensor(prefix + self.key, data, *box, master)


class FlatWeights:
    """Takes over its members' memory. Unless `resident`, only this rank's shard exists outside `gather` and `free`."""

    def __init__(self, members: Sequence[Holding], state: ParallelState, resident: bool = True) -> None:
        self.members, self.resident = members, resident
        self.shards, self.replicas = state.split(members[0].copies)
        sizes = {index: member.parameter.numel() for index, member in enumerate(members)}
        self._starts, self.size = pack(sizes, self.shards.size)
        whole = members[0].parameter.new_zeros(self.size)
        for parameter, view in self.views(whole).items():
            parameter.data = view.copy_(parameter.detach())
        self.shard = whole.chunk(self.shards.size)[self.shards.rank]
        self.gathering: Pending[Tensor] | None = Pending(whole)
        self.segments = [segment for index in self._starts for segment in self._segments(index)]
        # Reading a freed weight by mistake gives NaNs, where a storage of size 0 could crash the process.
        self._absent = whole.new_full((), torch.nan)
        if not resident:
            self.shard = self.shard.clone()
            self.free()

    def views(self, flat: Tensor) -> dict[Tensor, Tensor]:
        """Each parameter's place in a buffer that is laid out like this one."""
        parameters = [member.parameter for member in self.members]
        return {p: flat[self._starts[index] :][: p.numel()].view(p.shape) for index, p in enumerate(parameters)}

    def holds(self, parameter: Tensor) -> bool:
        if self.resident:
            return parameter.untyped_storage() is self.shard.untyped_storage()
        return (parameter.dtype, parameter.device) == (self.shard.dtype, self.shard.device)

    def refresh(self) -> None:
        """To be called when the shards have changed."""
        if not self.resident:
            self.free()
            return
        assert self.gathering
        self.gathering = all_gather(self.shard, self.shards, out=self.gathering.wait())
        self._forget_casts()

    def gather(self) -> None:
        if self.gathering is None:
            whole = self.shard.new_empty(self.size)
            self.gathering = all_gather(self.shard, self.shards, out=whole)
            for parameter, view in self.views(whole).items():
                parameter.data = view

    def wait(self) -> None:
        if self.gathering:
            self.gathering.wait()

    def free(self) -> None:
        if self.gathering:
            self.gathering.wait()
            self.gathering = None
            self._forget_casts()
            for member in self.members:
                member.parameter.data = self._absent.expand_as(member.parameter)

    def _forget_casts(self) -> None:
        for member in self.members:
            for owner in member.owners:
                owner.weight_cache = None

    def _segments(self, member: int) -> Iterator[Segment]:
        holding, start = self.members[member], self._starts[member] - self.shards.rank * len(self.shard)
        stop = min(len(self.shard) - start, holding.parameter.numel())
        for box in boxes_of_range(tuple(holding.parameter.shape), max(-start, 0), stop):
            for key, piece in holding.pieces.items():
                index, offset = [], []
                for box_at, box_n, piece_at, piece_n, global_at in zip(
                    box.offset, box.shape, piece.local_offset, piece.shape, piece.global_offset, strict=True
                ):
                    low, high = max(box_at, piece_at), min(box_at + box_n, piece_at + piece_n)
                    index.append(slice(low - box_at, high - box_at))
                    offset.append(global_at + low - piece_at)
                if all(part.start < part.stop for part in index):
                    replica = piece.replicas.rank * self.replicas.size + self.replicas.rank
                    placed = box._replace(start=start + box.start)
                    yield Segment(key, piece, tuple(offset), placed, tuple(index), replica)
