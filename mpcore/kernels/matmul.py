"""A weight's gradient, added straight into its fp32 buffer."""

import torch
from torch import Tensor

_CACHED_ELEMENTS = 1 << 18


def add_weight_gradient_(total_OI: Tensor, grad_TO: Tensor, x_TI: Tensor) -> None:
    if x_TI.dtype == total_OI.dtype:
        total_OI.addmm_(grad_TO.T, x_TI)
    elif x_TI.is_cuda:
        torch.addmm(total_OI, grad_TO.T, x_TI, out_dtype=total_OI.dtype, out=total_OI)
    else:
        # A mixed add first makes an fp32 copy of its operand, which should stay in the cache.
        rows = max(_CACHED_ELEMENTS // total_OI.shape[1], 1)
        for total, term in zip(total_OI.split(rows), (grad_TO.T @ x_TI).split(rows), strict=True):
            total.add_(term)
