"""The distributed optimizer."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.config import OptimizerConfig
from mpcore.dist_checkpointing import ShardedTensor
from mpcore.kernels import Kernels
from mpcore.kernels.adamw import Coefficients
from mpcore.optimizer.bucket import Bucket, JoinedMain, Segment
from mpcore.optimizer.layout import Entry, plan_buckets
from mpcore.optimizer.reduction import GradientReducer, ReplicaViews
from mpcore.parallel import ParallelState
from mpcore.parallel.collectives import broadcast
from mpcore.parallel.sharding import holdings

Shards = dict[str, list[ShardedTensor]]

# What the state is stored under: a prefix to the weights' keys for each moment, and the count of updates.
MOMENTS = ("optimizer.exp_avg.", "optimizer.exp_avg_sq.")
UPDATES = "optimizer.step"


class DistributedOptimizer:
    """AdamW with global-norm clipping, where each data-parallel rank updates its shard of the fp32 main parameters.

    It moves the model's parameters into flat buffers and keeps their gradients in fp32, so `parameter.grad` stays
    None. Gradients are summed over the data-parallel ranks, so divide the loss by the global count of its terms.
    A parameter takes 6 + 10/dp bytes in bf16, and 8 + 8/dp in fp32.

    With `overlap_gather`, `step` returns while new weights still arrive, and each layer waits for its own. Call
    `synchronize` before reading a parameter in any other way.
    """

    def __init__(
        self,
        model: nn.Module,
        state: ParallelState,
        config: OptimizerConfig | None = None,
        *,
        kernels: Kernels | None = None,
        overlap_gather: bool = False,
        bucket_size: int | None = None,
    ) -> None:
        self.config, self.state = config or OptimizerConfig(), state
        self._adamw_ = (kernels or Kernels.select(state.device)).adamw_
        self._overlap_gather = overlap_gather
        trained = [holding for holding in holdings(model, state) if holding.parameter.requires_grad]
        kinds = {(holding.parameter.dtype, holding.parameter.device) for holding in trained}
        if len(kinds) > 1 or not kinds <= {(torch.float32, state.device), (torch.bfloat16, state.device)}:
            raise ValueError(f"parameters must be all fp32 or all bf16, on {state.device}; these are {kinds}")
        entries = [
            Entry(parameter.numel(), parameter.dim() < 2, any(p.replicas.name == "pp" for p in pieces.values()))
            for parameter, pieces, _ in trained
        ]
        self.buckets = [
            Bucket([(trained[index], start) for index, start in plan.starts.items()], plan.size, state.dp)
            for plan in plan_buckets(entries, state.dp.size, bucket_size)
        ]
        for bucket in self.buckets:
            weakref.finalize(self, bucket.release).atexit = False
        self._reducer = GradientReducer(self.buckets, state)
        self._updates = torch.zeros((), dtype=torch.int64, device=state.device)
        # Ranks that drew different initial weights now agree.
        ReplicaViews(self.buckets, lambda bucket: bucket.weight_shard).apply(broadcast)
        self._gather_all()

    @contextmanager
    def final_backward(self) -> Iterator[None]:
        """Around the last backward pass of a step: each bucket's reduction starts as soon as it is complete."""
        self._reducer.final = True
        try:
            yield
        finally:
            self._reducer.final = False

    def step(self, lr: float | None = None) -> Tensor:
        """Updates the weights and clears the gradients. Returns the gradient norm before clipping, with no host sync.

        A norm that is not finite means that the step was skipped, on every rank.
        """
        if not all(bucket.holds(parameter) for bucket in self.buckets for parameter in bucket.gradients):
            raise RuntimeError(
                "a parameter has left this optimizer's buffers; move or cast the model before building it"
            )
        self.synchronize()
        norm = self._reducer.finish()
        self._updates += norm.isfinite()
        lr = self.config.lr if lr is None else lr
        coefficients = {decays: self._coefficients(norm, lr, decays) for decays in (False, True)}
        for bucket in self.buckets:
            state = (bucket.weight_shard, bucket.remainder, bucket.grad_shard, bucket.exp_avg, bucket.exp_avg_sq)
            self._adamw_(*state, coefficients[bucket.decays])
            bucket.gather_weights()
        self.zero_grad()
        for bucket in self.buckets:
            if not (self._overlap_gather and bucket.awaited_at_use):
                bucket.await_weights()
        return norm

    def zero_grad(self) -> None:
        """Discards the gradients so far. `step` does this itself."""
        self._reducer.reset()
        for bucket in self.buckets:
            bucket.grads.zero_()

    def synchronize(self) -> None:
        for bucket in self.buckets:
            bucket.await_weights()

    def sharded_gradients(self) -> Shards:
        """This rank's boxes of the finished, unclipped gradients. Every rank must call it; `step` comes next."""
        self._reducer.finish()
        return self._shards("", lambda bucket, segment: segment.of(bucket.grad_shard))

    def sharded_state_dict(self) -> dict[str, Any]:
        """Live views for `dist_checkpointing`. The fp32 main parameters are stored under the weights' own keys."""
        self.synchronize()
        return {
            "main": self._shards("", Bucket.main, master=True),
            "exp_avg": self._shards(MOMENTS[0], lambda bucket, segment: segment.of(bucket.exp_avg)),
            "exp_avg_sq": self._shards(MOMENTS[1], lambda bucket, segment: segment.of(bucket.exp_avg_sq)),
            "step": ShardedTensor(UPDATES, self._updates, (), (), self.state.world.rank),
        }

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """Call this once `dist_checkpointing.load` has filled `sharded_state_dict()`, or only its "main".

        Each rank has then loaded its own shard of the weights, and this brings it the others.
        """
        self._gather_all()

    def _gather_all(self) -> None:
        for bucket in self.buckets:
            bucket.gather_weights()
        self.synchronize()

    def _shards(
        self, prefix: str, data: Callable[[Bucket, Segment], Tensor | JoinedMain], master: bool = False
    ) -> Shards:
        shards = defaultdict(list)
        for bucket in self.buckets:
            for segment in bucket.segments:
                box = (segment.piece.global_shape, segment.global_offset, segment.piece.replicas.rank)
                shards[segment.key].append(ShardedTensor(prefix + segment.key, data(bucket, segment), *box, master))
        return dict(shards)

    def _coefficients(self, norm: Tensor, lr: float, decays: bool) -> Tensor:
        config, (beta1, beta2) = self.config, self.config.betas
        updates = self._updates.double()

        def constant(value: float) -> Tensor:
            return torch.full_like(updates, value)  # a fill, where a copy from the host would wait for the device

        coefficients = Coefficients(
            apply=norm.isfinite().double(),
            clip=(config.clip_grad / (norm.double() + 1e-6)).clamp(max=1) if config.clip_grad else constant(1),
            keep=constant(1 - lr * config.weight_decay * decays),
            step_size=lr / (1 - beta1**updates),
            correction=(1 - beta2**updates).sqrt(),
            beta1_rest=constant(1 - beta1),
            beta2=constant(beta2),
            beta2_rest=constant(1 - beta2),
            eps=constant(config.eps),
        )
        return torch.stack(coefficients).float()
