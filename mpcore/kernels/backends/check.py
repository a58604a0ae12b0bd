"""A back end's operations against their definitions, on small inputs, before a run relies on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mpcore.errors import ConfigError
from mpcore.kernels.fp8 import E4M3, E5M2, amax
from mpcore.kernels.fp8_matmul import Scaled, to_fp8

# Of each result's norm. Tensor cores sum FP8 products in fewer bits than fp32.
_TOLERANCE_BF16, _TOLERANCE_FP8_SUMS, _TOLERANCE_FP32 = 2e-2, 2e-3, 1e-4


def _draw(*shape: int, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)), device="cpu").to(dtype)


def _arguments(name: str) -> list[Any]:
    """An eps is large, so that one in the wrong place shows."""

    def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [_draw(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]

    def scaled(x: Tensor, dtype: torch.dtype) -> Scaled:
        return to_fp8(x, amax(x), dtype, True, False)

    if name.endswith("norm"):
        return [*leaves(*[(24, 128)] * (1 + ("add" in name)), *[(128,)] * (1 + ("layer" in name))), 0.25]
    if name == "attention":
        return leaves((2, 64, 4, 64), (2, 64, 2, 64), (2, 64, 2, 64))
    total = _draw(48, 32, dtype=torch.float32)
    if name == "add_weight_gradient_":
        return [total, _draw(64, 48), _draw(64, 32)]
    if name == "scaled_mm":
        return [scaled(_draw(40, 64), E4M3), scaled(_draw(24, 64), E4M3), torch.bfloat16, True]
    if name == "add_scaled_mm_":
        return [total, scaled(_draw(48, 64), E5M2), scaled(_draw(32, 64), E4M3)]
    assert name == "adamw_", name
    main, grad, first, second = _draw(4, 1000, dtype=torch.float32)
    return [main, None, grad, first, second.square(), torch.tensor([1, 0.7, 0.9, 0.5, 0.4, 0.1, 0.95, 0.05, 0.25])]


@torch.enable_grad()
def _results(function: Callable[..., Any], arguments: list[Any], move: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The outputs and the inputs' gradients; or, of an operation in place, its arguments."""
    arguments = tree_map_only(Tensor, lambda x: move(x.detach().clone()).requires_grad_(x.requires_grad), arguments)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if (returned := function(*arguments)) is None:
        return tensors
    outputs = tree_leaves(returned)
    if not tensors:
        return outputs
    return [*outputs, *torch.autograd.grad(outputs, tensors, [_draw(*out.shape, seed=9).to(out) for out in outputs])]


def check(backend: str, name: str, theirs: Callable[..., Any], ours: Callable[..., Any], device: torch.device) -> None:
    """`ours` runs on the CPU, in fp32."""
    arguments = _arguments(name)
    expected = _results(ours, arguments, lambda x: x.float() if x.dtype == torch.bfloat16 else x)
    what, advice = f"train.backend={backend}: its {name.rstrip('_')}", "train.backend=native needs no other library"
    try:
        actual = [x.cpu() for x in _results(theirs, arguments, lambda x: x.to(device))]
    except Exception as error:
        raise ConfigError(f"{what} fails on {device} ({type(error).__name__}: {error}); {advice}") from error
    for result, exact in zip(actual, expected, strict=True):
        tolerance = _TOLERANCE_FP8_SUMS if "scaled" in name else _TOLERANCE_FP32
        tolerance = _TOLERANCE_BF16 if result.dtype == torch.bfloat16 else tolerance
        off = (result.float() - exact).norm() / exact.float().norm() if result.shape == exact.shape else torch.inf
        if not off <= tolerance:
            raise ConfigError(f"{what} differs from the definition by {off:.1e}, over {tolerance:.0e}; {advice}")
