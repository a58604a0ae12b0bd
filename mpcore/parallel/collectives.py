"""Collectives over an `Axis`. Each starts at once and returns a `Pending`, so that callers can overlap it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mpcore.parallel.state import Axis

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_Transfers = Sequence[tuple[Tensor, int]]
Result = TypeVar("Result")


class Pending(Generic[Result]):
    """`wait` gives the result. On CUDA it makes the current stream wait, never the host."""

    def __init__(self, result: Result, works: Iterable[Any] = (), finish: Callable[[], object] | None = None) -> None:
        self._result = result
        self._works = list(works)
        self._finish = finish

    def wait(self) -> Result:
        # Once only: gloo hangs in a second wait for a send or a receive.
        works, finish, self._works, self._finish = self._works, self._finish, [], None
        for work in works:
            work.wait()
        if finish:
            finish()
        return self._result


def all_reduce(x: Tensor, axis: Axis, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Pending[Tensor]:
    """In place."""
    if axis.size == 1:
        return Pending(x)
    _count("all_reduce", x, axis)
    return Pending(x, [dist.all_reduce(x, op, group=axis.group, async_op=True)])


def broadcast(x: Tensor, axis: Axis) -> Pending[Tensor]:
    """From the axis's first rank, in place."""
    if axis.size == 1:
        return Pending(x)
    _count("broadcast", x, axis)
    return Pending(x, [dist.broadcast(x, group=axis.group, group_src=0, async_op=True)])


def all_gather(shard: Tensor, axis: Axis, out: Tensor | None = None) -> Pending[Tensor]:
    """Concatenates along the first dimension. `shard` may be its own part of `out` already."""
    if axis.size == 1:
        return Pending(shard)
    out = shard.new_empty(axis.size * len(shard), *shard.shape[1:]) if out is None else out
    _count("all_gather", out, axis)
    if not _on_gloo(shard, axis):
        return Pending(out, [_all_gather(out, shard.contiguous(), group=axis.group, async_op=True)])
    parts = out.chunk(axis.size)
    mine = parts[axis.rank].copy_(shard)  # free where they are the same memory
    peers = _peers(axis)
    return Pending(out, [_post([(mine, peer) for peer in peers], [(parts[peer], peer) for peer in peers], axis)])


def reduce_scatter(x: Tensor, axis: Axis, in_place: bool = False) -> Pending[Tensor]:
    """This rank's part of the sum, along the first dimension; `in_place` leaves it in that part of `x`."""
    if axis.size == 1:
        return Pending(x)
    _count("reduce_scatter", x, axis)
    mine = x.chunk(axis.size)[axis.rank]
    out = mine if in_place else torch.empty_like(mine)
    if not _on_gloo(x, axis):
        return Pending(out, [_reduce_scatter(out, x, group=axis.group, async_op=True)])
    parts, terms = x.chunk(axis.size), x.new_empty(axis.size - 1, *mine.shape)
    sent = _post([(parts[peer], peer) for peer in _peers(axis)], list(zip(terms, _peers(axis), strict=True)), axis)
    return Pending(out, [sent], lambda: torch.add(mine, terms[0] if len(terms) == 1 else terms.sum(0), out=out))


def all_to_all(
    x: Tensor, axis: Axis, sent: list[int] | None = None, received: list[int] | None = None
) -> Pending[Tensor]:
    """Deals out the rows: `sent[r]` to rank r and `received[r]` from it, or by default equal numbers."""
    if axis.size == 1:
        return Pending(x)
    _count("all_to_all", x, axis)
    out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
    return Pending(out, [dist.all_to_all_single(out, x.contiguous(), received, sent, axis.group, async_op=True)])


def exchange(sends: _Transfers, receives: _Transfers, axis: Axis) -> Pending[None]:
    """Sends and receives as one batch, so that their order within it cannot deadlock. Peers are ranks of `axis`."""
    for tensor, _ in sends:
        _count("send", tensor, axis)
    return _post(sends, receives, axis)


def packed_(collective: Callable[[Tensor], Pending[Tensor]], tensors: Sequence[Tensor]) -> None:
    """Runs one collective for all the tensors, and waits for it. In place."""
    packed = collective(torch.cat([x.flatten() for x in tensors])).wait()
    for x, values in zip(tensors, packed.split([x.numel() for x in tensors]), strict=True):
        x.copy_(values.view_as(x))


def _post(sends: _Transfers, receives: _Transfers, axis: Axis) -> Pending[None]:
    operations = [
        dist.P2POp(function, tensor, group=axis.group, group_peer=peer)
        for function, transfers in ((dist.irecv, receives), (dist.isend, sends))
        for tensor, peer in transfers
    ]
    return Pending(None, dist.batch_isend_irecv(operations), operations.clear)  # keeps the tensors alive until then


def _peers(axis: Axis) -> list[int]:
    return [peer for peer in range(axis.size) if peer != axis.rank]


def _on_gloo(x: Tensor, axis: Axis) -> bool:
    """Its own all-gather and reduce-scatter are several times slower than its sends."""
    return not x.is_cuda and dist.get_backend(axis.group) != "fake"


def _count(kind: str, x: Tensor, axis: Axis) -> None:
    axis.traffic[kind, axis.name, "calls"] += 1
    axis.traffic[kind, axis.name, "bytes"] += x.numel() * x.itemsize
