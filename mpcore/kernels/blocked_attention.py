"""bf16 attention for CPUs, where batched products over blocks of queries are two to three times as fast as SDPA.

A group's query heads are folded into the rows of one product. Backward computes the probabilities again, so memory
grows with the sequence and not with its square. As in transformers' eager attention, the scores are rounded to bf16.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcore.kernels import attention


def causal_attention(q_BSHD: Tensor, k_BSGD: Tensor, v_BSGD: Tensor) -> Tensor:
    length = q_BSHD.shape[1]
    if q_BSHD.dtype != torch.bfloat16 or length == 1:
        return attention.causal_attention(q_BSHD, k_BSGD, v_BSGD)
    height = min(64 if q_BSHD.shape[2] > 2 * k_BSGD.shape[2] else 128, length)
    if extra := -length % height:
        padded = (F.pad(x, (0, 0, 0, 0, 0, extra)) for x in (q_BSHD, k_BSGD, v_BSGD))
        return _BlockedAttention.apply(*padded, height)[:, :length]
    return _BlockedAttention.apply(q_BSHD, k_BSGD, v_BSGD, height)


def _blocks(x_BSHD: Tensor, groups: int, height: int) -> Tensor:
    """A view as [blocks, B, G, height, H / G, D]."""
    return x_BSHD.unflatten(2, (groups, -1)).unflatten(1, (-1, height)).permute(1, 0, 3, 2, 4, 5)


def _folded(x_BSHD: Tensor, groups: int, height: int) -> Tensor:
    """[blocks, B x G, height x H / G, D]. The products copy any operand that is not contiguous."""
    return _blocks(x_BSHD, groups, height).contiguous().flatten(3, 4).flatten(1, 2)


def _by_group(x_BSGD: Tensor) -> Tensor:
    return x_BSGD.transpose(1, 2).contiguous().flatten(0, 1)


def _probabilities(q_LNRD: Tensor, k_NSD: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block of queries: the keys up to its end, and its probabilities over them."""
    height = k_NSD.shape[1] // len(q_LNRD)
    future = q_LNRD.new_full((height, height), -torch.inf).triu_(1).repeat_interleave(q_LNRD.shape[2] // height, dim=0)
    for index, queries in enumerate(q_LNRD):
        keys = k_NSD[:, : (index + 1) * height].contiguous()
        scores = queries.new_empty(*queries.shape[:2], keys.shape[1])
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=keys.shape[2] ** -0.5)
        scores[:, :, -height:].add_(future)
        yield keys, torch.softmax(scores, -1, out=scores)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, height: int) -> Tensor:
        out, groups = q.new_empty(q.shape), k.shape[2]
        q, k, v = _folded(q, groups, height), _by_group(k), _by_group(v)
        ctx.save_for_backward(q, k, v)
        for target, (keys, probabilities) in zip(_blocks(out, groups, height), _probabilities(q, k), strict=True):
            target.copy_(torch.bmm(probabilities, v[:, : keys.shape[1]].contiguous()).view_as(target))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        groups, height, scale = len(k) // len(grad), k.shape[1] // len(q), q.shape[-1] ** -0.5
        grad_q = grad.new_empty(grad.shape)
        grad_k, grad_v = k.new_zeros(2, *k.shape, dtype=torch.float32)
        blocks = (q, _folded(grad, groups, height), _blocks(grad_q, groups, height), _probabilities(q, k))
        for queries, grad_out, target, (keys, probabilities) in zip(*blocks, strict=True):
            seen = slice(keys.shape[1])
            grad_v[:, seen].add_(torch.bmm(probabilities.mT, grad_out))
            grad_probabilities = torch.bmm(grad_out, v[:, seen].contiguous().mT)
            grad_scores = torch.ops.aten._softmax_backward_data(grad_probabilities, probabilities, -1, q.dtype)
            grad_k[:, seen].add_(torch.bmm(grad_scores.mT, queries), alpha=scale)
            target.copy_(torch.baddbmm(queries, grad_scores, keys, beta=0, alpha=scale).view_as(target))
        return grad_q, *(x.to(q.dtype).unflatten(0, (-1, groups)).transpose(1, 2) for x in (grad_k, grad_v)), None
