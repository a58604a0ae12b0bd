"""The three matrix products of one call of a linear layer, and the gathering of their operands."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from mpcore.kernels.grouped import Groups, grouped_product
from mpcore.parallel.collectives import Pending
from mpcore.parallel.regions import gather_tokens
from mpcore.parallel.sharding import ShardedModule

Operand = Literal["input", "gradient"]


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class Products:
    def __init__(self, layer: ShardedModule, outer: Operand | None = None) -> None:
        """`outer` is the operand that comes from outside the tensor-parallel region."""
        self.layer, self.outer = layer, outer

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(self.prepare(x, "input").wait(), weight, bias)

    def prepare(self, x: Tensor, operand: Operand) -> Pending[Any]:
        """In the form that the next two methods take."""
        return gather_tokens(x, self.layer.state) if operand == self.outer else Pending(x)

    def input_gradient(self, grad: Any, weight: Tensor) -> Tensor:
        return grad @ weight

    def add_weight_gradient_(self, total: Tensor, grad: Any, x: Any) -> None:
        self.layer.kernels.add_weight_gradient_(total, rows_of(grad), rows_of(x))


class GroupedProducts(Products):
    """The weight is a stack of matrices, one for each group of the input's rows."""

    def __init__(self, layer: ShardedModule, groups: Groups) -> None:
        super().__init__(layer)
        self.groups = groups

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        assert bias is None
        return grouped_product(x, self._by_group(weight).mT, self.groups)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return grouped_product(grad, self._by_group(weight), self.groups)

    def add_weight_gradient_(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        """One product for each group, since torch's grouped product can neither accumulate nor give fp32."""
        sizes = self.groups.sizes
        for operands in zip(self._by_group(total), grad.split(sizes), x.split(sizes), strict=True):
            if len(operands[1]):
                super().add_weight_gradient_(*operands)

    def _by_group(self, stacked: Tensor) -> Tensor:
        return stacked.unflatten(0, (len(self.groups.sizes), -1))
