"""An fp32 main parameter, held as its bf16 weight and an int16 remainder. Exact for everything but NaN payloads."""

import torch
from torch import Tensor

from mpcore.dist_checkpointing import to_bfloat16


def split(main: Tensor) -> tuple[Tensor, Tensor]:
    """The remainder is the low half of the bits. The weight is the high half, plus 1 where that is negative."""
    return to_bfloat16(main), main.view(torch.int32).to(torch.int16)


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    # Adding the sign-extended remainder takes the 1 back from the high half.
    magnitude = (weight.view(torch.int16) & 0x7FFF).int().bitwise_left_shift_(16).add_(remainder.int())
    # No split gives a zero a negative remainder, but overwriting the weight can, and the borrow would make a NaN.
    return magnitude.clamp_(min=0).view(torch.float32).copysign_(weight.float())
