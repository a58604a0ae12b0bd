"""The operations of experts: a matrix product for each group of rows, and the mixing of their results."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Groups(NamedTuple):
    sizes: list[int]
    """The rows of each expert, which may be none."""
    ends: Tensor
    """Their running sum, on the device."""


def grouped_product(x_TI: Tensor, weights_EIO: Tensor, groups: Groups) -> Tensor:
    aligned = weights_EIO.shape[1] % 8 == weights_EIO.shape[2] % 8 == 0
    # On other GPUs torch loops as well, after copying the offsets to the host.
    has_kernel = x_TI.is_cuda and torch.cuda.get_device_capability(x_TI.device)[0] in (9, 10)
    if has_kernel and x_TI.dtype == torch.bfloat16 and aligned and len(x_TI):
        return F.grouped_mm(x_TI.contiguous(), weights_EIO, offs=groups.ends)
    out = x_TI.new_empty(len(x_TI), weights_EIO.shape[2])
    for rows, weight, target in zip(x_TI.split(groups.sizes), weights_EIO, out.split(groups.sizes), strict=True):
        torch.mm(rows, weight, out=target)
    return out


def mix(outputs_TKH: Tensor, weights_TK: Tensor) -> Tensor:
    return (outputs_TKH * weights_TK.to(outputs_TKH.dtype)[:, :, None]).sum(1)
