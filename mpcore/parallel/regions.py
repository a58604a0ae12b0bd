"""Entering and leaving the tensor-parallel region, where every TP rank works on all the tokens.

Outside it each rank holds its share of the first dimension under sequence parallelism, and a copy of all otherwise.
The two operations are each other's gradient.
"""

from torch import Tensor

from mpcore.parallel.collectives import Pending, all_gather, all_reduce, reduce_scatter
from mpcore.parallel.state import ParallelState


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
