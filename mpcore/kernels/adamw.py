"""AdamW on flat fp32 state, with the gradient's clipping and the main parameter's split in the same pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpcore.kernels.split import join, split

_CACHED_ELEMENTS = 1 << 18  # the temporaries of a piece this long stay in a CPU's cache


class Coefficients(NamedTuple):
    """The order of one step's scalars. They travel as one fp32 tensor, so the host never waits for them."""

    apply: Tensor  # 0 skips the step
    clip: Tensor
    keep: Tensor  # 1 - lr x weight decay
    step_size: Tensor  # lr over the first moment's bias correction
    correction: Tensor  # the root of the second moment's bias correction
    beta1_rest: Tensor  # 1 - beta1
    beta2: Tensor
    beta2_rest: Tensor
    eps: Tensor


def update_(
    weight: Tensor, remainder: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: Tensor
) -> None:
    c = Coefficients(*coefficients.unbind())
    grad = grad * c.clip
    exp_avg.lerp_(grad, c.beta1_rest)
    exp_avg_sq.mul_(c.beta2).addcmul_(grad * c.beta2_rest, grad)
    denominator = exp_avg_sq.sqrt().div_(c.correction).add_(c.eps)
    main = weight if remainder is None else join(weight, remainder)
    main.mul_(c.keep).addcdiv_(exp_avg * -c.step_size, denominator)
    if remainder is not None:
        new_weight, new_remainder = split(main)
        weight.copy_(new_weight)
        remainder.copy_(new_remainder)


def adamw_(
    weight: Tensor,
    remainder: Tensor | None,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    coefficients: Tensor,
    update_: Callable[..., None] = update_,
) -> None:
    """`weight` is fp32 with no remainder, or bf16 with one."""
    if not Coefficients(*coefficients.unbind()).apply:
        return
    with torch.no_grad():
        for start in range(0, len(weight), _CACHED_ELEMENTS):
            piece = slice(start, start + _CACHED_ELEMENTS)
            state = (weight, remainder, grad, exp_avg, exp_avg_sq)
            update_(*(None if x is None else x[piece].detach() for x in state), coefficients)
