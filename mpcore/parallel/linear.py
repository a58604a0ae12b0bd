"""Column- and row-parallel linear layers, on one autograd function that owns their communication."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore.kernels import Kernels
from mpcore.parallel.collectives import Pending
from mpcore.parallel.deferral import Action
from mpcore.parallel.fp8 import Fp8Products
from mpcore.parallel.products import Operand, Products, rows_of
from mpcore.parallel.regions import sum_terms
from mpcore.parallel.sharding import ALIGNMENT, Piece, ShardedModule, WeightGradient, replicated, share_of
from mpcore.parallel.state import Axis, ParallelState


class Remake(NamedTuple):
    """A layer's input as `function(source)`, where backward keeps `source` anyway."""

    function: Callable[[Tensor], Tensor]
    source: Tensor


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, products: Products, remake: Remake | None
    ) -> Tensor:
        ctx.save_for_backward(remake.source if remake else x)
        ctx.products, ctx.remake = products, remake and remake.function
        if products.outer != "gradient":
            return products.output(x, weight, bias)
        out = sum_terms(products.output(x, weight, None), products.layer.state).wait()
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,), products, remake = ctx.saved_tensors, ctx.products, ctx.remake
        layer = products.layer
        weight, gradient = layer.current_weight(), WeightGradient(layer)
        _, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_bias = rows_of(grad).sum(0) if wants_bias else None
        # Each collective runs beside work that does not need it.
        all_grad = products.prepare(grad, "gradient")

        def start() -> Action:
            all_x = products.prepare(remake(saved) if remake else saved, "input")
            return lambda: products.add_weight_gradient_(gradient.total(), all_grad.wait(), all_x.wait())

        finish = gradient.begin(start) if wants_weight else None
        term = products.input_gradient(all_grad.wait(), weight)
        grad_x = sum_terms(term, layer.state) if products.outer == "input" else Pending(term)
        if finish:
            finish()
        return grad_x.wait(), gradient.for_autograd(), grad_bias, None, None


def linear(x: Tensor, products: Products, bias: Tensor | None = None, remake: Remake | None = None) -> Tensor:
    return _Linear.apply(x, products.layer.current_weight(), bias, products, remake)


def _products(layer: ShardedModule, outer: Operand) -> Products:
    return (Fp8Products if layer.kernels.use_fp8 else Products)(layer, outer)


class Part(NamedTuple):
    """One logical output of a fused column-parallel layer."""

    features: int
    replicas: Axis = Axis()
    """Neighbouring TP ranks that hold the same rows, as when there are fewer KV heads than ranks."""
    alignment: int = ALIGNMENT


class ColumnParallelLinear(ShardedModule):
    """Splits the output features over TP. Each rank's output is padded with zeros to a multiple of 8 features.

    `out_features` may be a mapping of names to parts, which are computed in one product and saved apart.
    Under sequence parallelism the input is this rank's share of the first dimension, and the output has all of it.
    """

    bias: Tensor | None
    shardable = True

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, Part],
        state: ParallelState,
        *,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        init_std: float = 0.02,
        initialize: bool = True,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(state, kernels)
        parts = {"": Part(out_features)} if isinstance(out_features, int) else out_features
        rows, biases, weights = 0, [], []
        for name, (features, replicas, alignment) in parts.items():
            share = share_of(features, state.tp.size // replicas.size, state.tp.rank // replicas.size, alignment)
            vector = Piece((features,), (share.start,), (share.size,), (rows,), replicas, alias=name or None)
            biases.append(vector)
            weights.append(
                replace(
                    vector,
                    global_shape=(features, in_features),
                    global_offset=(share.start, 0),
                    shape=(share.size, in_features),
                    local_offset=(rows, 0),
                )
            )
            rows += share.padded_size
        self.add_parameter("weight", (rows, in_features), dtype, weights)
        if bias:
            self.add_parameter("bias", (rows,), dtype, biases)
        else:
            self.bias = None
        self.set_initialization(init_std, draw=initialize)

    def forward(self, x: Tensor, remake: Remake | None = None) -> Tensor:
        """Given `remake`, backward computes `x` again and does not keep it."""
        return linear(x, _products(self, "input"), self.bias, remake)


class RowParallelLinear(ShardedModule):
    """Splits the input features over TP, as a `ColumnParallelLinear` leaves them, and sums the ranks' outputs."""

    bias: Tensor | None
    shardable = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        state: ParallelState,
        *,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        init_std: float = 0.02,
        initialize: bool = True,
        alignment: int = ALIGNMENT,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(state, kernels)
        share = share_of(in_features, state.tp.size, state.tp.rank, alignment)
        piece = Piece((out_features, in_features), (0, share.start), (out_features, share.size), (0, 0), split_dim=1)
        self.add_parameter("weight", (out_features, share.padded_size), dtype, [piece])
        if bias:
            whole = replicated((out_features,), state.tp, state.sequence_parallel)
            self.add_parameter("bias", (out_features,), dtype, [whole])
        else:
            self.bias = None
        self.set_initialization(init_std, draw=initialize)

    def forward(self, x: Tensor, remake: Remake | None = None) -> Tensor:
        return linear(x, _products(self, "gradient"), self.bias, remake)
