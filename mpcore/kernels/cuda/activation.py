"""SwiGLU in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _load(gate_up: tl.tensor, width: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's gates and ups, their offsets in the input and in the output, and its mask."""
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = 2 * start + columns, columns < width
    gate = tl.load(gate_up + at, inside).to(tl.float32)
    up = tl.load(gate_up + at + width, inside).to(tl.float32)
    return gate, up, at, start + columns, inside


@triton.jit
def _forward(gate_up: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    gate, up, _, out_at, inside = _load(gate_up, width, BLOCK)
    tl.store(out + out_at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _backward(gate_up: tl.tensor, grad_out: tl.tensor, grad_in: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    gate, up, at, out_at, inside = _load(gate_up, width, BLOCK)
    grad = tl.load(grad_out + out_at, inside).to(tl.float32)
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
