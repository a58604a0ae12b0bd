"""The experts' balancing loss and their load.

For one sequence in one layer the loss is experts x the sum over experts of (share of routes x mean probability), which
is 1 when routing is even. Sequences weigh as many tokens as they score, so no layout and no filler row changes it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore.config import ModelConfig
from mpcore.parallel import IGNORED, ParallelState
from mpcore.parallel.collectives import all_reduce


class Load(NamedTuple):
    aux_loss: Tensor
    """The mean over layers, without its weight."""
    tokens: Tensor
    """[layers, experts]: the tokens that each expert got from rows that score any."""

    def metrics(self) -> dict[str, float]:
        """Loads are over all layers, as multiples of an even share."""
        shares = self.tokens / self.tokens.mean(1, keepdim=True).clamp(min=1e-30)
        values = torch.stack([self.aux_loss, shares.max(), shares.min()]).tolist()
        return dict(zip(("aux_loss", "max_expert_load", "min_expert_load"), values, strict=True))


class Balance:
    def __init__(self, config: ModelConfig, state: ParallelState) -> None:
        assert config.moe
        self._moe, self._state = config.moe, state
        # For each layer: each expert's tokens, then the sum of the loss, then that of its weights.
        self._sums = torch.zeros(config.num_layers, self._moe.num_experts + 2, dtype=torch.float64, device=state.device)

    def attach(
        self, out: Tensor, routings: Mapping[int, Tensor], labels: Tensor, scale: Callable[[], Tensor] | None
    ) -> Tensor:
        """`out`, whose backward also trains the routers: by `scale()`, or where `out` is the loss by its gradient."""
        moe, state, length = self._moe, self._state, labels.shape[1]
        mass_LBE, own_routes_LBE = torch.stack(list(routings.values())).unbind(1)
        routes_LBE = all_reduce(own_routes_LBE.detach().clone(), state.cp).wait()
        scored_B = (labels != IGNORED).sum(1).float()
        # Linear in the probabilities, so each CP rank has a term of it.
        losses_L = ((routes_LBE * mass_LBE).sum(2) * scored_B).sum(1) * (moe.num_experts / moe.top_k / length**2)
        with torch.no_grad():
            sums = self._sums[min(routings) : max(routings) + 1]
            sums[:, :-2] += (own_routes_LBE * (scored_B > 0)[:, None]).sum(1)
            sums[:, -2] += losses_L
            sums[:, -1] += scored_B.sum() / state.cp.size
        if not moe.aux_loss_weight or (scale is None and out.dim()):
            return out
        return _AlsoMinimize.apply(out, losses_L.sum() * (moe.aux_loss_weight / state.tp.size), scale)

    def reset(self) -> None:
        self._sums.zero_()

    def load(self) -> Load:
        """Of the last `forward_backward`, over the whole job. Every rank must call it."""
        sums = all_reduce(self._sums * (self._state.tp.rank == 0), self._state.world).wait()
        return Load(sums[:, -2].sum() / sums[:, -1].sum().clamp(min=1), sums[:, :-2])


class _AlsoMinimize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor, scale: Callable[[], Tensor] | None) -> Tensor:
        ctx.scale = scale
        return out if out.dim() else out.clone()  # a caller may scale a loss in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.scale() if ctx.scale else grad, None
