"""Splitting a fused QKV product into heads, with rotary positions on the queries and keys."""

import torch
from torch import Tensor


def split_heads(qkv_BSHD: Tensor, rotation: Tensor | None, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """`rotation` is [2, S, D / 2], the fp32 cosines and sines. It rotates halves, as transformers' Llama does."""
    q, k, v = qkv_BSHD.split([qkv_BSHD.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    if rotation is None:
        return q, k, v
    # A view of v would keep the unrotated queries and keys alive until backward.
    return _rotate(q, rotation), _rotate(k, rotation), v.contiguous()


def _rotate(x_BSHD: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, :, None]
    first, second = x_BSHD.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x_BSHD.dtype)
