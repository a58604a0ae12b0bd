"""The time of a step: what each stage computes and sends, put through the pipeline's simulator."""

import math
from functools import cached_property
from typing import NamedTuple

from mpcore.parallel import Axis
from mpcore.pipeline.simulator import Cost, step_time
from mpcore.planner.layout import Candidate
from mpcore.planner.parameters import sizes
from mpcore.planner.traffic import Collective, layer_collectives, table_collectives


class Calibration(NamedTuple):
    """Fitted to published runs by scripts/fit_planner.py. docs/planning.md gives the errors."""

    ampere: float
    """The share of its data sheet's FLOP/s that an A100 reaches in a product, apart from its reads and writes."""
    hopper: float
    """The same, for every other device."""
    memory: float
    """The share of the memory's bandwidth that the counted reads and writes reach."""


FITTED = Calibration(ampere=0.99, hopper=0.69, memory=0.51)

# Assumed, not fitted.
_LINK_EFFICIENCY = 0.8
_INTERFERENCE = 0.1  # the share of an overlapped collective's time that the computation beside it loses
_ATTENTION_EFFICIENCY = 0.7  # against a matrix product
_PRODUCT_SPEED = {"bf16": 1, "fp8": 1.6, "fp32": 1 / 16}
_CALL_S, _HOP_S, _HOP_BETWEEN_HOSTS_S = 10e-6, 2e-6, 10e-6
_LAUNCHING_S = 300e-6  # Python's time for each of a layer's three passes
_BUCKET_ELEMENTS = 1 << 26


class Clock:
    """Times are in seconds."""

    gradient_width = 4

    def __init__(self, run: Candidate, calibration: Calibration = FITTED) -> None:
        self.run, self.sizes = run, sizes(run)
        device, precision = run.device, run.config.train.precision
        speed = _PRODUCT_SPEED[precision] if device.is_gpu else 1
        reached = device.tflops * 1e12 * (calibration.ampere if "A100" in device.name else calibration.hopper)
        self.linear_flops, self.flops = reached * speed, reached * min(speed, 1)
        self.bandwidth = device.memory_bandwidth * 1e9 * calibration.memory

    def step(self) -> float:
        run, layout = self.run, self.run.layout
        return step_time(layout.schedule, layout.pp, run.batching[0], self.stages, self.message) + self.update

    def least_step(self, any_schedule: bool = False) -> float:
        """A bound that needs no simulation: a rank starts when the first micro batch reaches it, and never waits."""
        run, pp, stages = self.run, self.run.layout.pp, self.stages
        least = waited = 0.0
        for rank in range(pp):
            least = max(least, waited + run.batching[0] * sum(map(sum, stages[rank::pp])))
            waited += self.message + stages[rank].forward
            if not (run.defers or any_schedule):  # and the last gradient must still travel back
                waited += self.message + stages[rank].input_gradient + stages[rank].weight_gradient
        return max(least, sum(cost.forward + cost.input_gradient for cost in stages)) + self.update

    def least_products(self) -> float:
        """A looser bound, for any micro batch: the busiest rank's matrix products."""
        run, model, pp = self.run, self.run.model, self.run.layout.pp
        busiest = -(-model.num_layers // pp) * model.layer_flops(0)
        return run.batching[0] * run.tokens * busiest / run.layout.tp / self.linear_flops

    @cached_property
    def stages(self) -> list[Cost]:
        layers, (forward, back, weight) = self.stage_layers(), self.layer
        by_count = {count: Cost(count * forward, count * back, count * weight) for count in set(layers)}
        costs = [by_count[count] for count in layers]
        costs[-1] = costs[-1]._replace(forward=costs[-1].forward + self.output())
        return costs

    def stage_layers(self) -> tuple[int, ...]:
        return self.run.stage_layers

    @cached_property
    def layer(self) -> Cost:
        """One layer and one micro batch."""
        run, model, (queries, keys) = self.run, self.run.model, self.run.heads
        weights = self.sizes.dense + self.sizes.experts
        # The bytes that RoPE and the activation read and write, and those of the norms and the residual adds.
        mlp = (3 if model.activation == "swiglu" else 2) * run.top_k * self.sizes.ffn
        inner, norms = run.tokens * run.width * (2 * (queries + 2 * keys) * model.head_size + mlp), 8 * run.residual
        routed = 10 * run.top_k * run.hidden if model.moe else 0
        product = run.tokens * model.layer_flops(0) / 3 / run.layout.tp / self.linear_flops
        product += (weights * run.width + 4 * run.hidden + inner) / self.bandwidth
        attention = self.attention()
        times = [
            product + attention.forward + (norms + inner + routed) / self.bandwidth,
            product + attention.input_gradient + (norms + 2 * inner + routed) / self.bandwidth,
            product + weights * (8 - run.width) / self.bandwidth,
        ]
        if run.layout.recompute == "full":
            times[1] += times[0]
        elif run.layout.recompute == "selective":
            times[2] += (norms / 2 + inner) / self.bandwidth
        for collective in self.collectives():
            times[collective.phase] += (_INTERFERENCE if collective.overlapped else 1) * self.transfer(collective)
        forward, back, weight = (max(time, _LAUNCHING_S) for time in times)
        if run.shards_parameters:
            gather, reduce = self._sharding(self.sizes.dense, self.sizes.experts)
            if run.defers:
                return Cost(_beside(forward, gather), _beside(back, gather), _beside(weight, reduce))
            return Cost(_beside(forward, gather), _beside(back + weight, gather + reduce) - weight, weight)
        return Cost(forward, back, weight)

    def collectives(self) -> list[Collective]:
        return layer_collectives(self.run)

    def attention(self) -> Cost:
        run, model, length = self.run, self.run.model, self.run.config.train.seq_length
        share = run.attended_heads[0] / model.num_attention_heads
        flops = run.batching[1] * length * share * (model.layer_flops(length) - model.layer_flops(0))
        time = flops / self.flops / _ATTENTION_EFFICIENCY
        return Cost(time / 3, 2 * time / 3, 0)

    def output(self) -> float:
        """The output layer forms its gradients in its forward pass."""
        run = self.run
        logits = run.tokens * run.model.vocab_size / run.layout.tp
        moved = 3 * logits * run.width + self.sizes.table * (8 + 2 * run.width)
        time = run.tokens * run.model.output_flops() / run.layout.tp / self.flops + moved / self.bandwidth
        time += sum(map(self.transfer, table_collectives(run)))
        if not run.shards_parameters:
            return time
        return _beside(time, sum(self._sharding(self.sizes.table, 0)) * (2 if run.layout.pp == 1 else 1))

    @cached_property
    def message(self) -> float:
        return self.transfer(Collective("send", self.run.state.pp, self.run.residual))

    @cached_property
    def update(self) -> float:
        """What a step takes beyond its passes: AdamW, and what they do not hide of the data-parallel collectives."""
        run, state, table = self.run, self.run.state, self.sizes.table
        if not run.training:
            return 0
        layers, tied = sum(self.stage_layers()[:: state.pp.size]), run.model.tie_embeddings
        dense = layers * self.sizes.dense + table * (1 if tied or state.pp.size > 1 else 2)
        experts, owned, time = layers * self.sizes.experts, 0.0, 0.0
        for elements, copies in ((dense, state.data), (experts, state.expert_data)):
            shards, replicas = state.split(copies)
            owned += elements / shards.size
            time += self._in_buckets("all_reduce", replicas, elements // shards.size, 4)
        if tied and state.pp.size > 1:
            time += self.transfer(Collective("send", state.pp, 4 * table // state.split(state.data)[0].size))
        time += (28 * owned + 4 * (owned if run.shards_parameters else dense + experts)) / self.bandwidth
        if run.layout.offload:
            time += (12 - run.width) * owned / (run.device.host_link * 1e9 * _LINK_EFFICIENCY)
        if run.shards_parameters:
            return time + sum(self._sharding(table, 0))

        # Between one chunk's last pass and the next one's lies a whole round of micro batches.
        passes = layers * (1 + (run.chunks - 1) * min(run.batching[0], state.pp.size)) / run.chunks
        windows = (passes * self.layer.forward, passes * sum(self.layer[1:]))
        # The embedding is needed first and finished last, so nothing hides it.
        wholes, tables = self._sharding(dense, experts), self._sharding(table, 0)
        for window, whole, exposed in zip(windows, wholes, tables, strict=True):
            time += exposed + _beside(window, max(whole - exposed, 0)) - window
        return time

    def _sharding(self, dense: int, experts: int) -> tuple[float, float]:
        """To gather this many weights, and to reduce their gradients."""
        state = self.run.state
        parts = [(state.split(copies)[0], n) for copies, n in ((state.data, dense), (state.expert_data, experts)) if n]
        return (
            sum(self._in_buckets("all_gather", *part, self.run.width) for part in parts),
            sum(self._in_buckets("reduce_scatter", *part, self.gradient_width) for part in parts),
        )

    def _in_buckets(self, kind: str, axis: Axis, elements: int, width: int) -> float:
        count = math.ceil(elements / max(_BUCKET_ELEMENTS, axis.size << 20))
        return count * self.transfer(Collective(kind, axis, width * elements // count)) if count else 0

    def transfer(self, collective: Collective) -> float:
        device, ranks, stride = self.run.device, collective.axis.size, collective.axis.stride
        if ranks == 1:
            return 0
        within_host = self.run.world_size <= device.per_host or device.per_host % (ranks * stride) == 0
        near = ranks if within_host else max(min(device.per_host // stride, ranks // 2), 1)
        link, network = device.link * 1e9 * _LINK_EFFICIENCY, device.network * 1e9 * _LINK_EFFICIENCY
        if collective.kind == "send":
            return _CALL_S + collective.size / (link if within_host else network)
        if collective.kind == "all_to_all":
            return _CALL_S + collective.size / ranks * max((near - 1) / link, (ranks - near) / network)
        # A ring. It crosses between hosts on the network cards of all its ranks there.
        speed, crossings = (link, 0) if within_host else (min(link, near * network), ranks // near)
        ring = (ranks - 1) * (_HOP_S + collective.size / ranks / speed) + crossings * _HOP_BETWEEN_HOSTS_S
        return _CALL_S + ring * (2 if collective.kind == "all_reduce" else 1)


def _beside(computing: float, sending: float) -> float:
    return max(computing, sending) + _INTERFERENCE * min(computing, sending)
