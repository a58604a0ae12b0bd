"""Modules with the names and signatures of Transformer Engine 2.10 to 2.18 and of apex, that compute in plain torch.

They make the demands of the real kernels, such as contiguous operands, and count their calls.
"""

from collections import Counter
from types import SimpleNamespace

import torch

FORMATS = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def transformer_engine(calls: Counter):
    class DotProductAttention(torch.nn.Module):
        def __init__(self, num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.0,
                     qkv_format="sbhd", attn_mask_type="causal"):  # fmt: skip
            super().__init__()
            assert (qkv_format, attn_mask_type, attention_dropout) == ("bshd", "causal", 0)
            self.sizes = (num_attention_heads, kv_channels, num_gqa_groups or num_attention_heads, kv_channels)

        def forward(self, query_layer, key_layer, value_layer):
            calls["attention"] += 1
            assert (*query_layer.shape[2:], *key_layer.shape[2:]) == self.sizes
            heads, size, groups, _ = self.sizes
            k, v = (x.float().repeat_interleave(heads // groups, dim=2) for x in (key_layer, value_layer))
            scores = torch.einsum("bshd,bthd->bhst", query_layer.float(), k) * size**-0.5
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
            return torch.einsum("bhst,bthd->bshd", scores.softmax(-1), v).flatten(2).to(query_layer.dtype)

    class Float8TensorStorage:
        def __init__(self, *, data, fp8_scale_inv, fp8_dtype, data_transpose=None, quantizer=None):
            assert data.dtype == torch.uint8 and data.is_contiguous() and not any(n % 16 for n in data.shape)
            assert fp8_scale_inv.dtype == torch.float32 and fp8_scale_inv.shape == (1,)
            self.values = data.view(FORMATS[fp8_dtype]).float() * fp8_scale_inv

    def general_gemm(A, B, out_dtype=None, quantization_params=None, gelu=False, gelu_in=None, alpha=1.0, beta=None,
                     accumulate=False, layout="TN", out=None, bias=None, use_split_accumulator=False):  # fmt: skip
        calls["accumulating gemm" if accumulate else "gemm"] += 1
        assert layout == "TN"
        product = (B.values @ A.values.T).to(out_dtype)
        if out is not None:
            assert out.is_contiguous() and out.shape == product.shape and out.dtype == out_dtype
            product = out.add_(product) if accumulate else out.copy_(product)
        return product, None, None, None

    return {
        "transformer_engine": SimpleNamespace(),
        "transformer_engine.pytorch": SimpleNamespace(
            DotProductAttention=DotProductAttention, Float8TensorStorage=Float8TensorStorage
        ),
        "transformer_engine.pytorch.constants": SimpleNamespace(TE_DType={v: k for k, v in FORMATS.items()}),
        "transformer_engine.pytorch.cpp_extensions": SimpleNamespace(general_gemm=general_gemm),
    }


def apex(calls: Counter):
    def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6, memory_efficient=False):
        calls["norm"] += 1
        assert input.shape[-1:] == weight.shape == normalized_shape
        x = input.float()
        return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(input.dtype)

    def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6, memory_efficient=False):
        centred = input.float() - input.float().mean(-1, keepdim=True)
        return (fused_rms_norm_affine(centred, weight, normalized_shape, eps) + bias).to(input.dtype)

    def wgrad_gemm_accum_fp32(input, d_output, d_weight, /):
        calls["weight gradient"] += 1
        assert all(x.is_contiguous() for x in (input, d_output, d_weight)) and d_weight.dtype == torch.float32
        d_weight += d_output.float().T @ input.float()

    def multi_tensor_adam(
        chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay, /
    ):
        calls["adam"] += 1
        assert noop_flag.dtype == torch.int32 and mode == 1
        assert all(type(x) is int for x in (chunk_size, step, mode, bias_correction))
        first, second = (1 - beta**step if bias_correction else 1 for beta in (beta1, beta2))
        for g, p, m, v in zip(*tensor_lists, strict=True):
            assert all(x.dtype == torch.float32 and x.is_contiguous() for x in (g, p, m, v))
            m.copy_(beta1 * m + (1 - beta1) * g)
            v.copy_(beta2 * v + (1 - beta2) * g * g)
            p -= lr * (m / first / ((v / second).sqrt() + epsilon) + weight_decay * p)

    return {
        "apex": SimpleNamespace(),
        "apex.normalization": SimpleNamespace(),
        "apex.normalization.fused_layer_norm": SimpleNamespace(
            fused_rms_norm_affine=fused_rms_norm_affine, fused_layer_norm_affine=fused_layer_norm_affine
        ),
        "fused_weight_gradient_mlp_cuda": SimpleNamespace(wgrad_gemm_accum_fp32=wgrad_gemm_accum_fp32),
        "amp_C": SimpleNamespace(multi_tensor_adam=multi_tensor_adam),
    }
