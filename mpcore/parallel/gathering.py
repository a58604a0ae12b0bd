"""Sharded parameters: a layer's matrices are whole only while it, or the layer before it, is in use."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from mpcore.parallel.flat import FlatWeights
from mpcore.parallel.sharding import Holding, holdings
from mpcore.parallel.state import Axis, ParallelState


class Foresight:
    """Guesses the next layer from the last two: what followed them before, or else one more step the same way.

    That serves forward, backward, recomputation, tied tables and any pipeline schedule, and all ranks guess alike.
    """

    def __init__(self, layers: int) -> None:
        self._layers, self._last = layers, (-1, -1)
        self._followers: dict[tuple[int, int], int] = {}
        self.wanted: tuple[int, ...] = ()
        """The layer in use, and the one that is expected next."""

    def use(self, layer: int) -> None:
        before = self._last[1]
        if layer != before:
            self._followers[self._last], self._last = layer, (before, layer)
            step = 1 if layer > before else -1
            onward = layer + step if 0 <= layer + step < self._layers else max(layer - step, 0)
            self.wanted = (layer, self._followers.get(self._last, onward))


class _Gatherer:
    def __init__(self, layers: Sequence[Sequence[FlatWeights]]) -> None:
        self._layers, self._foresight = layers, Foresight(len(layers))

    def use(self, layer: int, weights: FlatWeights) -> None:
        held = self._foresight.wanted
        self._foresight.use(layer)
        for stale in (index for index in held if index not in self._foresight.wanted):
            for flat in self._layers[stale]:
                flat.free()
        for index in self._foresight.wanted:
            for flat in self._layers[index]:
                flat.gather()
        weights.wait()


def sharded_layers(model: nn.Module, state: ParallelState) -> list[list[list[Holding]]]:
    """For each layer, its sharded parameters: the dense ones, and apart from them those of its experts.

    A layer is a member of a `ModuleList`, `ModuleDict` or `Sequential`, or a module outside them all.
    """
    layer_of: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            for layer in module.children():
                layer_of = dict.fromkeys(layer.modules(), layer) | layer_of
    layers: dict[nn.Module, dict[Axis, list[Holding]]] = {}
    for holding in holdings(model, state):
        if holding.owners and (owner := holding.owners[0]).shards_weight and holding.parameter.requires_grad:
            layers.setdefault(layer_of.get(owner, owner), {}).setdefault(holding.copies, []).append(holding)
    return [list(groups.values()) for groups in layers.values()]


def shard_weights(model: nn.Module, state: ParallelState) -> None:
    """Leaves each rank its shard of the matrices, where the layout asks for that and it has not been done."""
    plan = sharded_layers(model, state) if state.layout.shard_parameters else []
    if not plan or plan[0][0][0].owners[0].flat:
        return
    layers = [[FlatWeights(members, state, resident=False) for members in groups] for groups in plan]
    gatherer = _Gatherer(layers)
    for index, flats in enumerate(layers):
        for flat in flats:
            for owner in (owner for member in flat.members for owner in member.owners):
                owner.flat, owner.await_weight = flat, partial(gatherer.use, index, flat)
    model.register_state_dict_pre_hook(_refuse_state_dict)


def _refuse_state_dict(*_: object) -> None:
    raise RuntimeError("no rank holds this model's whole weights; use sharded_state_dict()")
