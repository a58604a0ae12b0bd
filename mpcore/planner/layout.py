"""The settings that the planner chooses, and the sizes that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import torch

from mpcore.config import Config, ModelConfig, ParallelConfig
from mpcore.config.layout import ScheduleName
from mpcore.config.run import Recompute
from mpcore.models import DTYPES
from mpcore.models.stages import split_layers
from mpcore.parallel import ParallelState
from mpcore.parallel.context import split_heads
from mpcore.pipeline.step import micro_batching
from mpcore.planner.devices import Device, DeviceLike, describe

_SECTIONS = {"micro_batch_size": "train", "recompute": "train", "offload": "optimizer"}


class Layout(NamedTuple):
    """None of these changes a run's result, beyond rounding. A tuple, since a search makes tens of thousands."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    schedule: ScheduleName = "1f1b"
    sequence_parallel: bool = True
    shard_parameters: bool = False
    shard_group_size: int | None = None
    micro_batch_size: int = 1
    recompute: Recompute = "selective"
    offload: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(*(getattr(getattr(config, _section(key)), key) for key in cls._fields))

    @property
    def overrides(self) -> dict[str, Any]:
        return {f"{_section(key)}.{key}": value for key, value in self._asdict().items()}

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(**{key: value for key, value in self._asdict().items() if key not in _SECTIONS})

    def applied_to(self, config: Config) -> Config:
        """The result is no longer `auto`."""
        sections = {"parallel": self.parallel, "train": config.train, "optimizer": config.optimizer}
        for key, section in _SECTIONS.items():
            sections[section] = sections[section].model_copy(update={key: getattr(self, key)})
        return Config.parse(dict(config) | sections)


def _section(key: str) -> str:
    return _SECTIONS.get(key, "parallel")


def pins(config: Config) -> dict[str, Any]:
    """The keys of a `Layout` that the user wrote."""
    chosen = Layout.of(config)._asdict()
    return {key: value for key, value in chosen.items() if key in getattr(config, _section(key)).model_fields_set}


@dataclass(frozen=True)
class Candidate:
    """A config's model and batch, under one layout, on some ranks. The config's own layout is ignored."""

    config: Config
    layout: Layout
    world_size: int
    device: Device
    training: bool = True

    @classmethod
    def of(cls, config: Config, world_size: int, device: DeviceLike, training: bool = True) -> Self:
        config.parallel.check(config.model, world_size)
        return cls(config, Layout.of(config), world_size, describe(device, world_size), training)

    def changed(self, **keys: Any) -> Self:
        return replace(self, layout=self.layout._replace(**keys))

    @property
    def model(self) -> ModelConfig:
        return self.config.model

    @property
    def data(self) -> int:
        """DP x CP: the ranks that hold the same weights, experts aside."""
        return self.world_size // (self.layout.tp * self.layout.pp)

    @property
    def dp(self) -> int:
        return self.data // self.layout.cp

    @property
    def chunks(self) -> int:
        return self.layout.virtual_stages if self.layout.pp > 1 else 1

    @property
    def width(self) -> int:
        """The bytes of a weight or an activation."""
        return DTYPES[self.config.train.precision].itemsize

    @property
    def token_shares(self) -> int:
        """Into how many parts sequence parallelism cuts the residual stream."""
        return self.layout.tp if self.layout.sequence_parallel else 1

    @cached_property
    def batching(self) -> tuple[int, int]:
        """The count of micro batches, and the rows in each."""
        return micro_batching(-(-self.config.train.global_batch_size // self.dp), self.layout.micro_batch_size)

    @cached_property
    def tokens(self) -> int:
        """Of one micro batch, on one CP rank, with padding."""
        length, cp = self.config.train.seq_length, self.layout.cp
        return self.batching[1] * (length + -length % (cp * self.token_shares)) // cp

    @cached_property
    def stage_layers(self) -> tuple[int, ...]:
        return _stage_layers(self.model, self.config.train.seq_length, self.layout.pp, self.chunks)

    @property
    def heads(self) -> tuple[int, int]:
        """The query heads and the KV heads that a TP rank projects."""
        return self.model.num_attention_heads // self.layout.tp, max(self.model.num_query_groups // self.layout.tp, 1)

    @cached_property
    def attended_heads(self) -> tuple[int, int]:
        """Those that a CP rank attends with, over whole sequences."""
        return _attended_heads(*self.heads, self.layout.cp)

    @property
    def exchanged_heads(self) -> tuple[int, int]:
        """The bytes of attention's inputs, and of its output."""
        (queries, keys), head = self.attended_heads, self.tokens * self.layout.cp * self.model.head_size * self.width
        return (queries + 2 * keys) * head, queries * head

    @property
    def hidden(self) -> int:
        """The bytes of a hidden state inside the tensor-parallel region."""
        return self.tokens * self.model.hidden_size * self.width

    @property
    def residual(self) -> int:
        """Its bytes outside."""
        return self.hidden // self.token_shares

    @property
    def top_k(self) -> int:
        return self.model.moe.top_k if self.model.moe else 1

    @cached_property
    def state(self) -> ParallelState:
        """The first rank's axes. They have no process groups."""
        return _state(Layout(*self.layout[:4], shard_group_size=self.layout.shard_group_size), self.world_size)

    @property
    def shards_parameters(self) -> bool:
        return self.layout.shard_parameters and (self.layout.shard_group_size or self.data) > 1

    @property
    def defers(self) -> bool:
        return self.layout.schedule == "zero_bubble" and self.layout.pp > 1 and self.training


@lru_cache(maxsize=256)
def _stage_layers(model: ModelConfig, seq_length: int, pp: int, chunks: int) -> tuple[int, ...]:
    return tuple(map(len, split_layers(model, seq_length, pp, chunks)))


@lru_cache(maxsize=256)
def _attended_heads(queries: int, keys: int, cp: int) -> tuple[int, int]:
    return split_heads(queries, keys, cp)[:2]


@lru_cache(maxsize=1024)
def _state(layout: Layout, world_size: int) -> ParallelState:
    return ParallelState.unconnected(layout.parallel, world_size, 0, torch.device("meta"))
