"""What a parameter holds of the logical model. Initialisation, gradient sums and checkpoints all read this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from mpcore.dist_checkpointing.tensors import convert
from mpcore.kernels import Kernels
from mpcore.kernels.random import make_key, normal
from mpcore.parallel.deferral import Action, Job
from mpcore.parallel.state import Axis, ParallelState

if TYPE_CHECKING:
    from mpcore.parallel.flat import FlatWeights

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


class ShardedModule(nn.Module):
    """A module that describes its own parameters. Those of any other module count as replicated over TP."""

    weight: nn.Parameter
    shardable = False
    """Whether it asks for `current_weight` in backward too, so that the weight may be freed in between."""

    def __init__(self, state: ParallelState, kernels: Kernels | None = None) -> None:
        super().__init__()
        self.state, self.kernels = state, kernels or Kernels.select(state.device)
        self.pieces: dict[str, list[Piece]] = {}
        self.copies = state.data
        """The ranks that run the same parameters on other tokens."""
        self.init_std: float | None = None
        self.flat: FlatWeights | None = None
        """With sharded parameters, what keeps the weight."""
        self.await_weight: Action | None = None
        self.gradient_buffer: Callable[[], Tensor] | None = None
        """Under an optimizer: gives the fp32 buffer to which the weight's gradient is added."""
        self.weight_cache: Any = None
        """Whatever is derived from the weight. It is reset when that changes or is freed."""

    @property
    def shards_weight(self) -> bool:
        return self.shardable and self.state.layout.shard_parameters and self.state.split(self.copies)[0].size > 1

    def add_parameter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None, pieces: list[Piece]) -> None:
        # A weight that is going to be sharded takes no memory until then, since the whole model may not fit.
        stored = () if name == "weight" and self.shards_weight else shape
        zeros = torch.zeros(stored, dtype=dtype, device=self.state.device)
        self.register_parameter(name, nn.Parameter(zeros if stored else zeros.expand(shape)))
        self.pieces[name] = pieces

    def set_initialization(self, std: float, draw: bool) -> None:
        """Without `draw` the weight stays zero until `initialize` or a checkpoint fills it."""
        self.init_std = std
        if draw and not self.weight.is_meta:
            seed, self.weight.data = int(torch.randint(1 << 62, (), device="cpu")), self.weight.data.contiguous()
            for piece in self.pieces["weight"]:
                draw_(piece.of(self.weight.detach()), piece.global_offset, seed, piece.alias or "", std)

    def current_weight(self) -> nn.Parameter:
        """The weight, once an all-gather has brought it here or up to date."""
        if self.await_weight:
            self.await_weight()
        return self.weight


class WeightGradient:
    """Where one backward pass puts a weight's gradient: in the optimizer's buffer, or else in autograd's hands."""

    def __init__(self, layer: ShardedModule) -> None:
        self._layer = layer
        self._own: Tensor | None = None

    def total(self) -> Tensor:
        if self._layer.gradient_buffer:
            return self._layer.gradient_buffer()
        if self._own is None:
            self._own = self._layer.weight.new_zeros(self._layer.weight.shape, dtype=torch.float32)
        return self._own

    def begin(self, job: Job) -> Action:
        """Autograd cannot take a gradient later, so only an optimizer's can be deferred."""
        return self._layer.state.deferral.begin(job) if self._layer.gradient_buffer else job()

    def for_autograd(self) -> Tensor | None:
        return None if self._own is None else self._own.to(self._layer.weight.dtype)


class Holding(NamedTuple):
    """One local parameter, with its pieces under their logical keys."""

    parameter: nn.Parameter
    pieces: dict[str, Piece]
    owners: list[ShardedModule]
    """The modules that use it as their `weight`; none if a plain module, which asks for nothing, uses it too."""
    copies: Axis

    @property
    def flat(self) -> "FlatWeights | None":
        return self.owners[0].flat if self.owners else None


def holdings(model: nn.Module, state: ParallelState) -> list[Holding]:
    found: dict[nn.Parameter, Holding] = {}
    foreign = set()
    for path, module in model.named_modules():
        ours = module if isinstance(module, ShardedModule) else None
        for name, parameter in module.named_parameters(recurse=False):
            described = ours.pieces.get(name) if ours else None
            pieces = described or [replicated(parameter.shape, state.tp, state.sequence_parallel)]
            keyed = {_key(path, piece.alias, name): piece for piece in pieces}
            holding = found.setdefault(parameter, Holding(parameter, keyed, [], ours.copies if ours else state.data))
            if ours and name == "weight":
                holding.owners.append(ours)
            else:
                foreign.add(parameter)
    for parameter in foreign:
        found[parameter].owners.clear()
    return list(found.values())


def _key(path: str, alias: str | None, name: str) -> str:
    parent, _, own = path.rpartition(".")
    return ".".join(part for part in (parent, alias or own, name) if part)


def draw_(matrix: Tensor, offset: tuple[int, ...], seed: int, name: str, std: float) -> None:
    """Fills the box at `offset` of a normal matrix that depends on `seed` and `name` alone."""
    if not matrix.numel():
        return
    key = make_key(seed, name, matrix.device)
    rows, columns = (torch.arange(n, device=matrix.device) + at for n, at in zip(matrix.shape, offset, strict=True))
    height = max(1, (1 << 24 if matrix.is_cuda else 1 << 16) // len(columns))  # a CPU wants it in its cache
    for block, block_rows in zip(matrix.split(height), rows.split(height), strict=True):
        block.copy_(convert(normal(key, block_rows, columns).mul_(std), block.dtype))
