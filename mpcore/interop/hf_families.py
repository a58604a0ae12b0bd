"""The Hugging Face families: for each, one table of tensor names and one of settings, both read in either direction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mpcore.dist_checkpointing.boxes import Shape
from mpcore.interop.architecture import OUTPUT, split_expert, split_key
from mpcore.interop.links import Link, Region

HEAD = "lm_head.weight"
_ROUTER = "mlp.gate"
# As transformers 5 holds experts in memory, and may save them: one tensor for all of a layer's, along a first axis.
_STACKED = {"gate": "mlp.experts.gate_up_proj", "up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}


@dataclass(frozen=True)
class Family:
    architecture: str
    prefix: str
    """Before every name but the output layer's. A model that was saved without that layer omits it."""
    layers: str
    modules: Mapping[str, str]
    """Our names to theirs. Modules that share a name are joined along their outputs, in the model's order.

    `{}` stands for an expert's number.
    """
    transposed: bool
    settings: Mapping[str, tuple[str, Any]]
    """Our key to theirs, with the value that transformers assumes where it is absent."""
    activations: Mapping[str, str]
    implied: Mapping[str, Any] = field(default_factory=dict)
    rope_theta: float | None = None

    def links(self, shapes: Mapping[str, Shape], prefix: str, stacked: bool = False) -> list[Link]:
        """From their tensors to ours."""
        links = []
        filled: dict[tuple[str, int | None], int] = {}
        for key, shape in shapes.items():
            name, expert = self.locate(key, prefix, stacked)
            start = filled.get((name, expert), 0)
            filled[name, expert] = start + shape[0]
            origin = Region.whole(name, shape).narrow(0, start, shape[0])
            if expert is not None:
                origin = Region(name, (expert, *origin.offset), (1, *shape))
            if transposed := self.transposed and key.startswith("layers.") and len(shape) == 2:
                origin = Region(name, origin.offset[::-1], shape[::-1])
            links.append(Link(Region.whole(key, shape), origin, transposed))
        return links

    def locate(self, key: str, prefix: str, stacked: bool = False) -> tuple[str, int | None]:
        """Their name for a tensor of ours, and its place along the first axis where theirs is a stack of experts."""
        if key == OUTPUT:
            return HEAD, None
        index, module, kind = split_key(key)
        module, expert = split_expert(module)
        prefix += f"{self.layers}.{index}." if index else ""
        if stacked and expert is not None:
            return prefix + _STACKED[module.rpartition(".")[2]], expert
        theirs = _ROUTER if stacked and module == "mlp.router" else self.modules[module].format(expert)
        return f"{prefix}{theirs}.{kind}", None


def has_stacked_experts(names: Iterable[str]) -> bool:
    return any(name.endswith(_STACKED["down"]) for name in names)


_MISTRAL = Family(
    "MistralForCausalLM",
    prefix="model.",
    layers="layers",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.q": "self_attn.q_proj",
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
    },
    transposed=False,
    settings={
        "num_layers": ("num_hidden_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "ffn_hidden_size": ("intermediate_size", 14336),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_query_groups": ("num_key_value_heads", 8),
        "head_size": ("head_dim", None),
        "vocab_size": ("vocab_size", 32000),
        "activation": ("hidden_act", "silu"),
        "tie_embeddings": ("tie_word_embeddings", False),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "max_position_embeddings": ("max_position_embeddings", 131072),
        "init_std": ("initializer_range", 0.02),
    },
    activations={"silu": "swiglu", "swish": "swiglu"},
)


def _variant(base: Family, architecture: str, implied: Mapping[str, Any], **settings: Any) -> Family:
    """A setting is given as its new default, or as their key and its default."""
    changed = {key: new if isinstance(new, tuple) else (base.settings[key][0], new) for key, new in settings.items()}
    return replace(base, architecture=architecture, implied=implied, settings={**base.settings, **changed})


_LLAMA = _variant(
    _MISTRAL,
    "LlamaForCausalLM",
    {},
    ffn_hidden_size=11008,
    num_query_groups=None,
    max_position_embeddings=2048,
    attention_bias=("attention_bias", False),
    mlp_bias=("mlp_bias", False),
)
_QWEN2 = _variant(
    _MISTRAL,
    "Qwen2ForCausalLM",
    {"qkv_bias": True},
    ffn_hidden_size=22016,
    num_query_groups=32,
    vocab_size=151936,
    max_position_embeddings=32768,
)
_QWEN3 = _variant(
    _QWEN2, "Qwen3ForCausalLM", {"qk_norm": True}, head_size=128, attention_bias=("attention_bias", False)
)


def _with_experts(base: Family, block: str, projections: tuple[str, str, str], **moe: tuple[str, Any]) -> Family:
    modules = {**base.modules, "mlp.router": f"{block}.gate"}
    for ours, theirs in zip(("gate", "up", "down"), projections, strict=True):
        modules[f"mlp.experts.{{}}.{ours}"] = f"{block}.experts.{{}}.{theirs}"
    moe["aux_loss_weight"] = ("router_aux_loss_coef", 0.001)
    return replace(base, modules=modules, settings={**base.settings, **{f"moe.{key}": moe[key] for key in moe}})


_MIXTRAL = _with_experts(
    replace(_variant(_MISTRAL, "MixtralForCausalLM", {"moe.normalize_top_k": True}, norm_eps=1e-5), rope_theta=1e6),
    "block_sparse_moe",
    ("w1", "w3", "w2"),
    num_experts=("num_local_experts", 8),
    top_k=("num_experts_per_tok", 2),
)
_QWEN3_MOE = _with_experts(
    _variant(
        _QWEN3,
        "Qwen3MoeForCausalLM",
        _QWEN3.implied,
        num_layers=24,
        hidden_size=2048,
        ffn_hidden_size=("moe_intermediate_size", 768),
        num_query_groups=4,
        head_size=None,
    ),
    "mlp",
    ("gate_proj", "up_proj", "down_proj"),
    num_experts=("num_experts", 128),
    top_k=("num_experts_per_tok", 8),
    normalize_top_k=("norm_topk_prob", False),
)
_GPT2 = Family(
    "GPT2LMHeadModel",
    prefix="transformer.",
    layers="h",
    modules={
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "attention.q": "attn.c_attn",
        "attention.k": "attn.c_attn",
        "attention.v": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
    },
    transposed=True,
    settings={
        "num_layers": ("n_layer", 12),
        "hidden_size": ("n_embd", 768),
        "ffn_hidden_size": ("n_inner", None),
        "num_attention_heads": ("n_head", 12),
        "vocab_size": ("vocab_size", 50257),
        "activation": ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "max_position_embeddings": ("n_positions", 1024),
        "dropout": ("resid_pdrop", 0.1),
        "init_std": ("initializer_range", 0.02),
    },
    activations={"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu": "gelu"},
    implied={"normalization": "layernorm", "position_embedding": "learned", "attention_bias": True, "mlp_bias": True},
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gpt2": _GPT2,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN3_MOE,
}
