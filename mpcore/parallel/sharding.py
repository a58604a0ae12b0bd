"""What a parameter holds of the logical model. Initialisation, gradient sums and checkpoints all read this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpcore.dist_checkpointing import ShardedTensor, to_bfloat16
from mpcore.kernels.random import make_key, normal
from mpcore.parallel.state import Axis, ParallelState

ALIGNMENT = 8  # matrix products are fast where sizes are multiples of this


@dataclass(frozen=True)
class Piece:
    """A box of a logical tensor, and where it lies in a local parameter. What no piece covers is zero padding."""

    global_shape: tuple[int, ...]
    global_offset: tuple[int, ...]
    shape: tuple[int, ...]
    local_offset: tuple[int, ...]
    replicas: Axis = field(default_factory=Axis)
    """The ranks, apart from the data-parallel ones, that hold this same box."""
    partial: bool = True
    """Whether each replica computes a term of the gradient, rather than all of it."""
    alias: str | None = None
    """In a fused layer, the name that replaces the layer's own in this piece's key."""
    split_dim: int = 0
    """The dimension along which TP ranks differ, if they do."""

    def of(self, local: Tensor) -> Tensor:
        return local[tuple(slice(start, start + n) for start, n in zip(self.local_offset, self.shape, strict=True))]


def replicated(shape: tuple[int, ...], axis: Axis, partial: bool) -> Piece:
    origin = (0,) * len(shape)
    return Piece(tuple(shape), origin, tuple(shape), origin, axis, partial)


class Share(NamedTuple):
    start: int
    size: int
    padded_size: int


def share_of(total: int, parts: int, index: int, alignment: int = 1) -> Share:
    """One of `parts` nearly equal ranges of `total`. All have the same padded size, so all ranks' buffers are alike."""
    longest = -(-total // parts)
    start = min(index * longest, total)
    return Share(start, min(longest, total - start), -(-longest // alignment) * alignment)


class Slot(NamedTuple):
    """A weight's place in the optimizer's buffers."""

    gradient: Tensor
    await_weight: Callable[[], object]


class ShardedModule(nn.Module):
    """A module that describes its own parameters. Those of any other module count as replicated over TP."""

    weight: nn.Parameter

    def __init__(self, state: ParallelState) -> None:
        super().__init__()
        self.state = state
        self.pieces: dict[str, list[Piece]] = {}
        self.init_std: float | None = None
        self.slot: Slot | None = None

    def add_parameter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None, pieces: list[Piece]) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(shape, dtype=dtype, device=self.state.device)))
        self.pieces[name] = pieces

    def set_initialization(self, std: float, draw: bool) -> None:
        """Without `draw` the weight stays zero until `initialize` or a checkpoint fills it."""
        self.init_std = std
        if draw:
            initialize(self, self.state, seed=int(torch.randint(1 << 62, (), device="cpu")))

    def current_weight(self) -> nn.Parameter:
        """The weight, once the optimizer's all-gather has brought it up to date."""
        if self.slot:
            self.slot.await_weight()
        return self.weight


class Holding(NamedTuple):
    """One local parameter, with its pieces under their logical keys."""

    parameter: nn.Parameter
    pieces: dict[str, Piece]
    owners: list[ShardedModule]
    """The modules that use it as their `weight`."""


def holdings(model: nn.Module, state: ParallelState) -> list[Holding]:
    found: dict[nn.Parameter, Holding] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            described = module.pieces.get(name) if isinstance(module, ShardedModule) else None
            pieces = described or [replicated(parameter.shape, state.tp, state.sequence_parallel)]
            keyed = {_key(path, piece.alias, name): piece for piece in pieces}
            holding = found.setdefault(parameter, Holding(parameter, keyed, []))
            if isinstance(module, ShardedModule) and name == "weight":
                holding.owners.append(module)
    return list(found.values())


def _key(path: str, alias: str | None, name: str) -> str:
    parent, _, own = path.rpartition(".")
    return ".".join(part for part in (parent, alias or own, name) if part)


def sharded_state_dict(model: nn.Module, state: ParallelState) -> dict[str, ShardedTensor]:
    """Views of this rank's weights under their logical keys, for `dist_checkpointing` to save or fill."""
    shards = {}
    for parameter, pieces, owners in holdings(model, state):
        for owner in owners:
            owner.current_weight()
        for key, piece in pieces.items():
            replica = piece.replicas.rank * state.dp.size + state.dp.rank
            data = piece.of(parameter.detach())
            shards[key] = ShardedTensor(key, data, piece.global_shape, piece.global_offset, replica)
    return shards


def initialize(model: nn.Module, state: ParallelState, seed: int) -> None:
    """Draws each matrix from the seed, its logical key and its global coordinates: the same on every layout."""
    for parameter, pieces, owners in holdings(model, state):
        if not owners or (std := owners[0].init_std) is None or parameter.is_meta:
            continue
        for name, piece in pieces.items():
            key = make_key(seed, name, parameter.device)
            for block, rows, columns in _row_blocks(piece.of(parameter.detach()), piece.global_offset):
                values = normal(key, rows, columns).mul_(std)
                block.copy_(to_bfloat16(values) if block.dtype == torch.bfloat16 else values)


def _row_blocks(matrix: Tensor, offset: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    if matrix.numel():
        rows, columns = (torch.arange(n, device=matrix.device) + at for n, at in zip(matrix.shape, offset, strict=True))
        height = max(1, (1 << 24 if matrix.is_cuda else 1 << 16) // len(columns))  # a CPU wants it in its cache
        for block, block_rows in zip(matrix.split(height), rows.split(height), strict=True):
            yield block, block_rows, columns
