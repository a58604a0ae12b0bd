"""Sending each token to its experts, wherever they are, and bringing the results back. No token is dropped."""

from typing import Any

import torch
from torch import Tensor

from mpcore.kernels.grouped import Groups
from mpcore.parallel.collectives import all_to_all
from mpcore.parallel.regions import exchange_rows
from mpcore.parallel.state import Axis


class Dispatch:
    """The routes of one micro batch through one layer. Making it is that layer's only wait for the device."""

    def __init__(self, chosen_TK: Tensor, counts_E: Tensor, ep: Axis) -> None:
        self._ep, self._top_k = ep, chosen_TK.shape[1]
        self._by_expert = _sorting(chosen_TK.flatten())
        leaving = counts_E.view(ep.size, -1)
        arriving = all_to_all(leaving, ep).wait()
        sent, received = _on_host(torch.stack([leaving, arriving]), chosen_TK.numel(), ep)
        self._sent, self._received = [sum(row) for row in sent], [sum(row) for row in received]
        self.groups = Groups([sum(column) for column in zip(*received, strict=True)], arriving.sum(0).cumsum(0).int())
        self._regrouping = None
        if min(arriving.shape) > 1:  # rows arrive rank by rank, and the products want them expert by expert
            experts = torch.arange(arriving.shape[1], device=arriving.device).repeat(ep.size)
            self._regrouping = _sorting(experts.repeat_interleave(arriving.flatten(), output_size=sum(self._received)))

    def send(self, x_TH: Tensor) -> Tensor:
        """The rows for this rank's experts, in the order of `groups`."""
        rows = exchange_rows(_Permute.apply(x_TH, *self._by_expert, self._top_k), self._ep, self._sent, self._received)
        return _Permute.apply(rows, *self._regrouping, 1) if self._regrouping else rows

    def collect(self, rows: Tensor) -> Tensor:
        """[tokens, top_k, hidden]: what each token's experts made of it."""
        rows = _Permute.apply(rows, *reversed(self._regrouping), 1) if self._regrouping else rows
        rows = exchange_rows(rows, self._ep, self._received, self._sent)
        return _Permute.apply(rows, *reversed(self._by_expert), 1).unflatten(0, (-1, self._top_k))


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The permutation that sorts them, and its inverse."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _on_host(counts: Tensor, routes: int, ep: Axis) -> list[list[list[int]]]:
    if counts.untyped_storage().device.type != "meta":
        return counts.tolist()
    # A dry run's tensors have no values, so it assumes an even spread.
    local = counts.shape[2]
    each, extra = divmod(routes, ep.size * local)
    even = [[each + (rank * local + index < extra) for index in range(local)] for rank in range(ep.size)]
    return [even, [even[ep.rank]] * ep.size]


class _Permute(torch.autograd.Function):
    """Permutes `copies` copies of each row. Its backward is a gather too, where index_select's needs atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None
