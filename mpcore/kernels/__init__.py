"""Operations on one rank's tensors. Each has one torch definition: its CPU path, and the oracle of its fast path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from mpcore.errors import ConfigError
from mpcore.kernels import (
    activation,
    adamw,
    attention,
    backends,
    blocked_attention,
    cross_entropy,
    fp8_matmul,
    grouped,
    matmul,
    norm,
    random,
    rope,
)
from mpcore.kernels.backends.check import check
from mpcore.kernels.fp8 import amax

GPU_LOSS_CHUNK_TOKENS = 4096
_FUSIBLE = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "add_layer_norm",
    "split_heads",
    "swiglu",
    "gelu",
    "dropout",
    "mix",
    "logit_statistics",
    "logit_gradient_",
)


@dataclass(frozen=True)
class Kernels:
    """The implementation of each operation. `Kernels()` is the definitions; `select` gives the fastest."""

    rms_norm: Callable[..., Tensor] = norm.rms_norm
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = norm.add_rms_norm
    layer_norm: Callable[..., Tensor] = norm.layer_norm
    add_layer_norm: Callable[..., tuple[Tensor, Tensor]] = norm.add_layer_norm
    split_heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = rope.split_heads
    attention: Callable[..., Tensor] = attention.causal_attention
    swiglu: Callable[..., Tensor] = activation.swiglu
    gelu: Callable[..., Tensor] = activation.gelu
    dropout: Callable[..., Tensor] = random.dropout
    mix: Callable[..., Tensor] = grouped.mix
    logit_statistics: Callable[..., Tensor] = cross_entropy.logit_statistics
    logit_gradient_: Callable[..., None] = cross_entropy.logit_gradient_
    adamw_: Callable[..., None] = adamw.adamw_
    add_weight_gradient_: Callable[..., None] = matmul.add_weight_gradient_
    amax: Callable[..., Tensor] = amax
    to_fp8: Callable[..., fp8_matmul.Scaled] = fp8_matmul.to_fp8
    scaled_mm: Callable[..., Tensor] = fp8_matmul.scaled_mm
    add_scaled_mm_: Callable[..., None] = fp8_matmul.add_scaled_mm_
    loss_chunk_tokens: int = 1024
    use_fp8: bool = False
    """Whether linear layers multiply in FP8."""

    @classmethod
    def select(
        cls, device: torch.device, compile: bool = False, precision: str = "bf16", backend: str = "native"
    ) -> Self:
        """Triton kernels on CUDA; `compile` fuses every operation that is still its definition."""
        use_fp8 = precision == "fp8"
        if use_fp8 and device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
            raise ConfigError(
                f"train.precision=fp8 needs a GPU of compute capability 8.9 or more (Ada, Hopper, Blackwell), and "
                f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}; use train.precision=bf16"
            )
        kernels = cls.triton() if device.type == "cuda" else cls(attention=blocked_attention.causal_attention)
        kernels = replace(kernels, use_fp8=use_fp8)
        if backend != "native":
            kernels = kernels._with_backend(backend, device)
        if not compile:
            return kernels
        plain = [name for name in _FUSIBLE if getattr(kernels, name) is getattr(cls, name)]
        compiled: dict[str, Any] = {name: torch.compile(getattr(cls, name)) for name in plain}
        if kernels.adamw_ is cls.adamw_:
            compiled["adamw_"] = partial(adamw.adamw_, update_=torch.compile(adamw.update_, dynamic=True))
        return replace(kernels, **compiled)

    @classmethod
    def triton(cls) -> Self:
        # Imported here because torch brings Triton only in its CUDA builds.
        from mpcore.kernels.cuda import activation, adamw, cross_entropy, fp8_matmul, norm, rope

        return cls(
            rms_norm=norm.rms_norm,
            add_rms_norm=norm.add_rms_norm,
            split_heads=rope.split_heads,
            swiglu=activation.swiglu,
            logit_statistics=cross_entropy.logit_statistics,
            logit_gradient_=cross_entropy.logit_gradient_,
            adamw_=adamw.adamw_,
            amax=fp8_matmul.amax,
            to_fp8=fp8_matmul.to_fp8,
            loss_chunk_tokens=GPU_LOSS_CHUNK_TOKENS,
        )

    def _with_backend(self, backend: str, device: torch.device) -> Self:
        offered = backends.load(backend)
        used: dict[str, Any] = {name: offered[name] for name in offered if self.use_fp8 or "scaled_mm" not in name}
        for name, theirs in used.items():
            check(backend, name, theirs, getattr(Kernels, name), device)
        return replace(self, **used)
