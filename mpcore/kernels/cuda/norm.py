"""RMSNorm with its residual add. The weight's gradient is summed without atomics, so it is repeatable."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 2048
_TILES_PER_PROGRAM = 16  # in backward, so that few partial sums of the weight's gradient are written


@triton.jit
def _forward(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    height: int,
    width: int,
    eps: float,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * width + columns, (rows < height) & (columns < width)
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    if branch is not None:
        # Rounded first: backward and recomputation see only the stored sum.
        rounded = (values + tl.load(branch + at, inside, other=0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / width + eps)
    gain = tl.load(weight + columns, columns < width, other=0).to(tl.float32)
    tl.store(normed + at, values * scale * gain, inside)


@triton.jit
def _backward(
    total: tl.tensor,
    weight: tl.tensor,
    grad_normed: tl.tensor,
    grad_total: tl.tensor,
    grad_x: tl.tensor,
    grad_weight: tl.tensor,
    height: int,
    width: int,
    eps: float,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + columns, columns < width, other=0).to(tl.float32)
    grad_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        rows = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = rows * width + columns, (rows < height) & (columns < width)
        values = tl.load(total + at, inside, other=0).to(tl.float32)
        grad = tl.load(grad_normed + at, inside, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / width + eps)
        unit = values * scale
        grad_gain += grad * unit
        grad *= gain
        grad = (grad - unit * (tl.sum(grad * unit, axis=1)[:, None] / width)) * scale
        if grad_total is not None:
            grad += tl.load(grad_total + at, inside, other=0).to(tl.float32)
        tl.store(grad_x + at, grad, inside)
    tl.store(grad_weight + program * width + columns, tl.sum(grad_gain, axis=0)[None, :], columns < width)


def _tiling(x: Tensor) -> tuple[int, int, dict[str, int]]:
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    rows = max(1, _TILE_ELEMENTS // block)
    return x.numel() // width, width, {"ROWS": rows, "BLOCK": block, "num_warps": min(16, rows * block // 512)}


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
        normed = torch.empty_like(x)
        total = None if branch is None else torch.empty_like(x)
        height, width, tiling = _tiling(x)
        _forward[(triton.cdiv(height, tiling["ROWS"]),)](x, branch, weight, total, normed, height, width, eps, **tiling)
        ctx.save_for_backward(x if total is None else total, weight)
        ctx.eps = eps
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        height, width, tiling = _tiling(total)
        programs = triton.cdiv(height, tiling["ROWS"] * _TILES_PER_PROGRAM)
        grad_x = torch.empty_like(total)
        grad_weight = total.new_empty(programs, width, dtype=torch.float32)
        grads = (grad_normed.contiguous(), None if grad_total is None else grad_total.contiguous(), grad_x, grad_weight)
        _backward[(programs,)](total, weight, *grads, height, width, ctx.eps, TILES=_TILES_PER_PROGRAM, **tiling)
        return grad_x, None if grad_total is None else grad_x, grad_weight.sum(0).to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _AddRMSNorm.apply(x.contiguous(), None, weight, eps)[0]


def add_rms_norm(x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _AddRMSNorm.apply(x.contiguous(), branch.contiguous(), weight, eps)
