"""A model in any format, presented as if the trainer had saved it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from mpcore.config import ModelConfig, TrainConfig
from mpcore.data import Tokenizer
from mpcore.dist_checkpointing import Source
from mpcore.errors import ConfigError
from mpcore.interop.files import parse_json
from mpcore.interop.hf_config import sliding_window
from mpcore.optimizer import UPDATES

TOKENIZER_FILES, HUGGINGFACE_FILES = "tokenizer/", "huggingface/"


@dataclass
class StoredModel:
    name: str
    path: str
    """The folder that holds the weights, which for a run is its newest checkpoint."""
    format: str
    source: Source
    config: ModelConfig
    notes: list[str] = field(default_factory=list)
    """What the user should be told."""
    bf16_weights: Source | None = None
    """Another trainer's own bf16 weights, where `source` has its main parameters: it rounds them in another way."""

    @classmethod
    def imported(
        cls,
        name: str,
        path: Path,
        format: str,
        source: Source,
        config: ModelConfig,
        notes: list[str],
        **values: Any,
    ) -> Self:
        """Gives `source` the values of a trainer's checkpoint. What came in as fp16 runs in fp32, which holds it."""
        model = cls(name, str(path), format, source, config, notes)
        source.values = {
            "step": 0,
            "dtype": model.precision,
            "layout": {"tp": 1, "pp": 1, "dp": 1},
            "config": {"model": config.model_dump(mode="json")},
            "tokenizer": None,
        } | values
        return model

    @property
    def files(self) -> dict[str, bytes]:
        return dict(self.source.files)

    def files_in(self, folder: str) -> dict[str, bytes]:
        return {
            name.removeprefix(folder): self.source.files[name] for name in self.source.files if name.startswith(folder)
        }

    @property
    def has_optimizer(self) -> bool:
        return UPDATES in self.source.tensors

    @property
    def precision(self) -> str:
        """What the model ran in or came in: "bf16" or "fp32". An FP8 run's weights are bf16."""
        in_bf16 = all(info.dtype == torch.bfloat16 for info in self.source.tensors.values())
        recorded = self.source.values.get("dtype", "bf16" if in_bf16 else "fp32")
        return "fp32" if recorded == "fp32" else "bf16"

    def weights_for(self, dtype: torch.dtype) -> Source:
        return self.bf16_weights if self.bf16_weights and dtype == torch.bfloat16 else self.source

    @property
    def context_length(self) -> int:
        """The longest sequence that the model is meant for, which other formats record."""
        config, scaling = self.config, self.config.rope_scaling
        trained = self.source.values.get("config", {}).get("train", {}).get("seq_length", 0)
        stretched = int((scaling.original_max_position_embeddings or 0) * scaling.factor) if scaling else 0
        return max(config.max_position_embeddings or stretched, trained) or TrainConfig().seq_length

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        name = self.source.values.get("tokenizer")
        return Tokenizer.from_files(name, self.files_in(TOKENIZER_FILES)) if name else None

    @cached_property
    def huggingface_config(self) -> Mapping[str, Any]:
        """The config.json that the weights first came with, if any."""
        text = self.source.files.get(HUGGINGFACE_FILES + "config.json", b"{}")
        return parse_json(text, f"the config.json of {self.name}")

    @property
    def end_tokens(self) -> list[int]:
        """Where transformers stops generating, which for a chat model is not only the end of text."""
        text = self.source.files.get(HUGGINGFACE_FILES + "generation_config.json", b"{}")
        settings = {**self.huggingface_config, **parse_json(text, f"the generation_config.json of {self.name}")}
        ends = settings.get("eos_token_id")
        return [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)]

    def check_sequence_length(self, length: int) -> None:
        """Up to its window, sliding attention is full attention."""
        window = sliding_window(self.huggingface_config)
        if window is not None and window < length:
            raise ConfigError(
                f"{self.name} has sliding_window={window}, and mpcore always attends to the whole sequence: "
                f"use at most {window} tokens, not {length}"
            )
