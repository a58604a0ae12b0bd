"""The settings of a training run. docs/configuration.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from mpcore.config.model import ModelConfig
from mpcore.config.section import Count, Fraction, Location, NonNegative, Positive, Section, Text, Whole, only
from mpcore.errors import ConfigError

Recompute = Literal["none", "selective", "full"]


def _expecting(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def check(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}") from None

    return WrapValidator(check)


Sources = Annotated[
    Text | Annotated[dict[Text, NonNegative], Field(min_length=1)],
    _expecting("demo, a .bin/.idx prefix, or {prefix: weight, ...} with weights of 0 or more"),
]


class ParallelConfig(Section):
    tp: Count = 1
    pp: Count = 1
    cp: Annotated[Count, only(1)] = 1
    ep: Annotated[Count, only(1)] = 1
    virtual_stages: Count = 1
    schedule: Annotated[str, only("1f1b")] = "1f1b"
    sequence_parallel: bool = True
    shard_parameters: Annotated[bool, only(False)] = False
    shard_group_size: Annotated[Count | None, only(None)] = None

    @property
    def model_ranks(self) -> int:
        """The ranks that one copy of the model spans."""
        return self.tp * self.pp

    def data_parallel_size(self, world_size: int) -> int:
        if world_size % self.model_ranks:
            raise ConfigError(
                f"parallel.tp={self.tp} x parallel.pp={self.pp} needs a multiple of {self.model_ranks} ranks, "
                f"and this job has {world_size}"
            )
        return world_size // self.model_ranks


class TrainConfig(Section):
    steps: Count = 1000
    seq_length: Count = 2048
    global_batch_size: Count = 128
    micro_batch_size: Count = 1
    seed: Whole = 1234
    precision: Annotated[Literal["bf16", "fp32", "fp8"], only("bf16", "fp32")] = "bf16"
    recompute: Recompute = "selective"
    compile: Annotated[Literal["auto"] | bool, _expecting("auto, true or false")] = "auto"
    deterministic: bool = False
    eval_every: Whole = 500
    eval_samples: Count = 256
    backend: Annotated[str, only("native")] = "native"
    init_from: Location | None = None
    resume_from: Location | None = None
    max_skipped_steps: Count = 10
    timeout_s: Positive = 600.0
    time_limit_s: Positive | None = None


class OptimizerConfig(Section):
    lr: NonNegative = 3e-4
    min_lr: NonNegative = Field(default_factory=lambda values: values["lr"] / 10)
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: Whole = 100
    decay_steps: Count | None = None
    cooldown_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip_grad: NonNegative = 1.0
    offload: Annotated[bool, only(False)] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_lr > self.lr and self.schedule != "constant":
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise ValueError(f"decay_steps ({self.decay_steps}) counts from step 0, so it must exceed "
                             f"warmup_steps ({self.warmup_steps})")  # fmt: skip
        return self


class DataConfig(Section):
    train: Sources
    valid: Sources | None = None
    tokenizer: Text | None = None
    document_mask: Annotated[bool, only(False)] = False


class CheckpointConfig(Section):
    dir: Location | None = None
    every: Whole = 500
    keep: Count = 3
    keep_every: Count | None = None
    format: Literal["zarr", "torch"] = "zarr"


def _refuse_auto(value: Any) -> Any:
    if value == "auto":
        raise ValueError("this version cannot plan a layout; set parallel.tp and parallel.pp")
    return value


class Config(Section):
    output_dir: Location
    model: ModelConfig
    parallel: Annotated[ParallelConfig, BeforeValidator(_refuse_auto)] = ParallelConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig
    checkpoint: CheckpointConfig = CheckpointConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.model.check_tensor_parallel(self.parallel.tp)
        self.model.check_sequence_length(self.train.seq_length)
        return self

    @property
    def checkpoint_dir(self) -> str:
        return self.checkpoint.dir or f"{self.output_dir}/checkpoints"
