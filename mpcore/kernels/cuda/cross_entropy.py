"""Cross-entropy on logits in their own dtype: one read for the statistics, one read and write for the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _statistics(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    height: int,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    # Finite, so that a block of -inf logits, or none at all, gives a sum of 0 and not a NaN.
    peak = tl.full((), -3.0e38, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, other=0).to(tl.float32)
        values = tl.where(columns < WIDTH, values, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(values, axis=0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak), axis=0)
        peak = new_peak
    target = tl.load(targets + row)
    tl.store(out + row, peak + tl.log(total))
    tl.store(out + height + row, tl.load(logits + target, (target >= 0) & (target < WIDTH), other=0).to(tl.float32))


@triton.jit
def _gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    scales: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + row * STRIDE + columns
    softmax = tl.exp(tl.load(at, columns < STRIDE, other=0).to(tl.float32) - tl.load(log_sums + row))
    gradient = tl.where(columns == tl.load(targets + row), softmax - 1, softmax) * tl.load(scales + row)
    tl.store(at, tl.where(columns < WIDTH, gradient, 0), columns < STRIDE)


def logit_statistics(logits_TV: Tensor, targets_T: Tensor, width: int) -> Tensor:
    height, stride = logits_TV.shape
    out = logits_TV.new_empty(2, height, dtype=torch.float32)
    _statistics[(height,)](logits_TV.contiguous(), targets_T.contiguous(), out, height, stride, width, _BLOCK)
    return out


def logit_gradient_(logits_TV: Tensor, targets_T: Tensor, width: int, log_sum_T: Tensor, scale_T: Tensor) -> None:
    assert logits_TV.is_contiguous()
    height, stride = logits_TV.shape
    per_row = (targets_T.contiguous(), log_sum_T.contiguous(), scale_T.contiguous())
    _gradient[height, triton.cdiv(stride, _BLOCK)](logits_TV, *per_row, stride, width, _BLOCK, num_warps=8)
