"""A linear layer's products in FP8, with scales from the tensors' current values, the same on every TP rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mpcore.kernels.fp8 import E4M3, E5M2
from mpcore.kernels.fp8_matmul import Scaled
from mpcore.parallel.collectives import Pending, all_reduce
from mpcore.parallel.products import Operand, Products, rows_of
from mpcore.parallel.regions import gather_tokens
from mpcore.parallel.sharding import ShardedModule


class _CastWeight(NamedTuple):
    version: int
    amaxes: list[Tensor]
    """Of this rank's part of each matrix."""
    matrices: dict[int, Scaled]


class Fp8Products(Products):
    """Inputs and weights in E4M3 and gradients in E5M2. Each group's operands have scales of their own.

    Backward casts the input again, with its scale from forward, so a layer keeps what it would in bf16.
    """

    def __init__(self, layer: ShardedModule, outer: Operand | None = None, sizes: Sequence[int] = ()) -> None:
        super().__init__(layer, outer)
        state = layer.state
        self._kernels, self._sizes = layer.kernels, list(sizes)
        self._gathered = outer if state.sequence_parallel and state.tp.size > 1 else None

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._dtype, self._tokens = x.dtype, x.shape[:-1]
        self._sizes = self._sizes or [self._tokens.numel()]
        self._busy = [group for group, size in enumerate(self._sizes) if size]
        parts, matrices, cached = self._parts(x), weight.chunk(len(self._sizes)), self._cached(weight)
        # The weight's scale is agreed in every call, so that no collective depends on what a rank has cached.
        amaxes = self._agreed([*map(self._kernels.amax, parts), *cached.amaxes])
        self._input_amaxes, self._weight_amaxes = amaxes[: len(parts)], amaxes[len(parts) :]
        inputs = self._cast(parts, self._input_amaxes, "input", codes=True, transposed=False)
        for group in self._busy:
            if group not in cached.matrices:
                amax = self._weight_amaxes[group]
                cached.matrices[group] = self._kernels.to_fp8(matrices[group], amax, E4M3, True, False)
        out = self._multiply(inputs.wait(), [cached.matrices[group] for group in self._busy], len(matrices[0]), True)
        return out if bias is None else out.add_(bias)

    def prepare(self, x: Tensor, operand: Operand) -> Pending[list[Scaled]]:
        parts = self._parts(x)
        if operand == "input":
            return self._cast(parts, self._input_amaxes, operand, codes=False, transposed=True)
        return self._cast(parts, self._agreed([*map(self._kernels.amax, parts)]), operand, codes=True, transposed=True)

    def input_gradient(self, grad: list[Scaled], weight: Tensor) -> Tensor:
        """The cached codes are transposed each time, since keeping that too would cost a byte for each parameter."""
        cached, matrices, transposes = self.layer.weight_cache, weight.chunk(len(self._sizes)), []
        for group in self._busy:
            known = cached.matrices.get(group) if cached else None
            source = known.plain if known else matrices[group]
            flipped = self._kernels.to_fp8(source, self._weight_amaxes[group], E4M3, False, True).T
            transposes.append(flipped._replace(scale=known.scale) if known else flipped)
        return self._multiply(grad, transposes, weight.shape[1], fast=False)

    def add_weight_gradient_(self, total: Tensor, grad: list[Scaled], x: list[Scaled]) -> None:
        totals = total.chunk(len(self._sizes))
        for group, grad_TO, x_TI in zip(self._busy, grad, x, strict=True):
            self._kernels.add_scaled_mm_(totals[group], grad_TO.T, x_TI.T)

    def _parts(self, x: Tensor) -> list[Tensor]:
        parts = rows_of(x).split(self._sizes) if len(self._sizes) > 1 else [rows_of(x)]
        return [parts[group] for group in self._busy]

    def _cached(self, weight: Tensor) -> _CastWeight:
        layer = self.layer
        # Only our optimizer says when it changes a weight.
        version = layer.weight._version if layer.gradient_buffer else -1
        if layer.weight_cache and layer.weight_cache.version == version:
            return layer.weight_cache
        fresh = _CastWeight(version, [*map(self._kernels.amax, weight.chunk(len(self._sizes)))], {})
        layer.weight_cache = fresh if layer.gradient_buffer else None
        return fresh

    def _agreed(self, amaxes: list[Tensor]) -> list[Tensor]:
        if self.layer.state.tp.size == 1 or not amaxes:
            return amaxes
        bits = torch.stack(amaxes).abs_().view(torch.int32)  # they order alike, and gloo's maximum can lose a NaN
        return list(all_reduce(bits, self.layer.state.tp, dist.ReduceOp.MAX).wait().view(torch.float32).unbind())

    def _cast(
        self, parts: list[Tensor], amaxes: list[Tensor], operand: Operand, codes: bool, transposed: bool
    ) -> Pending[list[Scaled]]:
        dtype, to_fp8 = E4M3 if operand == "input" else E5M2, self._kernels.to_fp8
        if operand != self._gathered or not parts:
            return Pending([to_fp8(x, amax, dtype, codes, transposed) for x, amax in zip(parts, amaxes, strict=True)])
        (x,), (amax,) = parts, amaxes
        # The ranks share one scale, so they can exchange codes: half the bytes.
        gathering = gather_tokens(to_fp8(x, amax, dtype, True, False).plain.view(torch.uint8), self.layer.state)
        whole: list[Scaled] = []
        return Pending(
            whole, finish=lambda: whole.append(to_fp8(gathering.wait().view(dtype), amax, dtype, codes, transposed))
        )

    def _multiply(self, left: list[Scaled], right: list[Scaled], width: int, fast: bool) -> Tensor:
        products = [self._kernels.scaled_mm(a, b, self._dtype, fast) for a, b in zip(left, right, strict=True)]
        if not products:
            return self.layer.weight.new_empty(*self._tokens, width, dtype=self._dtype)
        out = products[0] if len(products) == 1 else torch.cat(products)
        # Detached, since autograd refuses changes in place to a view that a function returns.
        return out.view(*[-1, *self._tokens[1:]][: len(self._tokens)], width).detach()
