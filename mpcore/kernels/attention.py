"""Causal grouped-query attention."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def causal_attention(q_BSHD: Tensor, k_BSGD: Tensor, v_BSGD: Tensor) -> Tensor:
    """There are as many queries as keys, or only the newest."""
    q, k, v = (x.transpose(1, 2) for x in (q_BSHD, k_BSGD, v_BSGD))
    if q.shape[2] == 1:
        # It sees every key, so a group's heads can be rows of one product. cuDNN would build a plan for each length.
        with sdpa_kernel(_FASTEST_FIRST[1:], set_priority=True):
            return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, k.shape[3]), k, v).reshape(q_BSHD.shape)
    if q.is_cuda and q.dtype == torch.float32:
        # CUDA's only fused fp32 kernel has no grouped form, and the unfused one needs memory for S x S scores.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
