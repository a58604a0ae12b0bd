"""SwiGLU in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _forward(gate_up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = row * 2 * width + columns
    gate = tl.load(gate_up + at, inside).to(tl.float32)
    up = tl.load(gate_up + at + width, inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _backward(gate_up: tl.tensor, grad_out: tl.tensor, grad_in: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = row * 2 * width + columns
    gate = tl.load(gate_up + at, inside).to(tl.float32)
    up = tl.load(gate_up + at + width, inside).to(tl.float32)
    grad = tl.load(grad_out + row * width + columns, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(grad_in + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(grad_in + at + width, grad * gate * sigmoid, inside)


def _launch(kernel: Any, gate_up: Tensor, *others: Tensor) -> None:
    width = gate_up.shape[-1] // 2
    kernel[gate_up.numel() // (2 * width), triton.cdiv(width, _BLOCK)](gate_up, *others, width, BLOCK=_BLOCK)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        _launch(_forward, gate_up, out)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        grad_in = torch.empty_like(gate_up)
        _launch(_backward, gate_up, grad_out.contiguous(), grad_in)
        return grad_in


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up.contiguous())
