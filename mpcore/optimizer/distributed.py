"""The distributed optimizer."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.config import OptimizerConfig
from mpcore.dist_checkpointing import ShardedTensor
from mpcore.kernels import Kernels
from mpcore.kernels.adamw import Coefficients
from mpcore.optimizer.bucket import Bucket, JoinedMain
from mpcore.optimizer.layout import resident_groups
from mpcore.optimizer.offload import HostMemory
from mpcore.optimizer.reduction import GradientReducer, ReplicaViews
from mpcore.parallel import ParallelState
from mpcore.parallel.collectives import broadcast
from mpcore.parallel.flat import FlatWeights, Segment
from mpcore.parallel.gathering import shard_weights
from mpcore.parallel.sharding import holdings
from mpcore.parallel.weights import shards_of

Shards = dict[str, list[ShardedTensor]]

# What the state is stored under: a prefix to the weights' keys for each moment, and the count of updates.
MOMENTS = ("optimizer.exp_avg.", "optimizer.exp_avg_sq.")
UPDATES = "optimizer.step"


class DistributedOptimizer:
    """AdamW with global-norm clipping, where each data-parallel rank updates its shard of the fp32 main parameters.

    It moves the model's parameters into flat buffers and keeps their gradients in fp32, so `parameter.grad` stays
    None. Gradients are summed over the data-parallel ranks, so divide the loss by the global count of its terms.
    Every backward pass adds to them, `torch.autograd.grad` included. Freeze parameters before building it.
    A parameter takes 6 + 10/dp bytes in bf16, and 8 + 8/dp in fp32; with `shard_parameters`, 16/dp.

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
        shard_weights(model, state)
        held = holdings(model, state)
        trained = [holding for holding in held if holding.parameter.requires_grad]
        self._frozen = [holding for holding in held if not holding.parameter.requires_grad]
        for holding in self._frozen:
            if holding.flat and any(member.parameter.requires_grad for member in holding.flat.members):
                raise ValueError(f"{next(iter(holding.pieces))} is frozen; a sharded layer freezes whole or not at all")
        kinds = {(holding.parameter.dtype, holding.parameter.device) for holding in trained}
        if len(kinds) > 1 or not kinds <= {(torch.float32, state.device), (torch.bfloat16, state.device)}:
            raise ValueError(f"parameters must be all fp32 or all bf16, on {state.device}; these are {kinds}")
        self._host = HostMemory(state.device) if self.config.offload else None
        groups = resident_groups([holding for holding in trained if not holding.flat], state, bucket_size)
        self.buckets = [Bucket(FlatWeights(members, state), self._host) for members in groups]
        self.buckets += [Bucket(flat, self._host) for flat in dict.fromkeys(h.flat for h in trained if h.flat)]
        for bucket in self.buckets:
            weakref.finalize(self, bucket.release).atexit = False
        self._reducer = GradientReducer(self.buckets, state)
        self._updates = torch.zeros((), dtype=torch.int64, device=state.device)
        # Ranks that drew different initial weights now agree.
        for bucket in self.buckets:
            broadcast(bucket.weights.shard, bucket.weights.replicas).wait()
        ReplicaViews(self.buckets, lambda bucket: bucket.weights.shard).apply(broadcast)
        self._refresh_all()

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
        if not all(bucket.attached_to(parameter) for bucket in self.buckets for parameter in bucket.parameters):
            raise RuntimeError(
                "a parameter has left this optimizer's buffers; move or cast the model before building it"
            )
        if any(holding.parameter.requires_grad for holding in self._frozen) or not all(
            parameter.requires_grad for bucket in self.buckets for parameter in bucket.parameters
        ):
            raise RuntimeError("a parameter was frozen or thawed; build a new optimizer after changing requires_grad")
        self.synchronize()
        norm = self._reducer.finish()
        self._updates += norm.isfinite()
        lr = self.config.lr if lr is None else lr
        coefficients = {decays: self._coefficients(norm, lr, decays) for decays in (False, True)}
        with self._host.streaming(self._adamw_) if self._host else nullcontext(self._adamw_) as adamw_:
            for bucket in self.buckets:
                state = (bucket.weights.shard, bucket.remainder, bucket.grad_shard, bucket.exp_avg, bucket.exp_avg_sq)
                adamw_(*state, coefficients[bucket.decays])
                if not self._host:
                    bucket.weights.refresh()
        for bucket in self.buckets if self._host else ():
            bucket.weights.refresh()
        self.zero_grad()
        for bucket in self.buckets:
            if not (self._overlap_gather and bucket.awaited_at_use):
                bucket.weights.wait()
        return norm

    def zero_grad(self) -> None:
        """Discards the gradients so far. `step` does this itself."""
        self._reducer.reset()
        for bucket in self.buckets:
            bucket.zero_gradients()

    def synchronize(self) -> None:
        for bucket in self.buckets:
            bucket.weights.wait()

    def sharded_gradients(self) -> Shards:
        """This rank's boxes of the finished, unclipped gradients. Every rank must call it; `step` comes next."""
        self._reducer.finish()
        return self._shards("", lambda bucket, segment: segment.of(bucket.grad_shard))

    def sharded_state_dict(self) -> dict[str, Any]:
        """Views for `dist_checkpointing`, to be taken afresh for each save or load.

        The fp32 main parameters, and any frozen weights, are stored under the weights' own keys.
        """
        self.synchronize()
        if self._host:
            self._host.synchronize()
        return {
            "main": self._shards("", Bucket.main, master=True, others=shards_of(self._frozen)),
            "exp_avg": self._shards(MOMENTS[0], lambda bucket, segment: segment.of(bucket.exp_avg)),
            "exp_avg_sq": self._shards(MOMENTS[1], lambda bucket, segment: segment.of(bucket.exp_avg_sq)),
            "step": ShardedTensor(UPDATES, self._updates, (), (), self.state.world.rank),
        }

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """Call this once `dist_checkpointing.load` has filled `sharded_state_dict()`, or only its "main".

        Each rank has then loaded its own shard of the weights, and this brings it the others.
        """
        step = loaded.get("step")
        count = step.data if isinstance(step, ShardedTensor) else step
        if isinstance(count, Tensor) and count is not self._updates:
            raise ValueError("this is not this optimizer's own sharded_state_dict(); move state through a checkpoint")
        self._refresh_all()

    def _refresh_all(self) -> None:
        for bucket in self.buckets:
            bucket.weights.refresh()
        self.synchronize()

    def _shards(
        self,
        prefix: str,
        data: Callable[[Bucket, Segment], Tensor | JoinedMain],
        master: bool = False,
        others: Iterable[ShardedTensor] = (),
    ) -> Shards:
        shards = defaultdict(list)
        for shard in others:
            shards[shard.key].append(shard)
        for bucket in self.buckets:
            for segment in bucket.weights.segments:
                shards[segment.key].append(segment.stored(data(bucket, segment), prefix, master))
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
