"""The feed-forward network, with its features split over TP."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from mpcore.models.context import Blueprint
from mpcore.parallel.linear import ColumnParallelLinear, Part, Remake, RowParallelLinear


def activation_of(blueprint: Blueprint) -> tuple[list[str], Callable[[Tensor], Tensor]]:
    """The names of the activation's inputs, and its kernel."""
    name, kernels = blueprint.config.activation, blueprint.kernels
    if name == "swiglu":
        return ["gate", "up"], kernels.swiglu
    return ["up"], partial(kernels.gelu, tanh=name == "gelu_tanh")


class MLP(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, state = blueprint.config, blueprint.state
        hidden, ffn = config.hidden_size, config.ffn_hidden_size
        names, self.activation = activation_of(blueprint)
        parts = dict.fromkeys(names, Part(ffn))
        self.up = ColumnParallelLinear(hidden, parts, state, bias=config.mlp_bias, **blueprint.matrix_options())
        self.down = RowParallelLinear(ffn, hidden, state, bias=config.mlp_bias, **blueprint.matrix_options(True))
        self.selective = blueprint.recompute == "selective"

    def forward(self, x: Tensor, remake_x: Remake | None = None) -> Tensor:
        up = self.up(x, remake_x)
        return self.down(self.activation(up), Remake(self.activation, up) if self.selective else None)
