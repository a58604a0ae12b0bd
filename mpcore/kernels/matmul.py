"""A weight's gradient, added straight into its fp32 buffer."""

import torch
from torch import Tensor


def add_weight_gradient_(total_OI: Tensor, grad_TO: Tensor, x_TI: Tensor) -> None:
    if x_TI.dtype == total_OI.dtype:
        total_OI.addmm_(grad_TO.T, x_TI)
    elif x_TI.is_cuda:
        torch.addmm(total_OI, grad_TO.T, x_TI, out_dtype=total_OI.dtype, out=total_OI)
    else:
        total_OI.add_(grad_TO.T @ x_TI)
