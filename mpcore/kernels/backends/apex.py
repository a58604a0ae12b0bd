"""NVIDIA apex's fused norms, weight-gradient accumulation and Adam."""

from collections.abc import Callable
from functools import partial
from typing import Any

import amp_C  # type: ignore[import-not-found]
import fused_weight_gradient_mlp_cuda  # type: ignore[import-not-found]
import torch
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine
from torch import Tensor

from mpcore.kernels.adamw import Coefficients
from mpcore.kernels.split import join, split

_PIECE_ELEMENTS = 1 << 25  # bounds the fp32 copies of the weights and of the clipped gradients
_CHUNK_ELEMENTS = 2048 * 32  # what apex's own optimizers give a thread block


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return fused_rms_norm_affine(x, weight, weight.shape, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return fused_layer_norm_affine(x, weight, bias, weight.shape, eps)


def _after_add(norm: Callable[..., Tensor], x: Tensor, branch: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = x + branch
    return norm(total, *rest), total


def add_weight_gradient_(total_OI: Tensor, grad_TO: Tensor, x_TI: Tensor) -> None:
    assert total_OI.is_contiguous()  # apex reads no strides
    if len(x_TI):
        fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(x_TI.contiguous(), grad_TO.contiguous(), total_OI)


@torch.no_grad()
def adamw_(
    weight: Tensor, remainder: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, coefficients: Tensor
) -> None:
    c: Any = Coefficients(*coefficients.tolist())  # apex takes its scalars from the host, so this waits for the device
    if not c.apply:
        return
    # The bias corrections are folded into the rate and eps. Then: any step, AdamW's mode, no correction, no decay.
    scalars = (c.step_size * c.correction, 1 - c.beta1_rest, c.beta2, c.eps * c.correction, 1, 1, 0, 0.0)
    unused_flag = grad.new_zeros(1, dtype=torch.int32)
    for start in range(0, len(weight), _PIECE_ELEMENTS):
        at = slice(start, start + _PIECE_ELEMENTS)
        main = weight[at] if remainder is None else join(weight[at], remainder[at])
        tensors = [[grad[at] * c.clip], [main.mul_(c.keep)], [exp_avg[at]], [exp_avg_sq[at]]]
        amp_C.multi_tensor_adam(_CHUNK_ELEMENTS, unused_flag, tensors, *scalars)
        if remainder is not None:
            weight[at], remainder[at] = split(main)


def operations() -> dict[str, Callable[..., Any]]:
    return {
        "rms_norm": rms_norm,
        "add_rms_norm": partial(_after_add, rms_norm),
        "layer_norm": layer_norm,
        "add_layer_norm": partial(_after_add, layer_norm),
        "add_weight_gradient_": add_weight_gradient_,
        "adamw_": adamw_,
    }
