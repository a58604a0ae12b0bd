"""Parameters in one flat buffer, their fp32 gradients in another, and this rank's shard of their optimizer state."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mpcore.kernels.split import join, split
from mpcore.optimizer.layout import FlatBox, boxes_of_range
from mpcore.parallel import Axis
from mpcore.parallel.collectives import Pending, all_gather, reduce_scatter
from mpcore.parallel.sharding import Holding, Piece, ShardedModule, Slot


@dataclass(frozen=True)
class Segment:
    """A box of a logical tensor that lies in this rank's shard."""

    key: str
    piece: Piece
    global_offset: tuple[int, ...]
    box: FlatBox
    index: tuple[slice, ...]

    def of(self, shard: Tensor) -> Tensor:
        return shard[self.box.start :][: math.prod(self.box.shape)].view(self.box.shape)[self.index]


class JoinedMain:
    """A bf16 weight and its remainder, which a checkpoint reads and writes as fp32, a piece at a time."""

    dtype = torch.float32

    def __init__(self, weight: Tensor, remainder: Tensor) -> None:
        self._weight, self._remainder = weight, remainder
        self.shape, self.device = weight.shape, weight.device

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return join(self._weight[index], self._remainder[index])

    def __setitem__(self, index: tuple[slice, ...], values: Tensor) -> None:
        self._weight[index], self._remainder[index] = split(values.to(self.device, self.dtype))


class Bucket:
    def __init__(self, members: Sequence[tuple[Holding, int]], size: int, dp: Axis) -> None:
        """Moves each member's parameter into the buffer, at the given offset."""
        first = members[0][0].parameter
        self.dp, self.decays = dp, first.dim() > 1
        self.weights = first.new_zeros(size)
        self.grads = first.new_zeros(size, dtype=torch.float32)
        self.weight_shard, self.grad_shard = (flat.chunk(dp.size)[dp.rank] for flat in (self.weights, self.grads))
        self.remainder = torch.zeros_like(self.weight_shard, dtype=torch.int16) if first.itemsize == 2 else None
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.grad_shard), torch.zeros_like(self.grad_shard)
        self.gathering = Pending(self.weights)
        # Only our own layers ask before they use a weight.
        self.awaited_at_use = self.decays and all(holding.owners for holding, _ in members)
        self.gradients: dict[Tensor, Tensor] = {}
        self._owners: list[ShardedModule] = []
        self.segments: list[Segment] = []
        for holding, start in members:
            parameter = holding.parameter
            weight, gradient = (
                flat[start:][: parameter.numel()].view_as(parameter) for flat in (self.weights, self.grads)
            )
            parameter.data = weight.copy_(parameter.detach())
            self.gradients[parameter] = gradient
            for owner in holding.owners:
                owner.slot = Slot(gradient, self.await_weights)
                self._owners.append(owner)
            self.segments += self._segments(holding, start - dp.rank * len(self.grad_shard))

    def release(self) -> None:
        """Makes the layers ordinary modules again, unless a newer optimizer has taken them."""
        self.await_weights()
        for owner in self._owners:
            if owner.slot and owner.slot.await_weight == self.await_weights:
                owner.slot = None

    def holds(self, parameter: Tensor) -> bool:
        return parameter.untyped_storage() is self.weights.untyped_storage()

    def reduce_gradients(self) -> Pending[Tensor]:
        return reduce_scatter(self.grads, self.dp, in_place=True)

    def gather_weights(self) -> None:
        self.gathering = all_gather(self.weight_shard, self.dp, out=self.weights)

    def await_weights(self) -> None:
        self.gathering.wait()

    def main(self, segment: Segment) -> Tensor | JoinedMain:
        weight = segment.of(self.weight_shard)
        return weight if self.remainder is None else JoinedMain(weight, segment.of(self.remainder))

    def _segments(self, holding: Holding, start: int) -> Iterator[Segment]:
        """`start` is the parameter's offset from the start of this rank's shard."""
        parameter = holding.parameter
        stop = min(len(self.grad_shard) - start, parameter.numel())
        for box in boxes_of_range(tuple(parameter.shape), max(-start, 0), stop):
            for key, piece in holding.pieces.items():
                index, offset = [], []
                for box_at, box_n, piece_at, piece_n, global_at in zip(
                    box.offset, box.shape, piece.local_offset, piece.shape, piece.global_offset, strict=True
                ):
                    low, high = max(box_at, piece_at), min(box_at + box_n, piece_at + piece_n)
                    index.append(slice(low - box_at, high - box_at))
                    offset.append(global_at + low - piece_at)
                if all(part.start < part.stop for part in index):
                    yield Segment(key, piece, tuple(offset), box._replace(start=start + box.start), tuple(index))
