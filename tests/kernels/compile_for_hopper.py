"""Calls every Triton kernel's wrapper, and builds each launch for sm_90 in place of running it. It needs no GPU."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from mpcore.kernels import Kernels
from mpcore.kernels.fp8 import E4M3, E5M2
from tests.kernels.cases import DIFFERENTIABLE, LOGIT_SIZES, adamw_case, logits_case, randn

TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int16: "*i16", torch.int64: "*i64"}
TYPES |= {torch.int32: "*i32", torch.uint8: "*u8"}


def build(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    signature, constants = {}, {}
    for parameter in kernel.params:
        value = values[parameter.name]
        # As at a real launch, None and the integer 1 are constants.
        if parameter.is_constexpr or value is None or (isinstance(value, int) and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = TYPES[value.dtype]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    if "FORMAT" in constants and signature["x"] != "*u8":
        # The rounding that the tests give the interpreter.
        assert re.search(r"cvt\.rn\.satfinite\.e[45]m[23]x2\.f32", compiled.asm["ptx"])
    print(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")


def main():
    JITFunction.run = build
    kernels = Kernels.triton()
    # Each kernel's smallest case in fp32, and its largest in bf16.
    for dtype, order in ((torch.float32, -1), (torch.bfloat16, 1)):
        for name, (case, sizes) in {name: (case, sizes) for name, case, sizes in DIFFERENTIABLE[::order]}.items():
            first, *rest = case(dtype, *sizes)
            outputs = getattr(kernels, name)(first.requires_grad_(), *rest)
            sum(out.sum() for out in (outputs if isinstance(outputs, tuple) else [outputs])).backward()
        for sizes in LOGIT_SIZES[:2] if order < 0 else LOGIT_SIZES[-1:]:
            logits, targets, width = logits_case(dtype, *sizes)
            log_sum, scale = kernels.logit_statistics(logits, targets, width)
            kernels.logit_gradient_(logits, targets, width, log_sum, scale)
        kernels.adamw_(*adamw_case(dtype, 1000))
    x = randn(40, 24, dtype=torch.bfloat16)
    for source, *rest in ((x[:1], E4M3, True, False), (x, E5M2, True, True), (x.to(E4M3), E4M3, False, True)):
        kernels.to_fp8(source, kernels.amax(x), *rest)


if __name__ == "__main__":
    main()
