"""One rank's statistics of one linear layer, and that layer's rounding to FP8."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpcore.dist_checkpointing import ShardedTensor
from mpcore.interop.architecture import split_expert
from mpcore.kernels import fp8
from mpcore.parallel.collectives import all_reduce
from mpcore.parallel.sharding import Holding, Piece
from mpcore.quantization.scheme import INPUT_AMAX, WEIGHT_AMAX, Scheme
from mpcore.quantization.statistics import Statistic


def row_amax(x: Tensor) -> Tensor:
    """A NaN becomes infinity, which no way of taking a maximum loses."""
    return x.abs().amax(-1).float().nan_to_num_(torch.inf, torch.inf)


def rounded(x: Tensor, amax: Tensor) -> Tensor:
    scale = fp8.scale_of(amax)[:, None]
    return (fp8.cast(x, scale).float() * scale).to(x.dtype)


class Layer:
    """Its matrices come in sets that share an input: one set in a dense layer, and otherwise one for each expert."""

    def __init__(self, holding: Holding, scheme: Scheme) -> None:
        self.module, self._scheme = holding.owners[0], scheme
        self._state = state = self.module.state
        self._splits_input = any(piece.split_dim == 1 for piece in holding.pieces.values())
        self._holders = (state.tp, holding.copies)
        sets = defaultdict(list)
        for key in holding.pieces:
            sets[split_expert(key)[1]].append(key.removesuffix(".weight"))
        self._sets, self.has_experts = list(sets.values()), None not in sets
        self._input_amax = torch.zeros(len(sets), device=state.device)
        self._largest_input = Statistic(torch.zeros(1, device=state.device), (state.tp, state.data))
        self.statistics: dict[str, Statistic] = {}
        for names, input_amax in zip(self._sets, self._input_amax.split(1), strict=True):
            for name in names:
                self.statistics[name + INPUT_AMAX] = Statistic(input_amax, self._holders)
                self.statistics[name + WEIGHT_AMAX] = self._weight_statistic(holding.pieces[f"{name}.weight"])

    def _weight_statistic(self, piece: Piece) -> Statistic:
        device, (tp, copies) = self._state.device, self._holders
        if self._scheme.weights == "tensor":
            return Statistic(torch.zeros(1, device=device), self._holders)
        row_holders = (tp if piece.split_dim == 1 else piece.replicas, copies)
        rows = torch.zeros(piece.shape[0], device=device)
        return Statistic(rows, row_holders, piece.global_offset[0], piece.global_shape[0])

    def observe_input(self, _: object, arguments: tuple[Any, ...]) -> None:
        self._input_amax.scatter_reduce_(0, self.sets_of_rows(arguments), row_amax(arguments[0]), "amax")

    def observe_weight(self, shard: ShardedTensor) -> None:
        assert isinstance(shard.data, Tensor)
        amax, seen = self._weight_amax(shard), row_amax(shard.data)
        amax.clamp_(min=seen if self._scheme.weights == "channel" else seen.max())

    def to_reduce(self) -> list[Statistic]:
        """Joins what this rank can, and returns what is left to join with others."""
        for names in self._sets if self._scheme.weights == "tensor" else ():
            fused = [self.statistics[name + WEIGHT_AMAX].values for name in names]
            for amax in fused:
                amax.copy_(torch.cat(fused).max())
        self._largest_input.values.copy_(self._input_amax.max())
        weights = [self.statistics[name + WEIGHT_AMAX] for names in self._sets for name in names]
        return [*weights, Statistic(self._input_amax, self._holders), *[self._largest_input] * self.has_experts]

    def fill_idle_experts(self) -> None:
        self._input_amax.copy_(torch.where(self._input_amax > 0, self._input_amax, self._largest_input.values))

    def round_input(self, _: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x = arguments[0]
        if self._scheme.inputs == "static":
            amax = self._input_amax[self.sets_of_rows(arguments)]
        elif self._splits_input:
            amax = all_reduce(row_amax(x), self._state.tp, dist.ReduceOp.MAX).wait()
        else:
            amax = row_amax(x)
        return rounded(x, amax), *arguments[1:]

    def round_weight(self, shard: ShardedTensor) -> None:
        assert isinstance(shard.data, Tensor)
        shard.data.copy_(rounded(shard.data, self._weight_amax(shard)))

    def sets_of_rows(self, arguments: tuple[Any, ...]) -> Tensor:
        rows = torch.arange(len(arguments[0]), device=self._state.device)
        return torch.bucketize(rows, arguments[1].ends.long(), right=True) if self.has_experts else rows.zero_()

    def _weight_amax(self, shard: ShardedTensor) -> Tensor:
        """A view of what scales this box."""
        values, _, start, _ = self.statistics[shard.key.removesuffix(".weight") + WEIGHT_AMAX]
        if self._scheme.weights == "tensor":
            return values
        return values.narrow(0, shard.global_offset[0] - start, shard.data.shape[0])
