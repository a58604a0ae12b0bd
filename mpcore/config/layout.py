"""How a job's ranks split the work, and which splits are possible."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal

from pydantic import model_validator

from mpcore.config.model import ModelConfig
from mpcore.config.section import Count, Section
from mpcore.errors import ConfigError

ScheduleName = Literal["1f1b", "zero_bubble"]


def expand_auto(settings: Any) -> Any:
    """`parallel: auto` is short for `parallel: {auto: true}`."""
    return {"auto": True} if settings == "auto" else settings


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class ParallelConfig(Section):
    auto: bool = False
    """Whether the planner chooses the keys that are not given."""
    tp: Count = 1
    pp: Count = 1
    cp: Count = 1
    ep: Count = 1
    virtual_stages: Count = 1
    schedule: ScheduleName = "1f1b"
    sequence_parallel: bool = True
    shard_parameters: bool = False
    shard_group_size: Count | None = None

    _expand_auto = model_validator(mode="before")(expand_auto)

    @property
    def least_ranks(self) -> int:
        """Experts and shards are both dealt out over the DP x CP ranks."""
        return self.tp * self.pp * math.lcm(self.cp, self.ep, self.shard_group_size or 1)

    def data_parallel_size(self, world_size: int) -> int:
        self.check(None, world_size)
        return world_size // (self.tp * self.pp * self.cp)

    def check(self, model: ModelConfig | None, world_size: int | None = None) -> None:
        """Refuses an impossible layout, and names the nearest one that works."""
        if problems := list(self.problems(model, world_size)):
            changes = " ".join(f"parallel.{key}={size}" for key, size in self._nearest(model, world_size).items())
            raise ConfigError(". ".join([*problems, f"The nearest layout that works: {changes}"]))

    def problems(self, model: ModelConfig | None, world_size: int | None = None) -> Iterator[str]:
        if model and self.tp not in (sizes := model.tensor_parallel_sizes()):
            yield (
                f"parallel.tp={self.tp} cannot split {model.num_attention_heads} query heads and "
                f"{model.num_query_groups} KV heads: it must divide the query heads, and divide the KV heads or be a "
                f"multiple of them. Sizes that work: {str(sizes)[1:-1]}"
            )
        if model and self.ep > 1 and not model.moe:
            yield f"parallel.ep={self.ep} splits experts, and this model has none (model.moe)"
        if model and model.moe and model.moe.num_experts % self.ep:
            yield f"parallel.ep={self.ep} must divide the {model.moe.num_experts} experts"
        if world_size and world_size % self.least_ranks:
            given = " with ".join(f"parallel.{key}={size}" for key, size in self._sizes().items())
            yield f"{given} needs a multiple of {self.least_ranks} ranks, and this job has {world_size}"

    def _sizes(self) -> dict[str, int]:
        sizes = {"tp": self.tp, "pp": self.pp, "cp": self.cp, "ep": self.ep, "shard_group_size": self.shard_group_size}
        return {key: size for key, size in sizes.items() if size and size > 1}

    def _nearest(self, model: ModelConfig | None, world_size: int | None) -> dict[str, int]:
        """The fewest changed sizes, by the smallest factor. It always finds some, since sizes of 1 work."""
        sizes = self._sizes()

        def choices(key: str) -> list[int]:
            pool = divisors(world_size) if world_size else range(1, min(2 * sizes[key], 1024) + 1)
            valid = [n for n in pool if not any(ParallelConfig.model_validate({key: n}).problems(model))]
            return [*sorted(valid, key=lambda n: distance({key: n}))[:3], 1]

        def distance(changes: dict[str, int]) -> tuple[int, float]:
            factors = [abs(math.log2(n) - math.log2(sizes[key])) for key, n in changes.items() if n != sizes[key]]
            return len(factors), sum(factors)

        candidates = [dict(zip(sizes, values, strict=True)) for values in product(*map(choices, sizes))]
        working = [sized for sized in candidates if not any(self.model_copy(update=sized).problems(model, world_size))]
        return {key: n for key, n in min(working, key=distance).items() if n != sizes[key]}
