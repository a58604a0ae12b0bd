"""Clip, join, AdamW and split in one pass: 16 bytes read and 12 written for each parameter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _adamw(
    weight: tl.tensor,
    remainder: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    coefficients: tl.tensor,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    # In the order of `Coefficients`.
    if tl.load(coefficients) == 0:
        return
    clip, keep = tl.load(coefficients + 1), tl.load(coefficients + 2)
    step_size, correction = tl.load(coefficients + 3), tl.load(coefficients + 4)
    beta1_rest, beta2 = tl.load(coefficients + 5), tl.load(coefficients + 6)
    beta2_rest, eps = tl.load(coefficients + 7), tl.load(coefficients + 8)

    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    if remainder is None:
        main = tl.load(weight + at, inside, other=0)
    else:
        high = tl.load(weight + at, inside, other=0).to(tl.int32)
        low = tl.load(remainder + at, inside, other=0).to(tl.int32)
        low = tl.where(((high & 0x7FFF) == 0) & (low < 0), 0, low)
        main = ((high << 16) + low).to(tl.float32, bitcast=True)

    g = tl.load(grad + at, inside, other=0) * clip
    first = tl.load(exp_avg + at, inside, other=0)
    first += (g - first) * beta1_rest
    second = tl.load(exp_avg_sq + at, inside, other=0) * beta2 + g * beta2_rest * g
    main = main * keep - tl.div_rn(first * step_size, tl.div_rn(tl.sqrt_rn(second), correction) + eps)
    tl.store(exp_avg + at, first, inside)
    tl.store(exp_avg_sq + at, second, inside)

    if remainder is None:
        tl.store(weight + at, main, inside)
    else:
        bits = main.to(tl.int32, bitcast=True)
        tl.store(weight + at, tl.where(main != main, 0x7FC0, (bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(remainder + at, bits.to(tl.int16), inside)


def adamw_(
    weight: Tensor, remainder: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: Tensor
) -> None:
    size = weight.numel()
    weight = weight if remainder is None else weight.view(torch.int16)
    # Without fused multiply-adds the compiler has no choice to make, so the fp32 and bf16 variants agree to the bit.
    _adamw[(triton.cdiv(size, _BLOCK),)](
        weight, remainder, grad, exp_avg, exp_avg_sq, coefficients, size, _BLOCK, enable_fp_fusion=False
    )
