"""Calls every Triton kernel's wrapper, and builds each launch for sm_90 in place of running it. It needs no GPU."""

import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mpcore.kernels import Kernels
from mpcore.kernels.fp8 import E4M3, E5M2
from tests.kernels.cases import DIFFERENTIABLE, LOGIT_SIZES, adamw_case, logits_case, randn

LAUNCH = JITFunction.run
HOPPER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0
)
MOST_SHARED_BYTES = 227 << 10


def build(kernel, *args, grid, warmup, **kwargs):
    """Triton's own launch up to the driver, so arguments are typed and specialised as on a GPU."""
    compiled = LAUNCH(kernel, *args, grid=grid, warmup=True, **kwargs)
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= MOST_SHARED_BYTES and compiled.metadata.num_warps <= 32
    if "FORMAT" in kernel.arg_names and args[0].dtype != torch.uint8:
        # The rounding that the tests give the interpreter.
        assert re.search(r"cvt\.rn\.satfinite\.e[45]m[23]x2\.f32", compiled.asm["ptx"])
    print(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")


def main():
    triton.runtime.driver.set_active(HOPPER)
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
        kernels.adamw_(*adamw_case(dtype, 1 if order < 0 else 1024))
    x = randn(40, 24, dtype=torch.bfloat16)
    for source, *rest in ((x[:1], E4M3, True, False), (x, E5M2, True, True), (x.to(E4M3), E4M3, False, True)):
        kernels.to_fp8(source, kernels.amax(x), *rest)


if __name__ == "__main__":
    main()
