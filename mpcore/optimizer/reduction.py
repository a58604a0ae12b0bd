"""From each rank's raw gradients to its shard of their global sum, and that sum's norm."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpcore.optimizer.bucket import Bucket
from mpcore.parallel import Axis, ParallelState
from mpcore.parallel.collectives import Pending, all_reduce, packed_
from mpcore.parallel.flat import Segment

_OPEN_REDUCTIONS = 2  # enough to keep the links busy; on gloo each holds a second copy of its bucket
_NORM_ROW = 4096


class GradientReducer:
    """Resident buckets are reduced once a step, and sharded ones whenever backward moves on to another."""

    def __init__(self, buckets: Sequence[Bucket], state: ParallelState) -> None:
        self._buckets, self._state = buckets, state
        self._resident = [bucket for bucket in buckets if bucket.weights.resident]
        self.final = False
        """Whether the backward pass now running is the last to touch its parameters before the step."""
        self._open: deque[Pending[Tensor]] = deque()
        self._filling: Bucket | None = None
        self._hooked = []
        for bucket in buckets:
            bucket.attach(partial(_call_if_alive, weakref.WeakMethod(self._gradient), bucket))
            for parameter in bucket.parameters:
                # This node runs once in each backward pass, after every use, even if no use returned a gradient.
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_hook(partial(_hook, weakref.WeakMethod(self._collect), weakref.ref(bucket), parameter))
                self._hooked.append(node)
        self._replicas = ReplicaViews(buckets, lambda bucket: bucket.grad_shard)
        self._counted = [view for b in buckets if not b.weights.replicas.rank for view in _counted_ranges(b)]
        self.reset()

    def reset(self) -> None:
        self._move_on(None)
        self._await_open()
        self._unfinished = {bucket: set(bucket.parameters) for bucket in self._resident}
        self._norm: Tensor | None = None

    def finish(self) -> Tensor:
        """Completes every sum, and returns the global norm."""
        if self._norm is None:
            self._move_on(None)
            while self._unfinished:
                self._send_next()
            self._await_open()
            for pending in [all_reduce(bucket.grad_shard, bucket.weights.replicas) for bucket in self._buckets]:
                pending.wait()
            # Replicas' buckets are laid out alike, so their shards hold the same boxes.
            self._replicas.sum()
            squares = torch.zeros((), dtype=torch.float64, device=self._state.device)
            if self._counted:
                squares += torch.cat([_row_norms(view) for view in self._counted]).double().square().sum()
            self._norm = all_reduce(squares, self._state.world).wait().sqrt().float()
        return self._norm

    def _gradient(self, bucket: Bucket, parameter: Tensor) -> Tensor:
        if self._norm is not None or (bucket.weights.resident and bucket not in self._unfinished):
            raise RuntimeError("a backward pass ran after gradients were reduced; call optimizer.step() in between")
        if not bucket.weights.resident:
            self._move_on(bucket)
        return bucket.gradient(parameter)

    def _collect(self, bucket: Bucket, parameter: Tensor) -> None:
        if not bucket.attached_to(parameter):
            return  # a newer optimizer has taken it
        if parameter.grad is not None:
            self._gradient(bucket, parameter).add_(parameter.grad)
            parameter.grad = None
        if self.final and bucket.weights.resident:
            self._state.deferral.afterwards(partial(self._finished, bucket, parameter))

    def _finished(self, bucket: Bucket, parameter: Tensor) -> None:
        self._unfinished[bucket].discard(parameter)
        # Always last bucket first: every rank must start its collectives in the same order.
        while self._unfinished and not next(reversed(self._unfinished.values())):
            self._send_next()

    def _move_on(self, bucket: Bucket | None) -> None:
        if self._filling and self._filling is not bucket:
            self._await_open()  # so that two sharded buckets are whole at most
            self._open.append(self._filling.reduce_gradients())
        self._filling = bucket

    def _await_open(self) -> None:
        while self._open:
            self._open.popleft().wait()

    def _send_next(self) -> None:
        if len(self._open) == _OPEN_REDUCTIONS:
            self._open.popleft().wait()
        self._open.append(self._unfinished.popitem()[0].reduce_gradients())


def _call_if_alive(method: Callable[[], Callable[..., Any] | None], *arguments: object) -> Any:
    """A layer or a hook that held the reducer would keep its buffers for as long as the model lives."""
    return alive(*arguments) if (alive := method()) else None


def _hook(method: Callable[[], Any], bucket: Callable[[], Bucket | None], parameter: Tensor, *_: object) -> None:
    _call_if_alive(method, bucket(), parameter)


class ReplicaViews:
    """The parts of this rank's shards that other TP or PP ranks hold too, by the axis that they are replicated on."""

    def __init__(self, buckets: Iterable[Bucket], shard: Callable[[Bucket], Tensor]) -> None:
        found: dict[Axis, list[tuple[Segment, Tensor]]] = defaultdict(list)
        for bucket in buckets:
            for segment in bucket.weights.segments:
                if segment.piece.replicas.size > 1:
                    found[segment.piece.replicas].append((segment, segment.of(shard(bucket))))
        self._groups = sorted(found.items(), key=lambda item: (item[0].name, item[0].size))

    def sum(self) -> None:
        for axis, members in self._groups:
            for segment, view in members:
                # Where each replica has the whole gradient, all take the first one's, so that they cannot drift apart.
                if axis.rank and not segment.piece.partial:
                    view.zero_()
        self.apply(all_reduce)

    def apply(self, collective: Callable[..., Pending[Tensor]]) -> None:
        """One packed, in-place collective for each axis."""
        for axis, members in self._groups:
            views = [view for _, view in members]
            if axis.name == "pp" and all(view.is_contiguous() for view in views):  # a tied table: too large to copy
                for view in views:
                    collective(view, axis).wait()
            else:
                packed_(partial(collective, axis=axis), views)


def _counted_ranges(bucket: Bucket) -> list[Tensor]:
    """The shard, less the boxes that another replica counts in the norm. Padding is zero, so it may stay."""
    ranges, start = [], 0
    for segment in bucket.weights.segments:
        if segment.piece.replicas.rank:
            view = segment.of(bucket.grad_shard)
            first = int(view.storage_offset() - bucket.grad_shard.storage_offset())
            assert view.is_contiguous() and first >= start
            ranges.append(bucket.grad_shard[start:first])
            start = first + view.numel()
    return [view for view in (*ranges, bucket.grad_shard[start:]) if len(view)]


def _row_norms(flat: Tensor) -> Tensor:
    """Norms of short rows, since a CPU's fp32 norm of a long vector is off in the fourth digit."""
    whole = len(flat) - len(flat) % _NORM_ROW
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _NORM_ROW), dim=1)
    return torch.cat([rows, torch.linalg.vector_norm(flat[whole:], dim=0, keepdim=True)])
