"""For one flat buffer of weights: their fp32 gradients, and this rank's shard of their optimizer state."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mpcore.kernels.split import join, split
from mpcore.optimizer.offload import HostMemory
from mpcore.parallel.collectives import Pending, reduce_scatter
from mpcore.parallel.flat import FlatWeights, Segment
from mpcore.parallel.sharding import ShardedModule


class JoinedMain:
    """A bf16 weight and its remainder, which a checkpoint reads and writes as fp32, a piece at a time."""

    dtype = torch.float32

    def __init__(self, weight: Tensor, remainder: Tensor) -> None:
        self._weight, self._remainder = weight, remainder
        self.shape, self.device = weight.shape, weight.device

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return join(self._weight[index], self._remainder[index].to(self.device))

    def __setitem__(self, index: tuple[slice, ...], values: Tensor) -> None:
        for target, half in zip(
            (self._weight, self._remainder), split(values.to(self.device, self.dtype)), strict=True
        ):
            target[index].copy_(half)


class Bucket:
    """Resident weights keep their whole gradient. Sharded ones have it only from `gradient` until its reduction."""

    def __init__(self, weights: FlatWeights, host: HostMemory | None) -> None:
        self.weights, shard = weights, weights.shard
        self.parameters = [member.parameter for member in weights.members]
        self.decays = self.parameters[0].dim() > 1
        # Only our own layers ask before they use a weight.
        self.awaited_at_use = self.decays and all(member.owners for member in weights.members)
        self.grads: Tensor | None = None
        self._gradients: dict[Tensor, Tensor] = {}
        if weights.resident:
            self.grad_shard = self._allocate_gradients().chunk(weights.shards.size)[weights.shards.rank]
        else:
            self.grad_shard = torch.zeros_like(shard, dtype=torch.float32)
        zeros = host.zeros_like if host else torch.zeros_like
        self.remainder = zeros(shard, dtype=torch.int16) if shard.itemsize == 2 else None
        self.exp_avg, self.exp_avg_sq = (zeros(shard, dtype=torch.float32) for _ in range(2))
        self._attached: list[tuple[ShardedModule, Callable[[], Tensor]]] = []

    def attach(self, gradient: Callable[[Tensor], Tensor]) -> None:
        """Makes the layers add their weights' gradients to `gradient(parameter)`."""
        for member in self.weights.members:
            for owner in member.owners:
                owner.gradient_buffer = partial(gradient, member.parameter)
                self._attached.append((owner, owner.gradient_buffer))
                if self.weights.resident:
                    owner.await_weight = self.weights.wait

    def release(self) -> None:
        """Makes the layers ordinary modules again, unless a newer optimizer has taken them."""
        self.weights.wait()
        for owner, ours in self._attached:
            if owner.gradient_buffer is ours:
                owner.gradient_buffer = owner.weight_cache = None
                owner.await_weight = None if self.weights.resident else owner.await_weight

    def attached_to(self, parameter: Tensor) -> bool:
        newest = not self._attached or self._attached[0][0].gradient_buffer is self._attached[0][1]
        return newest and self.weights.holds(parameter)

    def gradient(self, parameter: Tensor) -> Tensor:
        if self.grads is None:
            self._allocate_gradients()
        return self._gradients[parameter]

    def reduce_gradients(self) -> Pending[Tensor]:
        assert self.grads is not None
        summed = reduce_scatter(self.grads, self.weights.shards, in_place=True)
        if self.weights.resident:
            return summed
        self.grads, self._gradients = None, {}
        return Pending(self.grad_shard, finish=lambda: self.grad_shard.add_(summed.wait()))

    def zero_gradients(self) -> None:
        (self.grad_shard if self.grads is None else self.grads).zero_()

    def main(self, segment: Segment) -> Tensor | JoinedMain:
        weight = segment.of(self.weights.shard)
        return weight if self.remainder is None else JoinedMain(weight, segment.of(self.remainder))

    def _allocate_gradients(self) -> Tensor:
        self.grads = self.weights.shard.new_zeros(self.weights.size, dtype=torch.float32)
        self._gradients = self.weights.views(self.grads)
        return self.grads
