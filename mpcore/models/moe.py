"""A mixture of experts. Each TP rank routes all the tokens, and computes its features' term of every expert."""

import torch
from torch import Tensor, nn

from mpcore.models.context import Blueprint
from mpcore.models.mlp import activation_of
from mpcore.models.positions import Positions
from mpcore.parallel.dispatch import Dispatch
from mpcore.parallel.experts import ExpertLinear, Router
from mpcore.parallel.linear import Remake
from mpcore.parallel.regions import enter_region, leave_region


class MoE(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, self.state = blueprint.config, blueprint.state
        assert config.moe
        self.moe, sizes = config.moe, (config.hidden_size, config.ffn_hidden_size, config.moe.num_experts)
        self.router = Router(config.hidden_size, self.moe.num_experts, self.state, blueprint.dtype, config.init_std)
        names, self.activation = activation_of(blueprint)
        self.up = ExpertLinear(*sizes, names, self.state, **blueprint.matrix_options())
        self.down = ExpertLinear(*sizes, ["down"], self.state, row=True, **blueprint.matrix_options(residual=True))
        self.mix = blueprint.kernels.mix
        self.selective = blueprint.recompute == "selective"

    def forward(self, x: Tensor, positions: Positions) -> tuple[Tensor, Tensor]:
        """The output, and [2, rows, experts]: each row's sum of probabilities, and its count of routes."""
        x = enter_region(x, self.state)
        probabilities = self.router(x).softmax(-1)
        weights, chosen = probabilities.topk(self.moe.top_k)
        if self.moe.normalize_top_k:
            weights = weights / weights.sum(-1, keepdim=True)
        routes = torch.zeros_like(probabilities).scatter_(1, chosen, 1)
        routing = torch.stack([probabilities, routes]).unflatten(1, (positions.rows, -1))[:, :, : positions.own_length]

        dispatch = Dispatch(chosen, routes.sum(0).long(), self.state.ep)
        up = self.up(dispatch.send(x), dispatch.groups)
        down = self.down(self.activation(up), dispatch.groups, Remake(self.activation, up) if self.selective else None)
        return leave_region(self.mix(dispatch.collect(down), weights), self.state), routing.sum(2)
