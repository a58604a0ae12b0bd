"""Transformer Engine's attention and FP8 products. Its own layers are not used, so no state of it is ever saved."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformer_engine.pytorch import DotProductAttention, Float8TensorStorage
from transformer_engine.pytorch.constants import TE_DType
from transformer_engine.pytorch.cpp_extensions import general_gemm

from mpcore.kernels import attention
from mpcore.kernels.fp8_matmul import Scaled, unpadded


def _attention(module_for: Callable[..., Any], q_BSHD: Tensor, k_BSGD: Tensor, v_BSGD: Tensor) -> Tensor:
    _, length, heads, size = q_BSHD.shape
    if q_BSHD.dtype == torch.float32 or length != k_BSGD.shape[1]:
        return attention.causal_attention(q_BSHD, k_BSGD, v_BSGD)  # it has no fused fp32 kernel
    module = module_for(heads, size, num_gqa_groups=k_BSGD.shape[2], qkv_format="bshd", attn_mask_type="causal")
    return module(q_BSHD, k_BSGD, v_BSGD).unflatten(2, (heads, size))


def _gemm(a: Scaled, b: Scaled, dtype: torch.dtype, **options: Any) -> Tensor:
    def storage(x: Scaled) -> Any:
        assert x.codes is not None
        data, kind = x.codes.view(torch.uint8), TE_DType[x.codes.dtype]
        return Float8TensorStorage(data=data, fp8_scale_inv=x.scale.view(1), fp8_dtype=kind)

    # As in cuBLAS, the operands come in reverse.
    return general_gemm(storage(b), storage(a), out_dtype=dtype, layout="TN", **options)[0]


def scaled_mm(a: Scaled, b: Scaled, dtype: torch.dtype, fast: bool = False) -> Tensor:
    return unpadded(_gemm(a, b, dtype, use_split_accumulator=not fast), a, b)


def add_scaled_mm_(total: Tensor, a: Scaled, b: Scaled) -> None:
    assert a.codes is not None and b.codes is not None
    if total.shape == (len(a.codes), len(b.codes)):
        _gemm(a, b, total.dtype, out=total, accumulate=True, use_split_accumulator=True)
    else:
        total.add_(scaled_mm(a, b, total.dtype))


def operations() -> dict[str, Callable[..., Any]]:
    return {
        "attention": partial(_attention, cache(DotProductAttention)),
        "scaled_mm": scaled_mm,
        "add_scaled_mm_": add_scaled_mm_,
    }
