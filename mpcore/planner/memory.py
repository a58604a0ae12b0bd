"""What a rank will hold, worked out before anything is allocated."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from mpcore.optimizer.offload import PIECE_ELEMENTS, STREAMS
from mpcore.planner.activations import Activations, gloo_terms
from mpcore.planner.devices import GIB
from mpcore.planner.layout import Candidate
from mpcore.planner.parameters import Flat, buckets, sizes

# What tensors do not account for. docs/planning.md gives the reasons.
_CUDA_CONTEXT, _COMMUNICATOR, _PROCESS = 1.5 * GIB, 0.5 * GIB, 0.5 * GIB
_FRAGMENTATION, _UNEVEN_ROUTING = 0.15, 0.25
_USABLE_HOST_MEMORY = 0.9


class Memory(NamedTuple):
    """One rank's bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    """Gathered layers and their gradients, FP8 copies of weights, and optimizer state on its way to the host."""
    offloaded: int
    """In host memory."""

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.state + self.activations + self.buffers


def rank_memory(run: Candidate, pp_rank: int, activations: int | None = None) -> Memory:
    resident, units, _ = buckets(run, pp_rank)
    sharded = sum(flat.size // flat.shards.size for unit in units for flat in unit)
    elements = sharded + sum(flat.size for flat in resident)
    activations = Activations(run).peak(pp_rank) if activations is None else activations
    buffers = _gathered(run, units, pp_rank) if units else 0
    if run.config.train.precision == "fp8":
        layers = min(2 if units else run.model.num_layers, sum(run.stage_layers[pp_rank :: run.layout.pp]))
        buffers += layers * (sizes(run).dense + sizes(run).experts)
    if not run.training:
        return Memory(run.width * elements, 0, 0, activations, buffers, 0)

    if not run.device.is_gpu:
        flats = [flat for unit in units for flat in unit] or resident
        terms = sorted((gloo_terms(4 * flat.size, flat.shards.size) for flat in flats), reverse=True)
        # Whole parameters are reduced in the last backward pass, which has by then freed a bucket's activations.
        buffers += terms[0] if units else max(sum(terms[:2]) - activations // max(len(resident) - 1, 1), 0)
    # A main parameter is the weight plus whatever of its 4 bytes the weight lacks.
    each = 4 - run.width + 8
    optimizer = each * (sharded + sum(flat.size // flat.shards.size for flat in resident))
    offloaded = optimizer if run.layout.offload and run.device.is_gpu else 0
    buffers += min(offloaded, each * STREAMS * PIECE_ELEMENTS)
    return Memory(run.width * elements, 4 * elements, optimizer - offloaded, activations, buffers, offloaded)


def _gathered(run: Candidate, units: list[list[Flat]], pp_rank: int) -> int:
    """Two neighbours' weights are whole, at most one of them a table. One gradient fills while another is reduced."""
    weights = [run.width * sum(flat.size for flat in unit) for unit in units]
    largest, layer = max(weights), weights[(len(units) - (pp_rank > 0)) // 2]
    if not run.training:
        return largest + layer
    # With one micro batch, no gradient is being reduced while the output table is whole.
    alone = run.batching[0] == 1 and run.layout.pp == 1 and not run.model.tie_embeddings
    gradients = [4 * flat.size for unit in units[alone:] for flat in unit]
    neighbours = pairwise([*gradients, gradients[0] if len(gradients) > 1 else 0])
    second, first = sorted(max(neighbours, key=sum))
    return layer + first + (max(largest, layer + second) if alone else largest + second)


def every_rank(run: Candidate) -> Iterator[Memory]:
    activations = Activations(run)
    return (rank_memory(run, rank, activations.peak(rank)) for rank in range(run.layout.pp))


def fullest(run: Candidate) -> Memory:
    return max(every_rank(run), key=lambda memory: memory.total)


def margin(run: Candidate, memory: Memory) -> float:
    """What a plan leaves free on the device."""
    changing = (memory.activations + memory.buffers) * _FRAGMENTATION
    changing += memory.activations * _UNEVEN_ROUTING * (run.layout.ep > 1)
    if not run.device.is_gpu:
        return 2 * changing + _PROCESS + (1 - _USABLE_HOST_MEMORY) * run.device.memory * GIB
    state = run.state
    axes = {state.world, state.pp, state.dp, state.cp, state.tp, state.ep}
    axes |= {*state.split(state.data), *state.split(state.expert_data)}
    return changing + _CUDA_CONTEXT + _COMMUNICATOR * sum(axis.size > 1 for axis in axes)


def host_room(run: Candidate, memory: Memory) -> float:
    """What is left of a rank's share of host memory. A checkpoint's snapshot is taken only if it fits there."""
    if not run.device.is_gpu:
        return run.device.memory * GIB - memory.total - margin(run, memory)
    return _USABLE_HOST_MEMORY * run.device.host_memory * GIB - 4 * _PROCESS - memory.offloaded


def snapshot_bytes(run: Candidate, memory: Memory) -> int:
    """At most: ranks that hold the same state share the saving of it."""
    return (memory.optimizer + memory.offloaded) * 12 // (12 - run.width)


def fits(run: Candidate, memory: Memory) -> bool:
    on_device = memory.total + margin(run, memory) <= run.device.memory * GIB
    return on_device and (not memory.offloaded or host_room(run, memory) >= 0)
