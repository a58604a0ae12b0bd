"""FP8 with one scale for each tensor: a value is its FP8 code times the scale."""

import torch
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALLEST_AMAX = 2.0**-44  # the product of two scales is then still a normal fp32


def amax(x: Tensor) -> Tensor:
    """The largest magnitude, as an fp32 scalar. It is 0 for an empty tensor, and a NaN stays one."""
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(x.detach())
    return torch.maximum(-low, high).float()


def scale_of(amax: Tensor) -> Tensor:
    """The scale that gives `amax` the largest E4M3 code. It is positive for an all-zero tensor too."""
    # By a tensor: CUDA multiplies by a number's reciprocal, so its scales would not be the export's to the bit.
    return amax.clamp(min=SMALLEST_AMAX) / torch.full_like(amax, torch.finfo(E4M3).max)


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """Rounds to the nearest code. It saturates, where torch's own cast gives a NaN or an infinity."""
    limit = torch.finfo(dtype).max
    return (x.float() / scale).clamp_(-limit, limit).to(dtype)
