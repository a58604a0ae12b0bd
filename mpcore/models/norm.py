"""RMSNorm and LayerNorm, fused with the residual add before them."""

from torch import Tensor

from mpcore.models.context import Blueprint
from mpcore.parallel.sharding import ShardedModule, replicated


class Norm(ShardedModule):
    bias: Tensor

    def __init__(self, blueprint: Blueprint, per_head: bool = False) -> None:
        super().__init__(blueprint.state, blueprint.kernels)
        config, kernels = blueprint.config, blueprint.kernels
        shape = (config.head_size if per_head else config.hidden_size,)
        # Each TP rank sees only its own heads, or under sequence parallelism its own tokens.
        piece = replicated(shape, self.state.tp, partial=per_head or self.state.sequence_parallel)
        self.add_parameter("weight", shape, blueprint.dtype, [piece])
        self.weight.detach().fill_(1)
        self.eps = config.norm_eps
        self._norm, self._add_norm = kernels.rms_norm, kernels.add_rms_norm
        if config.normalization == "layernorm":
            self.add_parameter("bias", shape, blueprint.dtype, [piece])
            self._norm, self._add_norm = kernels.layer_norm, kernels.add_layer_norm

    def forward(self, x: Tensor) -> Tensor:
        return self._norm(x, *self._parameters.values(), self.eps)

    def after_add(self, x: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + branch`, and that sum."""
        return (self(x), x) if branch is None else self._add_norm(x, branch, *self._parameters.values(), self.eps)
