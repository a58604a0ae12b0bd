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


def update_(main: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: Tensor) -> None:
    c = Coefficients(*coefficients.unbind())
    grad = grad * c.clip
    exp_avg.lerp_(grad, c.beta1_rest)
    exp_avg_sq.mul_(c.beta2).addcmul_(grad * c.beta2_rest, grad)
    main.mul_(c.keep).addcdiv_(exp_avg * -c.step_size, exp_avg_sq.sqrt().div_(c.correction).add_(c.eps))


@torch.no_grad()
def adamw_(
    weight: Tensor,
    remainder: Tensor | None,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    coefficients: Tensor,
    update_: Callable[..., None] = update_,
) -> None:
    """`weight` is fp32 with no remainder, or bf16 with one.

    A compiled `update_` leaves the split outside, since one int16 in a loop stops Inductor from vectorising it.
    """
    if not Coefficients(*coefficients.unbind()).apply:
        return
    for start in range(0, len(weight), _CACHED_ELEMENTS):
        piece = slice(start, start + _CACHED_ELEMENTS)
        main = weight[piece] if remainder is None else join(weight[piece], remainder[piece])
        update_(*(x.detach() for x in (main, grad[piece], exp_avg[piece], exp_avg_sq[piece])), coefficients)
        if remainder is not None:
            weight[piece], remainder[piece] = split(main)
