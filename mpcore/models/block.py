"""A pre-norm transformer layer."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpcore.models.attention import Attention
from mpcore.models.context import Blueprint
from mpcore.models.dropout import Dropout
from mpcore.models.mlp import MLP
from mpcore.models.moe import MoE
from mpcore.models.norm import Norm
from mpcore.models.positions import Positions
from mpcore.parallel.linear import Remake


def add(x: Tensor, branch: Tensor | None) -> Tensor:
    return x if branch is None else x + branch


class Block(nn.Module):
    """Takes and returns the residual stream as `x` and a `branch` still to be added, which the next norm fuses.

    Experts also return how they routed the tokens.
    """

    def __init__(self, blueprint: Blueprint, index: int) -> None:
        super().__init__()
        self.recompute = blueprint.recompute
        self.attention_norm = Norm(blueprint)
        self.attention = Attention(blueprint)
        self.attention_dropout = Dropout(blueprint, f"attention/{index}")
        self.mlp_norm = Norm(blueprint)
        self.mlp = MoE(blueprint) if blueprint.config.moe else MLP(blueprint)
        self.mlp_dropout = Dropout(blueprint, f"mlp/{index}")

    def forward(self, x: Tensor, branch: Tensor | None, positions: Positions) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.recompute == "full":
            return checkpoint(self._run, add(x, branch), None, positions, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, branch, positions)

    def _run(self, x: Tensor, branch: Tensor | None, positions: Positions) -> tuple[Tensor, Tensor, Tensor | None]:
        selective = self.recompute == "selective"
        normed, x = self.attention_norm.after_add(x, branch)
        attended = self.attention(normed, positions, Remake(self.attention_norm, x) if selective else None)
        normed, x = self.mlp_norm.after_add(x, self.attention_dropout(attended, positions))
        if isinstance(self.mlp, MoE):
            branch, routing = self.mlp(normed, positions)
        else:
            branch, routing = self.mlp(normed, Remake(self.mlp_norm, x) if selective else None), None
        return x, self.mlp_dropout(branch, positions), routing
