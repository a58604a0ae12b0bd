"""Filler rows and padding differ from layout to layout, so calibration must not see them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.models import GPT
from mpcore.models.moe import MoE
from mpcore.parallel import IGNORED
from mpcore.parallel.experts import ExpertLinear
from mpcore.parallel.regions import own_tokens


@contextmanager
def zeroing_filler(model: GPT, layers: Sequence[nn.Module]) -> Iterator[None]:
    """`layers` get zeros for padding and for rows that score nothing. That changes no real token's result.

    Experts have no biases, so zeros go through their dispatch and both their layers, and need no mask there.
    """
    real_BS = filler_T = torch.empty(0)

    def on_batch(_: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        nonlocal real_BS
        given = dict(zip(("tokens", "labels"), arguments, strict=False)) | keywords
        real_BS = torch.ones_like(given["tokens"], dtype=torch.bool)
        if given.get("labels") is not None:
            real_BS &= (given["labels"] != IGNORED).any(1, keepdim=True)

    def on_block(_: object, arguments: tuple[Any, ...]) -> None:
        nonlocal filler_T
        filler_T = ~arguments[-1].own(real_BS, 0).flatten()

    def on_input(_: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = arguments[0]
        own = filler_T if len(x) == len(filler_T) else own_tokens(filler_T, model.state)
        return x.masked_fill(own[:, None], 0), *arguments[1:]

    dense = [layer for layer in layers if not isinstance(layer, ExpertLinear)]
    with model.register_forward_pre_hook(on_batch, with_kwargs=True), ExitStack() as hooks:
        for block in model.layers.values():
            hooks.enter_context(block.register_forward_pre_hook(on_block))
        for module in (*dense, *(module for module in model.modules() if isinstance(module, MoE))):
            hooks.enter_context(module.register_forward_pre_hook(on_input))
        yield
