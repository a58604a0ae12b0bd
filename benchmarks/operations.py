"""Each Triton kernel beside its compiled definition, Liger where it is installed, and a plain copy.

    python benchmarks/operations.py

On a GPU the sizes are those of a micro batch of the 8B model. On a CPU they are tiny and Triton is interpreted, which
shows only that the script works. Times are forward plus backward. Bandwidth counts the bytes that have to move.
"""

import os
import sys
import time
from importlib import import_module
from importlib.util import find_spec

import torch

from mpcore.kernels import Kernels
from mpcore.kernels.adamw import update_
from mpcore.kernels.fp8 import E4M3, E5M2
from mpcore.kernels.split import join, split
from mpcore.training.hardware import device_name

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
TOKENS, HIDDEN, FFN, HEADS, KV_HEADS, VOCABULARY = (8192, 4096, 14336, 32, 8, 128256) if GPU else (16, 64, 96, 4, 2, 99)
REPEATS = 20 if GPU else 1


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def seconds(call):
    call()
    if not GPU:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**8)  # the host gets ahead, so that its launches are not timed
    start.record()
    for _ in range(REPEATS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / REPEATS


def both_ways(function, leaves, *rest):
    leaves = [leaf.detach().clone().requires_grad_() for leaf in leaves]
    outputs = function(*leaves, *rest)
    upstream = [torch.randn_like(out) for out in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(function(*leaves, *rest), leaves, upstream)


def compiled(function):
    return torch.compile(function, dynamic=False)


def differentiable(name, leaves, *rest):
    ours, defined = getattr(Kernels.triton(), name), getattr(Kernels, name)
    return both_ways(ours, leaves, *rest), both_ways(compiled(defined), leaves, *rest)


# A case gives its bytes, then calls of ours and of the compiled definition, then what makes a call of Liger's.


def rms_norm():
    leaves = [randn(TOKENS, HIDDEN), randn(HIDDEN)]

    def theirs(liger):
        return both_ways(liger.liger_rms_norm, leaves, 1e-5)

    return 5 * leaves[0].nbytes, *differentiable("rms_norm", leaves, 1e-5), theirs


def add_rms_norm():
    leaves = [randn(TOKENS, HIDDEN), randn(TOKENS, HIDDEN), randn(HIDDEN)]

    def theirs(liger):
        return both_ways(liger.liger_fused_add_rms_norm, leaves, 1e-5)

    return 8 * leaves[0].nbytes, *differentiable("add_rms_norm", leaves, 1e-5), theirs


def split_heads():
    """Liger rotates in place and leaves the values alone, so it moves fewer bytes."""
    size = HIDDEN // HEADS
    qkv, angles = randn(1, TOKENS, HEADS + 2 * KV_HEADS, size), randn(TOKENS, size // 2, dtype=torch.float32)
    rotation = torch.stack([angles.cos(), angles.sin()])
    q_and_k = [randn(1, TOKENS, heads, size).transpose(1, 2) for heads in (HEADS, KV_HEADS)]

    def theirs(liger):
        return both_ways(liger.liger_rope, q_and_k, *rotation.repeat(1, 1, 2)[:, None].bfloat16())

    return 4 * qkv.nbytes, *differentiable("split_heads", [qkv], rotation, KV_HEADS), theirs


def swiglu():
    gate_up = randn(TOKENS, 2 * FFN)

    def theirs(liger):
        return both_ways(liger.liger_swiglu, gate_up.chunk(2, dim=1))

    return 4 * gate_up.nbytes, *differentiable("swiglu", [gate_up]), theirs


def cross_entropy():
    """Liger's forward pass leaves the gradient in the logits, as these do."""
    logits = randn(TOKENS // 2, VOCABULARY)
    targets, scale = torch.randint(VOCABULARY, (len(logits),), device=DEVICE), randn(len(logits), dtype=torch.float32)

    def call(statistics, gradient_):
        return lambda: gradient_(logits, targets, VOCABULARY, statistics(logits, targets, VOCABULARY)[0], scale)

    ours = call(Kernels.triton().logit_statistics, Kernels.triton().logit_gradient_)

    def theirs(liger):
        return lambda: liger.liger_cross_entropy(logits.detach().requires_grad_(), targets)

    return 3 * logits.nbytes, ours, call(compiled(Kernels.logit_statistics), compiled(Kernels.logit_gradient_)), theirs


def adamw():
    main, grad, first, second = (randn(HIDDEN * FFN, dtype=torch.float32).abs_() for _ in range(4))
    coefficients = torch.tensor([1, 1, 0.999, 1e-3, 1, 0.1, 0.95, 0.05, 1e-8], device=DEVICE)
    state = (*split(main), grad, first, second, coefficients)

    def whole(weight, remainder, *rest):
        main = join(weight, remainder)
        update_(main, *rest)
        weight[:], remainder[:] = split(main)

    ours, defined = Kernels.triton().adamw_, compiled(whole)
    return 28 * len(main), lambda: ours(*state), lambda: defined(*state), None


def to_fp8():
    """The largest magnitude of a gradient, and both its layouts."""
    x = randn(TOKENS, 2 * FFN)

    def cast(kernels):
        return lambda: kernels.to_fp8(x, kernels.amax(x), E5M2, True, True)

    return 3 * x.nbytes, cast(Kernels.triton()), compiled(cast(Kernels())), None


def has_fp8():
    return not GPU or torch.cuda.get_device_capability() >= (8, 9)


def products():
    """The calls that bound a step, with their FLOPs."""
    kernels, flops = Kernels.select(DEVICE), 2 * TOKENS * HIDDEN * FFN
    x, weight, grad = randn(TOKENS, HIDDEN), randn(FFN, HIDDEN), randn(TOKENS, FFN)
    total = torch.zeros_like(weight, dtype=torch.float32)
    yield "bf16 product", flops, lambda: x @ weight.T
    yield "bf16 weight gradient", flops, lambda: kernels.add_weight_gradient_(total, grad, x)
    if has_fp8():
        formats = ((x, E4M3), (weight, E4M3), (grad, E5M2))
        x8, weight8, grad8 = (kernels.to_fp8(t, kernels.amax(t), dtype, True, True) for t, dtype in formats)
        yield "FP8 product", flops, lambda: kernels.scaled_mm(x8, weight8, torch.bfloat16, fast=True)
        yield "FP8 weight gradient", flops, lambda: kernels.add_scaled_mm_(total, grad8.T, x8.T)
    qkv = [randn(1, TOKENS, heads, HIDDEN // HEADS) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    yield "causal attention", 6 * TOKENS**2 * HIDDEN, both_ways(kernels.attention, qkv)


def liger_cell(make_call):
    if not (make_call and find_spec("liger_kernel")):
        return "-"
    try:
        return f"{seconds(make_call(import_module('liger_kernel.transformers.functional'))) * 1e6:,.0f}"
    except Exception as error:  # a peer's failure should not cost the other rows
        print(f"Liger: {error!r:.200}", file=sys.stderr)
        return "failed"


def main():
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    source, target = randn(TOKENS, 2 * FFN), randn(TOKENS, 2 * FFN)
    copy = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    print(f"{device_name(DEVICE)}, torch {torch.__version__}: a copy moves {copy / 1e9:,.0f} GB/s")
    print(f"{'microseconds':<24}{'mpcore':>10}{'compiled':>10}{'Liger':>10}{'of a copy':>11}")
    for case in (rms_norm, add_rms_norm, split_heads, swiglu, cross_entropy, adamw, *[to_fp8] * has_fp8()):
        size, ours, defined, theirs = case()
        taken = seconds(ours)
        cells = f"{taken * 1e6:>10,.0f}{seconds(defined) * 1e6:>10,.0f}{liger_cell(theirs):>10}"
        print(f"{case.__name__:<24}{cells}{size / taken / copy:>11.0%}", flush=True)
    for name, flops, call in products():
        taken = seconds(call)
        print(f"{name:<24}{taken * 1e6:>10,.0f}{flops / taken / 1e12:>12.3g} TFLOP/s", flush=True)


if __name__ == "__main__":
    main()
