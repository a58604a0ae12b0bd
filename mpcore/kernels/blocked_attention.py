"""bf16 attention for CPUs, where batched products over blocks of queries are about twice as fast as SDPA.

A group's query heads are folded into the rows of one product. Backward computes the probabilities again, so memory
grows with the sequence and not with its square. As in transformers' eager attention, the scores are rounded to bf16.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpcore.kernels import attention


def causal_attention(q_BSHD: Tensor, k_BSGD: Tensor, v_BSGD: Tensor) -> Tensor:
    if q_BSHD.dtype != torch.bfloat16 or q_BSHD.shape[1] == 1:
        return attention.causal_attention(q_BSHD, k_BSGD, v_BSGD)
    return _BlockedAttention.apply(q_BSHD, k_BSGD, v_BSGD)


def _fold(x_BSHD: Tensor, groups: int) -> Tensor:
    """To [B x G, S, H / G, D]."""
    return x_BSHD.unflatten(2, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _unfold(x_NSRD: Tensor, batch: int) -> Tensor:
    return x_NSRD.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)


def _probabilities(q_NSRD: Tensor, k_NSD: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each block of queries, and its probabilities over the keys up to its end: [N, queries x R, keys]."""
    _, length, fold, size = q_NSRD.shape
    height = 64 if fold > 2 else 128
    future = q_NSRD.new_full((height, height), -torch.inf).triu(1).repeat_interleave(fold, dim=0)
    for start in range(0, length, height):
        stop = min(start + height, length)
        queries = q_NSRD[:, start:stop].flatten(1, 2)
        scores = queries.new_empty(*queries.shape[:2], stop)
        scores.baddbmm_(queries, k_NSD[:, :stop].mT, beta=0, alpha=size**-0.5)
        scores[:, :, start:] += future[: queries.shape[1], : stop - start]
        yield slice(start, stop), scores.softmax(-1)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, _, groups, _ = k.shape
        q, k, v = _fold(q, groups), _fold(k, groups)[:, :, 0], _fold(v, groups)[:, :, 0]
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        for block, probabilities in _probabilities(q, k):
            out[:, block].flatten(1, 2).copy_(probabilities @ v[:, : block.stop])
        return _unfold(out, batch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        batch, scale = len(grad), q.shape[-1] ** -0.5
        grad = _fold(grad, len(k) // batch)
        grad_q = torch.empty_like(q)
        grad_k, grad_v = k.new_zeros(2, *k.shape, dtype=torch.float32)
        for block, probabilities in _probabilities(q, k):
            seen, grad_out = slice(block.stop), grad[:, block].flatten(1, 2)
            grad_v[:, seen] += probabilities.mT @ grad_out
            grad_scores = torch.ops.aten._softmax_backward_data(grad_out @ v[:, seen].mT, probabilities, -1, q.dtype)
            grad_k[:, seen] += grad_scores.mT @ q[:, block].flatten(1, 2)
            torch.mul(grad_scores @ k[:, seen], scale, out=grad_q[:, block].flatten(1, 2))
        grads = (grad_q, grad_k.mul_(scale)[:, :, None], grad_v[:, :, None])
        return tuple(_unfold(x.to(q.dtype), batch) for x in grads)
