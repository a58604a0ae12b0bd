"""Entering and leaving the tensor-parallel region, where every TP rank works on all the tokens.

Outside it each rank holds its share of the first dimension under sequence parallelism, and a copy of all otherwise.
The two operations are each other's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpcore.parallel.collectives import Pending, all_gather, all_reduce, all_to_all, reduce_scatter
from mpcore.parallel.state import Axis, ParallelState


def gather_tokens(x: Tensor, state: ParallelState) -> Pending[Tensor]:
    return all_gather(x, state.tp) if state.sequence_parallel else Pending(x)


def sum_terms(term: Tensor, state: ParallelState) -> Pending[Tensor]:
    """May overwrite `term`."""
    if not state.sequence_parallel:
        return all_reduce(term, state.tp)
    if len(term) % state.tp.size:
        raise ValueError(f"sequence parallelism cannot split {len(term)} rows evenly over {state.tp.size} ranks")
    return reduce_scatter(term, state.tp)


def own_tokens(x: Tensor, state: ParallelState) -> Tensor:
    """This rank's rows of a tensor that all TP ranks hold whole."""
    return x.chunk(state.tp.size)[state.tp.rank] if state.sequence_parallel else x


def enter_region(x: Tensor, state: ParallelState) -> Tensor:
    """`gather_tokens` under autograd."""
    return _Transposed.apply(x, *_both(state)) if state.tp.size > 1 else x


def leave_region(term: Tensor, state: ParallelState) -> Tensor:
    """`sum_terms` under autograd."""
    return _Transposed.apply(term, *reversed(_both(state))) if state.tp.size > 1 else term


def exchange_rows(x: Tensor, axis: Axis, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """`all_to_all` under autograd."""
    if axis.size == 1:
        return x
    return _Transposed.apply(
        x, lambda x: all_to_all(x, axis, sent, received), lambda grad: all_to_all(grad, axis, received, sent)
    )


_Collective = Callable[[Tensor], Pending[Tensor]]


def _both(state: ParallelState) -> tuple[_Collective, _Collective]:
    # An all-reduce works in place, and autograd may still need the term.
    return lambda x: gather_tokens(x, state), lambda x: sum_terms(x if state.sequence_parallel else x.clone(), state)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: _Collective, transpose: _Collective) -> Tensor:
        ctx.transpose = transpose
        return collective(x).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad.contiguous()).wait(), None, None
