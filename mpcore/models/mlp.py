"""The feed-forward network, with its features split over TP."""

from functools import partial

from torch import Tensor, nn

from mpcore.models.context import Blueprint
from mpcore.parallel.linear import ColumnParallelLinear, Part, Remake, RowParallelLinear


class MLP(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, state, kernels = blueprint.config, blueprint.state, blueprint.kernels
        hidden, ffn, gated = config.hidden_size, config.ffn_hidden_size, config.activation == "swiglu"
        parts = dict.fromkeys(["gate", "up"] if gated else ["up"], Part(ffn))
        self.up = ColumnParallelLinear(hidden, parts, state, bias=config.mlp_bias, **blueprint.matrix_options())
        self.activation = kernels.swiglu if gated else partial(kernels.gelu, tanh=config.activation == "gelu_tanh")
        self.down = RowParallelLinear(ffn, hidden, state, bias=config.mlp_bias, **blueprint.matrix_options(True))
        self.selective = blueprint.recompute == "selective"

    def forward(self, x: Tensor, remake_x: Remake | None = None) -> Tensor:
        up = self.up(x, remake_x)
        return self.down(self.activation(up), Remake(self.activation, up) if self.selective else None)
