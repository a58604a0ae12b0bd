"""Megatron's `args` to a `ModelConfig` and back."""

from collections.abc import Mapping
from typing import Any

from mpcore.config import ModelConfig, RopeScaling
from mpcore.errors import ConfigError
from mpcore.interop.architecture import lost_settings, refuse_unsupported

Args = Mapping[str, Any]

# Our key to theirs, with the default of Megatron's parser.
_SETTINGS = {
    "num_layers": ("num_layers", None),
    "hidden_size": ("hidden_size", None),
    "ffn_hidden_size": ("ffn_hidden_size", None),
    "num_attention_heads": ("num_attention_heads", None),
    "num_query_groups": ("num_query_groups", 1),
    "head_size": ("kv_channels", None),
    "norm_eps": ("layernorm_epsilon", 1e-5),
    "max_position_embeddings": ("max_position_embeddings", None),
    "rope_theta": ("rotary_base", 10000),
    "qkv_bias": ("add_qkv_bias", False),
    "attention_bias": ("add_bias_linear", True),
    "mlp_bias": ("add_bias_linear", True),
    "qk_norm": ("qk_layernorm", False),
    "dropout": ("hidden_dropout", 0.1),
    "init_std": ("init_method_std", 0.02),
}
_MUST_BE_OFF = (
    "multi_latent_attention mtp_num_layers is_hybrid_model hybrid_override_pattern hybrid_layer_pattern "
    "experimental_attention_variant heterogeneous_layers_config_path enable_mhc_connections use_mup window_size "
    "softmax_scale attention_output_gate qk_l2_norm rotary_interleaved no_rope_freq apply_layernorm_1p "
    "layernorm_zero_centered_gamma apply_residual_connection_post_layernorm squared_relu quick_geglu glu_linear_offset "
    "activation_func_clamp_value activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear "
    "attn_logit_softcapping"
)
_SUPPORTED = dict.fromkeys(_MUST_BE_OFF.split(), (False,)) | {
    "normalization": ("LayerNorm", "RMSNorm"),
    "position_embedding_type": ("learned_absolute", "rope"),
    "rotary_percent": (1,),
    "softmax_type": ("vanilla",),
}
_EXPERTS_MUST_BE_OFF = (
    "moe_shared_expert_intermediate_size moe_router_num_groups moe_router_group_topk moe_router_topk_limited_devices "
    "moe_router_enable_expert_bias moe_expert_capacity_factor moe_apply_probs_on_input moe_latent_size "
    "moe_router_force_load_balancing"
)
_EXPERTS_SUPPORTED = dict.fromkeys(_EXPERTS_MUST_BE_OFF.split(), (False,)) | {
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
}
_LLAMA3 = {"type": "llama3", "original_max_position_embeddings": 8192}  # Megatron fixes all but the factor


def read_args(args: Args) -> ModelConfig:
    refuse_unsupported(args, _SUPPORTED)
    args = {"layernorm_epsilon": args.get("norm_epsilon", 1e-5), **args}
    ours = {key: args.get(theirs, default) for key, (theirs, default) in _SETTINGS.items()}
    if not args.get("group_query_attention"):
        del ours["num_query_groups"]
    rope = args.get("position_embedding_type") == "rope" or args.get("use_rotary_position_embeddings")
    # The fused bias and GELU, which is on by default, is the tanh approximation.
    gelu = "gelu_tanh" if ours["mlp_bias"] and args.get("bias_gelu_fusion", True) else "gelu"
    # With a tokenizer, `vocab_size` need not count its tokens, and the padding was trained like any other row.
    unpadded = None if args.get("tokenizer_type") else args.get("vocab_size")
    ours |= {
        "vocab_size": unpadded or args.get("padded_vocab_size"),
        "activation": "swiglu" if args.get("swiglu") else gelu,
        "tie_embeddings": not args.get("untie_embeddings_and_output_weights"),
        "normalization": (args.get("normalization") or "LayerNorm").lower(),
        "position_embedding": "rope" if rope else "learned",
        "rope_scaling": _read_scaling(args) if rope else None,
    }
    return ModelConfig.parse(ours | _read_experts(args))


def _read_experts(args: Args) -> dict[str, Any]:
    """The balancing loss's weight is left out, since Megatron defines that loss in other ways."""
    if not args.get("num_experts"):
        return {}
    pattern = args.get("moe_layer_freq")
    everywhere = (1, [1] * len(pattern)) if isinstance(pattern, list) else (1,)
    refuse_unsupported(args, _EXPERTS_SUPPORTED | {"moe_layer_freq": everywhere})
    if "sinkhorn" in str(args.get("moe_router_load_balancing_type")):
        raise ConfigError("mpcore cannot honour moe_router_load_balancing_type='sinkhorn'")
    moe = {
        "num_experts": args["num_experts"],
        "top_k": args.get("moe_router_topk"),
        "normalize_top_k": not args.get("moe_router_pre_softmax"),  # a softmax over the chosen ones is the same
    }
    return {"moe": moe, "ffn_hidden_size": args.get("moe_ffn_hidden_size") or args.get("ffn_hidden_size")}


def _read_scaling(args: Args) -> dict[str, Any] | None:
    if args.get("use_rope_scaling"):
        refuse_unsupported(args, {"rotary_seq_len_interpolation_factor": (1,)})
        return _LLAMA3 | {"factor": args.get("rope_scaling_factor", 8.0)}
    factor = args.get("rotary_seq_len_interpolation_factor")
    return {"type": "linear", "factor": factor} if factor else None


def write_args(config: ModelConfig, length: int, tp: int) -> dict[str, Any]:
    args = {theirs: getattr(config, key) for key, (theirs, _) in _SETTINGS.items()}
    args |= {
        "norm_epsilon": config.norm_eps,
        "max_position_embeddings": length,
        "group_query_attention": True,
        "vocab_size": config.vocab_size,
        "make_vocab_size_divisible_by": 128,
        "padded_vocab_size": config.vocab_size + -config.vocab_size % (128 * tp),
        "swiglu": config.activation == "swiglu",
        "bias_gelu_fusion": config.activation == "gelu_tanh",
        "untie_embeddings_and_output_weights": not config.tie_embeddings,
        "normalization": "RMSNorm" if config.normalization == "rmsnorm" else "LayerNorm",
        "position_embedding_type": "rope" if config.position_embedding == "rope" else "learned_absolute",
        "rotary_percent": 1.0,
        "attention_dropout": 0.0,
        **_write_scaling(config.rope_scaling),
    }
    if moe := config.moe:
        args |= {"num_experts": moe.num_experts, "moe_ffn_hidden_size": config.ffn_hidden_size}
        args |= {"moe_router_topk": moe.top_k, "moe_router_pre_softmax": not moe.normalize_top_k}
        args["moe_router_dtype"] = "fp32"
    if lost := lost_settings(config, read_args(args)):
        raise ConfigError(f"Megatron cannot express {', '.join(lost)} together with mlp_bias={config.mlp_bias}")
    return args


def _write_scaling(scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {}
    if scaling.type == "linear":
        return {"rotary_seq_len_interpolation_factor": scaling.factor}
    if scaling != RopeScaling.parse(_LLAMA3 | {"factor": scaling.factor}):
        raise ConfigError(
            f"Megatron's arguments cannot express rope_scaling={scaling.model_dump(exclude_defaults=True)}: they have "
            "linear scaling, and llama3 scaling from 8192 positions with frequency factors 1 and 4"
        )
    return {"use_rope_scaling": True, "rope_scaling_factor": scaling.factor}
