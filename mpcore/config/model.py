"""The architecture of a GPT."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mpcore.config.section import Count, Fraction, NonNegative, Positive, Section
from mpcore.errors import ConfigError

# Trained weights stay meaningful when these change.
_TUNABLE = {"dropout", "init_std", "norm_eps", "rope_theta", "rope_scaling"}


class RopeScaling(Section):
    type: Literal["linear", "dynamic", "yarn", "llama3"]
    factor: Annotated[float, Field(ge=1)]
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type != "linear" and self.original_max_position_embeddings is None:
            raise ValueError(f"{self.type} scaling needs original_max_position_embeddings")
        if self.high_freq_factor <= self.low_freq_factor or self.beta_fast <= self.beta_slow:
            raise ValueError("high_freq_factor must exceed low_freq_factor, and beta_fast must exceed beta_slow")
        return self


class MoEConfig(Section):
    """Every layer's MLP becomes this many experts, each of the model's `ffn_hidden_size`."""

    num_experts: Count
    top_k: Count = 2
    normalize_top_k: bool = Field(default_factory=lambda values: values["top_k"] > 1)
    """One normalised weight is always 1, which would leave the router nothing to learn from."""
    aux_loss_weight: NonNegative = 0.01

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k ({self.top_k}) is more than num_experts ({self.num_experts})")
        return self


def _usual_ffn_size(values: dict[str, Any]) -> int:
    hidden = values.get("hidden_size", 0)
    return 64 * math.ceil(8 * hidden / 3 / 64) if values["activation"] == "swiglu" else 4 * hidden


class ModelConfig(Section):
    """The defaults give a Llama."""

    num_layers: Count
    hidden_size: Count
    num_attention_heads: Annotated[Count, Field(le=1 << 16)]
    vocab_size: Count
    activation: Literal["swiglu", "gelu", "gelu_tanh"] = "swiglu"
    ffn_hidden_size: Count = Field(default_factory=_usual_ffn_size)
    num_query_groups: Count = Field(default_factory=lambda values: values.get("num_attention_heads", 1))
    head_size: Count = Field(
        default_factory=lambda values: values.get("hidden_size", 0) // values.get("num_attention_heads", 1)
    )
    tie_embeddings: bool = False
    normalization: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: Positive = 1e-5
    position_embedding: Literal["rope", "learned"] = "rope"
    max_position_embeddings: Count | None = None
    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    dropout: Fraction = 0.0
    init_std: Positive = 0.02
    moe: MoEConfig | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        heads = self.num_attention_heads
        if heads % self.num_query_groups:
            raise ValueError(f"num_query_groups ({self.num_query_groups}) must divide num_attention_heads ({heads})")
        if "head_size" not in self.model_fields_set and self.hidden_size % heads:
            raise ValueError(f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size}), "
                             "or head_size must be set")  # fmt: skip
        if self.position_embedding == "rope" and self.head_size % 2:
            raise ValueError(f"RoPE needs an even head_size, not {self.head_size}")
        if self.position_embedding == "learned" and self.max_position_embeddings is None:
            raise ValueError("learned positions need max_position_embeddings")
        if self.moe and self.mlp_bias:
            raise ValueError("experts have no biases; set mlp_bias to false")
        return self

    def tensor_parallel_sizes(self) -> list[int]:
        heads, groups = self.num_attention_heads, self.num_query_groups
        return [n for n in range(1, heads + 1) if heads % n == 0 and (groups % n == 0 or n % groups == 0)]

    def check_sequence_length(self, length: int) -> None:
        if self.position_embedding == "learned" and length > (self.max_position_embeddings or 0):
            raise ConfigError(
                f"a sequence of {length} tokens is longer than the {self.max_position_embeddings} learned positions "
                "(model.max_position_embeddings)"
            )

    def weight_settings(self) -> dict[str, Any]:
        """The settings that a set of trained weights fixes."""
        lengths = {"max_position_embeddings"} if self.position_embedding == "rope" else set()
        return self.settings_without(*_TUNABLE, *lengths)

    def settings_without(self, *keys: str) -> dict[str, Any]:
        """Also without the balancing loss's weight, which is a choice of each run."""
        excluded: dict[str, Any] = dict.fromkeys(keys, True)
        return self.model_dump(exclude=excluded | {"moe": {"aux_loss_weight"}})

    def layer_flops(self, seq_length: int) -> int:
        """Forward and backward, for one token in one layer, with causal attention."""
        queries, keys = self.num_attention_heads * self.head_size, self.num_query_groups * self.head_size
        mlp = (3 if self.activation == "swiglu" else 2) * self.ffn_hidden_size
        if self.moe:
            mlp = self.moe.top_k * mlp + self.moe.num_experts
        return 6 * self.hidden_size * (2 * queries + 2 * keys + mlp) + 6 * queries * seq_length

    def output_flops(self) -> int:
        return 6 * self.hidden_size * self.vocab_size

    def flops_per_token(self, seq_length: int) -> int:
        return self.num_layers * self.layer_flops(seq_length) + self.output_flops()
