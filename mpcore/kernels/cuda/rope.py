"""Splitting and rotating QKV in one pass. Backward is the same kernel: the inverse rotation, copying the other way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpcore.kernels import rope


@triton.jit
def _move_heads(
    packed: tl.tensor,
    separate: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    heads, pairs = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = heads * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    source = separate if BACKWARD else packed
    target = packed if BACKWARD else separate
    first = tl.load(source + at, inside).to(tl.float32)
    second = tl.load(source + at + HALF, inside).to(tl.float32)
    if cos is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + at, first, inside)
    tl.store(target + at + HALF, second, inside)


@triton.jit
def _split(
    qkv: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotation: tl.tensor,
    length: int,
    Q: tl.constexpr,
    Q_BLOCK: tl.constexpr,
    KV: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)[None, :]
    angles = rotation + token % length * HALF + pairs
    cos = tl.load(angles, pairs < HALF)
    sin = tl.load(angles + length * HALF, pairs < HALF)
    if BACKWARD:
        sin = -sin
    qkv += token * (Q + 2 * KV) * 2 * HALF
    kv_start = token * KV * 2 * HALF
    _move_heads(qkv, q + token * Q * 2 * HALF, cos, sin, Q, Q_BLOCK, HALF, BLOCK, BACKWARD)
    _move_heads(qkv + Q * 2 * HALF, k + kv_start, cos, sin, KV, KV_BLOCK, HALF, BLOCK, BACKWARD)
    _move_heads(qkv + (Q + KV) * 2 * HALF, v + kv_start, None, None, KV, KV_BLOCK, HALF, BLOCK, BACKWARD)


def _launch(qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, backward: bool) -> None:
    batch, length, _, size = qkv.shape
    extents = [n for extent in (q.shape[2], k.shape[2], size // 2) for n in (extent, triton.next_power_of_2(extent))]
    _split[(batch * length,)](qkv, q, k, v, rotation, length, *extents, backward, num_warps=4)


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotation: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        batch, length, heads, size = ctx.shape = qkv.shape
        q, k, v = (qkv.new_empty(batch, length, n, size) for n in (heads - 2 * kv_heads, kv_heads, kv_heads))
        _launch(qkv, q, k, v, rotation, backward=False)
        ctx.save_for_backward(rotation)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, None, None]:
        qkv = q.new_empty(ctx.shape)
        _launch(qkv, q.contiguous(), k.contiguous(), v.contiguous(), ctx.saved_tensors[0], backward=True)
        return qkv, None, None


def split_heads(qkv_BSHD: Tensor, rotation: Tensor | None, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    if rotation is None:
        return rope.split_heads(qkv_BSHD, None, kv_heads)
    return _SplitHeads.apply(qkv_BSHD.contiguous(), rotation.contiguous(), kv_heads)
