"""Where this rank sits in the job. Layers take a `ParallelState`; nothing reads a global."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mpcore.config import ParallelConfig

# Outermost first: TP talks most and gets neighbouring ranks, PP talks least and crosses hosts.
AXES = ("pp", "dp", "tp")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one coordinate. Collectives over a size of 1 do nothing."""

    name: str = ""
    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class ParallelState:
    layout: ParallelConfig
    device: torch.device
    world: Axis
    pp: Axis
    dp: Axis
    tp: Axis
    mesh: DeviceMesh | None = None
    timeout: timedelta | None = None
    _subsets: dict[tuple[object, ...], Axis] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def create(
        cls,
        tp: int = 1,
        pp: int = 1,
        *,
        virtual_stages: int = 1,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        timeout_s: float = 600,
    ) -> Self:
        """Splits the job's ranks; those left over are data parallel. Every rank must call this.

        It uses the default process group, joins torchrun's where there is none yet, and otherwise runs alone.
        """
        layout = ParallelConfig.parse(
            {"tp": tp, "pp": pp, "virtual_stages": virtual_stages, "sequence_parallel": sequence_parallel}
        )
        device = torch.device(device) if device else _default_device()
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if device.index is None else device
            torch.cuda.set_device(device)
        timeout = timedelta(seconds=timeout_s)
        if not dist.is_initialized():
            if "WORLD_SIZE" not in os.environ:
                return cls.unconnected(layout, 1, 0, device)
            dist.init_process_group(backend_for(device.type), timeout=timeout)

        shape = (pp, layout.data_parallel_size(dist.get_world_size()), tp)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=AXES)
        pp_axis, dp_axis, tp_axis = (_connect(name, mesh.get_group(name), device, timeout) for name in AXES)
        world = _connect("world", dist.group.WORLD, device, timeout)
        return cls(layout, device, world, pp_axis, dp_axis, tp_axis, mesh, timeout)

    @classmethod
    def unconnected(cls, layout: ParallelConfig, world_size: int, rank: int, device: torch.device) -> Self:
        """One rank's coordinates with no process groups: enough to build its shards, or to run where it is alone."""
        dp = layout.data_parallel_size(world_size)
        return cls(
            layout,
            device,
            world=Axis("world", world_size, rank),
            pp=Axis("pp", layout.pp, rank // (dp * layout.tp)),
            dp=Axis("dp", dp, rank // layout.tp % dp),
            tp=Axis("tp", layout.tp, rank % layout.tp),
        )

    @property
    def sequence_parallel(self) -> bool:
        """Whether each TP rank holds only its share of the tokens between a row- and a column-parallel layer."""
        return self.layout.sequence_parallel and self.tp.size > 1

    @property
    def chunks(self) -> int:
        """The pipeline stages on each rank. Chunk c of rank r is stage c x pp + r."""
        return self.layout.virtual_stages if self.pp.size > 1 else 1

    def subset(self, axis: Axis, parts: Sequence[Sequence[int]]) -> Axis:
        """This rank's part of `axis`, or an axis of size 1 where it is in none. Every rank must ask alike."""
        key = (axis.name, *map(tuple, parts))
        if key not in self._subsets:
            self._subsets[key] = self._make_subset(axis, parts)
        return self._subsets[key]

    def _make_subset(self, axis: Axis, parts: Sequence[Sequence[int]]) -> Axis:
        if len(parts[0]) in (1, axis.size):
            return axis if len(parts[0]) > 1 else Axis()
        mine = next((list(part) for part in parts if axis.rank in part), None)
        if self.mesh is None:
            return Axis(axis.name, len(mine), mine.index(axis.rank)) if mine else Axis()
        lines = self.mesh.mesh.movedim(AXES.index(axis.name), -1).reshape(-1, axis.size).tolist()
        group, _ = dist.new_subgroups_by_enumeration([[line[i] for i in part] for line in lines for part in parts])
        return _connect(axis.name, group, self.device, self.timeout) if mine else Axis()


def backend_for(device_type: str) -> str:
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


def _default_device() -> torch.device:
    has_nccl = not dist.is_initialized() or "nccl" in dist.get_backend_config()
    return torch.device("cuda" if torch.cuda.is_available() and has_nccl else "cpu")


def _connect(name: str, group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None) -> Axis:
    assert group is not None and timeout is not None
    if group.size() > 1:
        group.set_timeout(timeout)
        # NCCL makes a communicator at its first use, which every member must join; a pipeline's sends would not.
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return Axis(name, group.size(), group.rank(), group)
