"""Where this rank sits in the job. Layers take a `ParallelState`; nothing reads a global."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

import torch
import torch.distributed as dist

from mpcore.config import ParallelConfig
from mpcore.errors import ConfigError
from mpcore.parallel.deferral import Deferral


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one coordinate. Collectives over a size of 1 do nothing."""

    name: str = ""
    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    stride: int = 1
    """How far apart neighbours on it are in the job's numbering."""
    traffic: Counter[tuple[str, str, str]] = field(default_factory=Counter, repr=False, compare=False)
    """The "calls" and "bytes" so far of each (collective, axis name). All axes of a state share it."""


@dataclass(frozen=True)
class ParallelState:
    """Ranks are numbered by pp, dp, cp, tp: TP talks most and gets neighbours, PP talks least and crosses hosts."""

    layout: ParallelConfig
    device: torch.device
    world: Axis
    timeout: timedelta | None = None
    """None where there are no process groups."""
    deferral: Deferral = field(default_factory=Deferral, repr=False, compare=False)
    _axes: dict[object, Axis] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def create(
        cls, tp: int = 1, pp: int = 1, *, device: torch.device | str | None = None, timeout_s: float = 600, **keys: Any
    ) -> Self:
        """Splits the job's ranks; those left over are data parallel. Every rank must call this.

        It takes any key of a config's `parallel` section. It uses the default process group, joins torchrun's where
        there is none yet, and otherwise runs alone.
        """
        layout = ParallelConfig.parse({"tp": tp, "pp": pp, **keys})
        if layout.auto:
            raise ConfigError("a ParallelState needs sizes; plan an automatic layout first")
        device, timeout = join_job(device, timeout_s), timedelta(seconds=timeout_s)
        if not dist.is_initialized():
            return cls.unconnected(layout, 1, 0, device)
        layout.check(None, dist.get_world_size())
        world = Axis("world", dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
        if world.group and dist.get_backend() != "fake":
            world.group.set_timeout(timeout)
        state = cls(layout, device, _ready(world, device), timeout)
        # Making a group involves every rank, so all are made now, and not when a layer first asks.
        _ = state.pp, state.dp, state.cp, state.tp, state.ep, state.split(state.data), state.split(state.expert_data)
        return state

    @classmethod
    def unconnected(cls, layout: ParallelConfig, world_size: int, rank: int, device: torch.device) -> Self:
        """One rank's coordinates with no process groups: enough to build its shards, or to run where it is alone."""
        layout.check(None, world_size)
        return cls(layout, device, Axis("world", world_size, rank))

    @cached_property
    def tp(self) -> Axis:
        return self._strided("tp", self.layout.tp, 1)

    @cached_property
    def cp(self) -> Axis:
        return self._strided("cp", self.layout.cp, self.tp.size)

    @cached_property
    def dp(self) -> Axis:
        """The ranks that get different samples."""
        return self._strided("dp", self.data.size // self.cp.size, self.tp.size * self.cp.size)

    @cached_property
    def pp(self) -> Axis:
        return self._strided("pp", self.layout.pp, self.world.size // self.layout.pp)

    @cached_property
    def data(self) -> Axis:
        """DP x CP: the ranks that run the same weights on different tokens."""
        return self._strided("dp", self.world.size // (self.layout.tp * self.layout.pp), self.tp.size)

    @cached_property
    def ep(self) -> Axis:
        """Neighbours in `data` that hold different experts."""
        return self._strided("ep", self.layout.ep, self.tp.size)

    @cached_property
    def expert_data(self) -> Axis:
        """The ranks of `data` that hold the same experts."""
        return self._strided("dp", self.data.size // self.ep.size, self.tp.size * self.ep.size)

    @property
    def sequence_parallel(self) -> bool:
        """Whether each TP rank holds only its share of the tokens between a row- and a column-parallel layer."""
        return self.layout.sequence_parallel and self.tp.size > 1

    @property
    def chunks(self) -> int:
        """The pipeline stages on each rank. Chunk c of rank r is stage c x pp + r."""
        return self.layout.virtual_stages if self.pp.size > 1 else 1

    def split(self, copies: Axis) -> tuple[Axis, Axis]:
        """`data` or `expert_data` as the ranks that share out a parameter's state, and those with the same share."""
        group = self.layout.shard_group_size or self.data.size
        shards = group // math.gcd(group, self.data.size // copies.size)
        within = self._strided("dp", shards, copies.stride)
        return within, self._strided("dp", copies.size // shards, copies.stride * shards)

    def subset(self, axis: Axis, parts: Sequence[Sequence[int]]) -> Axis:
        """This rank's part of `axis`, or an axis of size 1 where it is in none. Every rank must ask alike."""
        if len(parts[0]) in (1, axis.size):
            return axis if len(parts[0]) > 1 else Axis()
        key = (axis.name, *map(tuple, parts))
        if key not in self._axes:
            mine = next((list(part) for part in parts if axis.rank in part), None)
            subset = Axis(axis.name, len(mine), mine.index(axis.rank)) if mine else Axis()
            self._axes[key] = self._connect(subset, axis, parts)
        return self._axes[key]

    def _strided(self, name: str, size: int, stride: int) -> Axis:
        key = (name, size, stride)
        if key not in self._axes:
            axis = Axis(name, size, self.world.rank // stride % size, stride=stride)
            self._axes[key] = self._connect(axis, axis, [range(size)]) if size > 1 else axis
        return self._axes[key]

    def _connect(self, axis: Axis, parent: Axis, parts: Sequence[Sequence[int]]) -> Axis:
        """Makes a group for each of `parts` of every line of ranks along `parent`."""
        if self.timeout is None:
            return axis
        firsts = [rank for rank in range(self.world.size) if rank // parent.stride % parent.size == 0]
        groups = [[first + index * parent.stride for index in part] for first in firsts for part in parts]
        # GPUs' groups would otherwise inherit gloo too, which opens a socket to every member.
        backend = "nccl" if self.device.type == "cuda" and "nccl" in dist.get_backend_config() else None
        group, _ = dist.new_subgroups_by_enumeration(groups, self.timeout, backend)
        return _ready(replace(axis, group=group, traffic=self.world.traffic), self.device)


def join_job(device: torch.device | str | None = None, timeout_s: float = 600) -> torch.device:
    """Makes this rank's device current, and joins torchrun's process group if there is one to join."""
    device = torch.device(device) if device else _default_device()
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if device.index is None else device
        torch.cuda.set_device(device)
    if not dist.is_initialized() and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend_for(device.type), timeout=timedelta(seconds=timeout_s))
    return device


def backend_for(device_type: str) -> str:
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


def _default_device() -> torch.device:
    has_nccl = not dist.is_initialized() or "nccl" in dist.get_backend_config()
    return torch.device("cuda" if torch.cuda.is_available() and has_nccl else "cpu")


def _ready(axis: Axis, device: torch.device) -> Axis:
    if axis.size > 1:
        # NCCL makes a communicator at its first use, which every member must join; a pipeline's sends would not.
        dist.all_reduce(torch.zeros(1, device=device), group=axis.group)
    return axis
