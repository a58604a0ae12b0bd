"""The linear layers of a mixture of experts. They work inside the tensor-parallel region."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mpcore.kernels import Kernels
from mpcore.kernels.grouped import Groups
from mpcore.parallel.fp8 import Fp8Products
from mpcore.parallel.linear import Remake, linear
from mpcore.parallel.products import GroupedProducts
from mpcore.parallel.sharding import ALIGNMENT, Piece, ShardedModule, WeightGradient, replicated, share_of
from mpcore.parallel.state import ParallelState


class Router(ShardedModule):
    """Logits in fp32. Each TP rank weighs only its term of the experts' output, so it has a term of this gradient."""

    def __init__(self, hidden: int, experts: int, state: ParallelState, dtype: torch.dtype, init_std: float) -> None:
        super().__init__(state)
        self.add_parameter("weight", (experts, hidden), dtype, [replicated((experts, hidden), state.tp, partial=True)])
        self.set_initialization(init_std, draw=False)

    def forward(self, x_TH: Tensor) -> Tensor:
        return _Route.apply(x_TH, self.current_weight(), self)


class _Route(torch.autograd.Function):
    """Keeps the input as it came, and not its fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Router) -> Tensor:
        ctx.save_for_backward(x)
        ctx.layer = layer
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), gradient = ctx.saved_tensors, WeightGradient(ctx.layer)
        if ctx.needs_input_grad[1]:
            gradient.total().addmm_(grad.T, x.float())
        return (grad @ ctx.layer.weight.float()).to(x.dtype), gradient.for_autograd(), None


class ExpertLinear(ShardedModule):
    """One matrix for each of this EP rank's experts, stacked by rows. Expert 3's part `up` has the key `experts.3.up`.

    TP splits the FFN features. They are the outputs of `parts`; or, with `row`, the inputs of the only part.
    """

    shardable = True

    def __init__(
        self,
        hidden: int,
        ffn: int,
        experts: int,
        parts: Sequence[str],
        state: ParallelState,
        *,
        row: bool = False,
        dtype: torch.dtype | None = None,
        init_std: float = 0.02,
        initialize: bool = True,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(state, kernels)
        self.copies, count = state.expert_data, experts // state.ep.size
        self.experts = range(state.ep.rank * count, (state.ep.rank + 1) * count)
        start, size, padded = share_of(ffn, state.tp.size, state.tp.rank, ALIGNMENT)
        if row:
            height, width, piece = hidden, padded, Piece((hidden, ffn), (0, start), (hidden, size), (), split_dim=1)
        else:
            height, width, piece = padded, hidden, Piece((ffn, hidden), (start, 0), (size, hidden), ())
        names = [f"experts.{expert}.{part}" for expert in self.experts for part in parts]
        pieces = [replace(piece, local_offset=(index * height, 0), alias=name) for index, name in enumerate(names)]
        self.add_parameter("weight", (len(names) * height, width), dtype, pieces)
        self.set_initialization(init_std, draw=initialize)

    def forward(self, x: Tensor, groups: Groups, remake: Remake | None = None) -> Tensor:
        products = Fp8Products(self, sizes=groups.sizes) if self.kernels.use_fp8 else GroupedProducts(self, groups)
        return linear(x, products, remake=remake)
