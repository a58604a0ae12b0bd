"""Context parallelism. Each rank holds 1/cp of a sequence, and attends over all of it with 1/cp of the heads.

Every rank then has the same causal work, whatever the documents, and runs the ordinary attention kernel.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mpcore.parallel.regions import exchange_rows
from mpcore.parallel.state import Axis


class HeadSplit(NamedTuple):
    q_heads: int
    kv_heads: int
    order: list[int]
    """For each rank in turn: its query heads, key heads and value heads, as indices into the fused QKV."""


def split_heads(q_heads: int, kv_heads: int, cp: int) -> HeadSplit:
    """KV heads are copied where a group spans ranks. Where the query heads do not divide, the last is repeated."""
    mine, group = -(-q_heads // cp), q_heads // kv_heads
    sharing = math.gcd(mine, group)
    order = []
    for rank in range(cp):
        queries = [min(rank * mine + index, q_heads - 1) for index in range(mine)]
        keys = [q_heads + head // group for head in queries[::sharing]]
        order += queries + keys + [key + kv_heads for key in keys]
    return HeadSplit(mine, mine // sharing, order)


class HeadExchange:
    def __init__(self, q_heads: int, kv_heads: int, cp: Axis, device: torch.device) -> None:
        self._cp, self._all_q_heads = cp, q_heads
        self.q_heads, self.kv_heads, order = split_heads(q_heads, kv_heads, cp.size)
        self._order = torch.tensor(order, device=device)

    def to_heads(self, qkv_BSHD: Tensor) -> Tensor:
        """From all heads of this rank's tokens to its heads of all tokens."""
        if self._cp.size == 1:
            return qkv_BSHD
        by_rank = qkv_BSHD.index_select(2, self._order).unflatten(2, (self._cp.size, -1)).movedim(2, 0)
        return exchange_rows(by_rank, self._cp).movedim(0, 1).flatten(1, 2)

    def to_tokens(self, out_BSHD: Tensor) -> Tensor:
        """The way back, to [tokens, heads x size]."""
        if self._cp.size > 1:
            by_rank = out_BSHD.unflatten(1, (self._cp.size, -1)).movedim(1, 0)
            out_BSHD = exchange_rows(by_rank, self._cp).movedim(0, 2).flatten(2, 3)[:, :, : self._all_q_heads]
        return out_BSHD.flatten(2).flatten(0, 1)
