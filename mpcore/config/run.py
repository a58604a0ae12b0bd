"""The settings of a training run. docs/configuration.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, WrapValidator, model_validator

from mpcore.config.layout import ParallelConfig
from mpcore.config.model import ModelConfig
from mpcore.config.section import Count, Fraction, Location, NonNegative, Positive, Section, Text, Whole

Recompute = Literal["none", "selective", "full"]
Backend = Literal["native", "transformer_engine", "apex"]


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


class TrainConfig(Section):
    steps: Count = 1000
    seq_length: Count = 2048
    global_batch_size: Count = 128
    micro_batch_size: Count = 1
    seed: Whole = 1234
    precision: Literal["bf16", "fp32", "fp8"] = "bf16"
    recompute: Recompute = "selective"
    compile: Annotated[Literal["auto"] | bool, _expecting("auto, true or false")] = "auto"
    deterministic: bool = False
    eval_every: Whole = 500
    eval_samples: Count = 256
    backend: Backend = "native"
    init_from: Location | None = None
    resume_from: Location | None = None
    max_skipped_steps: Count = 10
    timeout_s: Annotated[Positive, Field(le=1e8)] = 600.0  # ten times it must fit gloo's clock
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
    offload: bool = False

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
    document_mask: bool = False


class CheckpointConfig(Section):
    dir: Location | None = None
    every: Whole = 500
    keep: Count = 3
    keep_every: Count | None = None
    format: Literal["zarr", "torch"] = "zarr"


class MonitorConfig(Section):
    tensorboard: bool = False
    wandb_project: Text | None = None
    profile_steps: tuple[Count, ...] = ()
    memory_snapshot_steps: tuple[Count, ...] = ()


class Config(Section):
    output_dir: Location
    model: ModelConfig
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    monitor: MonitorConfig = MonitorConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "://" in self.output_dir:
            raise ValueError("output_dir is a folder; to keep the checkpoints at a URL, set checkpoint.dir")
        self.parallel.check(self.model)
        self.model.check_sequence_length(self.train.seq_length)
        return self

    @property
    def checkpoint_dir(self) -> str:
        return self.checkpoint.dir or f"{self.output_dir}/checkpoints"
