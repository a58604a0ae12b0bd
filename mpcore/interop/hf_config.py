"""Hugging Face's config.json, as transformers 4 or 5 writes it, to a `ModelConfig` and back."""

import math
from collections.abc import Mapping
from typing import Any

from mpcore.config import ModelConfig, RopeScaling
from mpcore.errors import ConfigError
from mpcore.interop.architecture import dotted_moe, dropout_notes, lost_settings, refuse_unsupported
from mpcore.interop.hf_families import FAMILIES, Family

Settings = Mapping[str, Any]

_SUPPORTED = {
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SCALING_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor", _ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor"),
    "llama3": ("factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
}
_DEFAULT_WINDOW = 4096
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
# These describe the files that were imported, not those that an export writes.
_STALE = {"auto_map", "transformers_version", "_name_or_path", "rope_parameters", _ORIGINAL_LENGTH, *_EXPERT_COUNTS}


def family_of(settings: Settings) -> Family:
    if str(settings.get("model_type")) not in FAMILIES:
        raise ConfigError(f"model_type={settings.get('model_type')!r} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[settings["model_type"]]


def read_config(settings: Settings) -> ModelConfig:
    family = family_of(settings)
    if settings.get("quantization_config") is not None:
        raise ConfigError("mpcore cannot honour a quantization_config; give the model that was quantised")
    refuse_unsupported(settings, _SUPPORTED | {family.settings["activation"][0]: tuple(family.activations)})
    if "moe.num_experts" in family.settings:
        settings = _with_experts_checked(settings)
    ours = {key: settings.get(theirs, default) for key, (theirs, default) in family.settings.items()}
    ours |= {"activation": family.activations.get(ours["activation"]), **family.implied}
    ours["moe"] = {key.removeprefix("moe."): ours.pop(key) for key in list(ours) if key.startswith("moe.")} or None
    if "position_embedding" not in ours:
        ours |= _read_rope({"rope_theta": family.rope_theta, **settings}, ours["max_position_embeddings"])
    return ModelConfig.parse(ours)


def _with_experts_checked(settings: Settings) -> Settings:
    """The settings with the count of experts under both of its names, as transformers has it."""
    for key, everywhere in (("mlp_only_layers", []), ("decoder_sparse_step", 1)):
        if settings.get(key) not in (None, everywhere):
            raise ConfigError(
                f"{key}={settings[key]!r} puts dense layers among those with experts; in mpcore all layers are alike"
            )
    counts = [settings[key] for key in _EXPERT_COUNTS if key in settings]
    if counts[1:] and counts[0] != counts[1]:
        raise ConfigError(f"{' and '.join(_EXPERT_COUNTS)} mean the same, but are {counts[0]!r} and {counts[1]!r}")
    return {**settings, **dict.fromkeys(_EXPERT_COUNTS, counts[0])} if counts else settings


def _read_rope(settings: Settings, length: int) -> dict[str, Any]:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise ConfigError(f"mpcore needs one set of RoPE settings for all layers, not {rope!r}")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    supported = {"rope_type": ("default", *_SCALING_KEYS), "partial_rotary_factor": (1,), "truncate": (True,)}
    refuse_unsupported(rope | {"rope_type": kind}, supported)
    ours = {"rope_theta": rope.get("rope_theta", settings.get("rope_theta"))}
    if kind == "default":
        return ours
    scaling: dict[str, Any] = {key: rope.get(key) for key in _SCALING_KEYS[kind]}
    if kind == "dynamic":
        scaling[_ORIGINAL_LENGTH] = length
    elif kind != "linear":
        scaling[_ORIGINAL_LENGTH] = settings.get(_ORIGINAL_LENGTH) or scaling[_ORIGINAL_LENGTH] or length
    try:
        if kind == "yarn" and scaling["factor"] is None:
            scaling["factor"] = length / scaling[_ORIGINAL_LENGTH]
        if kind == "yarn" and not scaling["attention_factor"] and rope.get("mscale") and rope.get("mscale_all_dim"):
            above, below = (1 + 0.1 * rope[key] * math.log(scaling["factor"]) for key in ("mscale", "mscale_all_dim"))
            scaling["attention_factor"] = above / below
    except (TypeError, ValueError, ArithmeticError):
        raise ConfigError(f"the RoPE settings {rope!r} are not valid") from None
    return ours | {"rope_scaling": {"type": kind, **scaling}}


def sliding_window(settings: Settings) -> int | None:
    """The window, where any layer has one."""
    name = settings.get("model_type")
    window = settings.get("sliding_window", None if name == "mixtral" else _DEFAULT_WINDOW)
    try:
        if name in ("mistral", "mixtral"):
            slides: Any = True
        elif name == "qwen3_moe":
            slides = settings.get("use_sliding_window")
        elif kinds := settings.get("layer_types"):
            slides = settings.get("use_sliding_window") and "sliding_attention" in kinds
        else:
            layers = settings.get("num_hidden_layers", 32)
            slides = settings.get("use_sliding_window") and settings.get("max_window_layers", 28) < layers
        return int(window) if slides and window is not None else None
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f"sliding_window={window!r} and the settings of its layers are not valid") from None


def import_notes(settings: Settings, config: ModelConfig) -> list[str]:
    if settings["model_type"] != "gpt2":
        notes = dropout_notes(settings, "attention_dropout")
        if jitter := settings.get("router_jitter_noise"):
            notes.append(f"router_jitter_noise={jitter} is not applied: mpcore's router adds no noise in training.")
        return notes
    settings = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, **settings}
    notes = dropout_notes(settings, "attn_pdrop")
    if settings["embd_pdrop"] != config.dropout:
        notes.append(
            f"embd_pdrop={settings['embd_pdrop']} is not applied: embeddings get resid_pdrop={config.dropout}."
        )
    return notes


def write_config(config: ModelConfig, original: Settings, length: int) -> dict[str, Any]:
    """In the family that the model came from, with its other settings; else in the first that can express it."""
    misfits = {}
    alike = [name for name, family in FAMILIES.items() if ("moe.num_experts" in family.settings) == bool(config.moe)]
    for name in sorted(alike, key=lambda name: name != original.get("model_type")):
        kept = original if name == original.get("model_type") else _fresh_settings(name)
        settings = {key: value for key, value in kept.items() if key not in _STALE}
        settings |= _settings_in(name, config, length)
        misfits[name] = _misfits(config, settings)
        if not misfits[name]:
            return settings
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    raise ConfigError(
        f"no Hugging Face family has this architecture; the nearest, {nearest}, cannot express "
        + ", ".join(misfits[nearest])
    )


def _fresh_settings(name: str) -> dict[str, Any]:
    """Switches off what transformers would otherwise assume."""
    own: dict[str, Any] = {"mistral": {"sliding_window": None}, "gpt2": {"attn_pdrop": 0.0}}
    return {"bos_token_id": None, "eos_token_id": None, **own.get(name, {})}


def _settings_in(name: str, config: ModelConfig, length: int) -> dict[str, Any]:
    family, scaling = FAMILIES[name], config.rope_scaling
    ours = config.model_dump()
    ours |= dotted_moe(ours["moe"])
    ours["activation"] = next((key for key, value in family.activations.items() if value == config.activation), None)
    ours["max_position_embeddings"] = length
    if scaling and scaling.type == "dynamic":  # transformers scales from this length on
        ours["max_position_embeddings"] = scaling.original_max_position_embeddings
    settings: dict[str, Any] = {"model_type": name, "architectures": [family.architecture]}
    settings |= {theirs: ours[key] for key, (theirs, _) in family.settings.items() if ours[key] is not None}
    if name == "gpt2":
        return settings | {"embd_pdrop": config.dropout}
    # transformers 5 reads this spelling too, and 4 reads no other.
    return settings | {"rope_theta": config.rope_theta, "rope_scaling": scaling and _write_scaling(scaling)}


def _write_scaling(scaling: RopeScaling) -> dict[str, Any]:
    return {"rope_type": scaling.type} | scaling.model_dump(include=set(_SCALING_KEYS[scaling.type]), exclude_none=True)


def _misfits(config: ModelConfig, settings: Settings) -> list[str]:
    uneven = config.hidden_size % config.num_attention_heads
    if uneven and settings["model_type"] in ("llama", "gpt2"):
        return ["a hidden_size that num_attention_heads does not divide"]
    try:
        return lost_settings(config, read_config(settings))
    except ConfigError as error:
        return [str(error)]
