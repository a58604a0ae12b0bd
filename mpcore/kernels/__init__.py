"""Operations on one rank's tensors. Each has one torch definition: its CPU path, and the oracle of its fast path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from mpcore.kernels import activation, adamw, attention, blocked_attention, cross_entropy, norm, random, rope

_FUSIBLE = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "add_layer_norm",
    "split_heads",
    "swiglu",
    "gelu",
    "dropout",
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
    logit_statistics: Callable[..., Tensor] = cross_entropy.logit_statistics
    logit_gradient_: Callable[..., None] = cross_entropy.logit_gradient_
    adamw_: Callable[..., None] = adamw.adamw_
    loss_chunk_tokens: int = 1024

    @classmethod
    def select(cls, device: torch.device, compile: bool = False) -> Self:
        """Triton kernels on CUDA; `compile` fuses every operation that is still its definition."""
        kernels = cls.triton() if device.type == "cuda" else cls(attention=blocked_attention.causal_attention)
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
        from mpcore.kernels.cuda import activation, adamw, cross_entropy, norm, rope

        return cls(
            rms_norm=norm.rms_norm,
            add_rms_norm=norm.add_rms_norm,
            split_heads=rope.split_heads,
            swiglu=activation.swiglu,
            logit_statistics=cross_entropy.logit_statistics,
            logit_gradient_=cross_entropy.logit_gradient_,
            adamw_=adamw.adamw_,
            loss_chunk_tokens=4096,
        )
