"""Dropout whose mask depends on the seed, the site and the token, so recomputation and layouts cannot change it."""

from torch import Tensor, nn

from mpcore.kernels.random import make_key
from mpcore.models.context import Blueprint
from mpcore.models.positions import Positions


class Dropout(nn.Module):
    def __init__(self, blueprint: Blueprint, site: str) -> None:
        super().__init__()
        self.probability = blueprint.config.dropout
        self.key = make_key(blueprint.seed, f"dropout/{site}", blueprint.state.device)
        self._dropout = blueprint.kernels.dropout

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        return x if positions.token_ids is None else self._dropout(x, self.key, positions.token_ids, self.probability)
