"""Calibrates a sharded GPT, and simulates its FP8 form. No collective depends on what a rank has seen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpcore.dist_checkpointing import ShardedTensor
from mpcore.errors import MpcoreError
from mpcore.interop.architecture import weight_shapes
from mpcore.models import GPT
from mpcore.models.moe import MoE
from mpcore.parallel import ColumnParallelLinear, RowParallelLinear
from mpcore.parallel.collectives import all_reduce
from mpcore.parallel.experts import ExpertLinear
from mpcore.parallel.sharding import holdings
from mpcore.parallel.weights import local_shards
from mpcore.quantization.filler import zeroing_filler
from mpcore.quantization.layer import Layer
from mpcore.quantization.scheme import INPUT_AMAX, WEIGHT_AMAX, Scheme
from mpcore.quantization.statistics import Statistic, reduce_

_LINEAR = (ColumnParallelLinear, RowParallelLinear, ExpertLinear)


class CalibrationError(MpcoreError):
    """A model has a value that no scale can cover."""


class Quantizer:
    """For the blocks' linear layers: not the embeddings, the routers or the output layer. Every rank builds one."""

    def __init__(self, model: GPT, scheme: Scheme | None = None) -> None:
        self.model, self._state, self.scheme = model, model.state, scheme or Scheme()
        linear = [h for h in holdings(model, model.state) if h.owners and isinstance(h.owners[0], _LINEAR)]
        self._layers = {holding.owners[0]: Layer(holding, self.scheme) for holding in linear}
        self._layer_of = {key: self._layers[holding.owners[0]] for holding in linear for key in holding.pieces}
        self._amax = {key: amax for layer in self._layers.values() for key, amax in layer.statistics.items()}
        self._experts = {int(i): block.mlp.up for i, block in model.layers.items() if isinstance(block.mlp, MoE)}
        self._tokens = {index: self._token_count(up) for index, up in self._experts.items()}

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Observes the forward passes that are run inside, and then agrees on every amax with the other ranks."""
        for statistic in (*self._amax.values(), *self._tokens.values()):
            statistic.values.zero_()
        with torch.no_grad(), zeroing_filler(self.model, list(self._layers)), ExitStack() as hooks:
            for module, layer in self._layers.items():
                hooks.enter_context(module.register_forward_pre_hook(layer.observe_input))
            for index, up in self._experts.items():
                hooks.enter_context(up.register_forward_pre_hook(partial(self._count_tokens, index)))
            yield
        for layer, shard in self._weights():
            layer.observe_weight(shard)
        self._refuse_non_finite()
        reduce_([amax for layer in self._layers.values() for amax in layer.to_reduce()], dist.ReduceOp.MAX)
        # Every TP rank has counted the same tokens.
        reduce_([count._replace(axes=count.axes[1:]) for count in self._tokens.values()], dist.ReduceOp.SUM)
        for layer in self._layers.values():
            layer.fill_idle_experts()

    def round_weights(self) -> None:
        """Replaces the model's weights, for good, with the values of their FP8 codes."""
        for layer, shard in self._weights():
            layer.round_weight(shard)

    @contextmanager
    def rounding_inputs(self, experts: bool = True) -> Iterator[None]:
        """Forward passes inside see FP8 inputs. transformers leaves those of the `experts` as they are."""
        with torch.no_grad(), ExitStack() as hooks:
            for module, layer in self._layers.items():
                if experts or not layer.has_experts:
                    hooks.enter_context(module.register_forward_pre_hook(layer.round_input))
            yield

    def expert_tokens(self) -> list[list[int]]:
        """By layer and expert, for the whole model. Every rank must call it."""
        if not (moe := self.model.config.moe):
            return []
        counts = torch.zeros(self.model.config.num_layers, moe.num_experts, dtype=torch.int64)
        for index, count in self._tokens.items():
            counts[index].narrow(0, count.start, len(count.values)).copy_(count.values)
        return all_reduce(counts.to(self._state.device), self._state.world, dist.ReduceOp.MAX).wait().tolist()

    def sharded_state_dict(self) -> dict[str, ShardedTensor]:
        """For `dist_checkpointing` to save, or to fill under any other layout."""
        tokens = {f"layers.{index}.mlp.expert_tokens": count for index, count in self._tokens.items()}
        return {key: statistic.shard(key) for key, statistic in (self._amax | tokens).items()}

    def _token_count(self, up: ExpertLinear) -> Statistic:
        counts = torch.zeros(len(up.experts), dtype=torch.int64, device=self._state.device)
        return Statistic(counts, (self._state.tp, up.copies), up.experts.start, len(counts) * self._state.ep.size)

    def _count_tokens(self, index: int, up: ExpertLinear, arguments: tuple[Any, ...]) -> None:
        real: Tensor = arguments[0].any(1)
        self._tokens[index].values.index_add_(0, self._layers[up].sets_of_rows(arguments), real.long())

    def _weights(self) -> Iterator[tuple[Layer, ShardedTensor]]:
        for shard in local_shards(self.model, self._state):
            if shard.key in self._layer_of and all(shard.data.shape):
                yield self._layer_of[shard.key], shard

    def _refuse_non_finite(self) -> None:
        """All ranks name the same one: the first in the model, which is the cause of those after it."""
        names = [key.removesuffix(".weight") for key in weight_shapes(self.model.config)]
        keys = [name + kind for name in names for kind in (INPUT_AMAX, WEIGHT_AMAX)]
        own = [(place, self._amax[key].values) for place, key in enumerate(keys) if key in self._amax]
        first = torch.tensor(len(keys), device=self._state.device)
        if own and not torch.cat([amax for _, amax in own]).isfinite().all():
            first.fill_(next(place for place, amax in own if not amax.isfinite().all()))
        if (place := int(all_reduce(first, self._state.world, dist.ReduceOp.MIN).wait())) < len(keys):
            name, _, kind = keys[place].removesuffix("_amax").rpartition(".")
            raise CalibrationError(f"the {kind} of {name} holds a NaN or an infinity, so it has no FP8 scale")
