import json
import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpcore import GPT, ParallelState
from mpcore import dist_checkpointing as dc
from mpcore.config import ParallelConfig
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop import convert, open_model
from mpcore.interop.hf_config import read_config
from mpcore.interop.hf_families import FAMILIES
from tests.harness import AWKWARD, GPT2, LLAMA, MOE
from tests.interop.helpers import (
    TOKENS,
    assert_near,
    assert_same_bits,
    edit_json,
    our_logits,
    save_random,
    save_transformers,
    tensors_of,
    their_logits,
)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "llama in bf16": {"dtype": torch.bfloat16},
    "llama in fp16": {"dtype": torch.float16},
    "mistral": {"sliding_window": 40, "head_dim": 6},
    "qwen2": {"rms_norm_eps": 1e-2},
    "qwen3": {"head_dim": 16, "attention_bias": True},
    "mixtral": {"num_local_experts": 4},
    "mixtral with one route": {"num_local_experts": 3, "num_experts_per_tok": 1},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "head_dim": 16},
    "qwen3_moe normalised": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 9,
        "norm_topk_prob": True,
    },
    "gpt2": {},
    "gpt2 untied": {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 50},
}
ORIGINAL = {"original_max_position_embeddings": 16}  # the test's sequences have 40 tokens
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "yarn with betas": {"factor": 4.0, "beta_fast": 2.0, "beta_slow": 0.1, "attention_factor": 1.5, **ORIGINAL},
    "yarn with mscale": {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
}


def stored_weights(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def llama(tmp_path):
    return Path(save_transformers(tmp_path / "llama", tie_word_embeddings=True))


@pytest.mark.parametrize("name", MODELS)
def test_every_hop_gives_transformers_logits_and_the_same_bits(tmp_path, name):
    family = name.split()[0]
    hops = [save_transformers(tmp_path / "in", family, shard_size="20KB", **MODELS[name])]
    assert (tmp_path / "in" / INDEX).exists()
    for format, layout in (("zarr", {"tp": 4, "pp": 2}), ("torch", {"tp": 1}), ("hf", None)):
        hops.append(str(tmp_path / format))
        convert(*hops[-2:], format, layout=layout)
    expected = their_logits(hops[0])
    for hop in hops:
        assert_near(our_logits(hop), expected)
    assert torch.equal(their_logits(hops[-1]), expected)
    assert_same_bits(stored_weights(hops[-1]), stored_weights(hops[0]))
    assert settings_of(tmp_path / "hf")["model_type"] == family


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("name", SCALINGS)
def test_rope_scalings_past_the_original_length(tmp_path, name, version):
    kind = name.split()[0]
    rope = {"rope_type": kind, "rope_theta": 500.0, **SCALINGS[name]}
    source = save_transformers(
        tmp_path / "in", rope_parameters=rope, max_position_embeddings=16 if kind == "dynamic" else 64
    )
    expected = their_logits(source)
    if version == 4:
        scaling = {"type": kind, **SCALINGS[name]}
        edit_json(tmp_path / "in/config.json", ["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    assert_near(our_logits(source), expected)
    convert(source, str(tmp_path / "out"), "hf")
    assert_near(their_logits(tmp_path / "out"), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_settings_mean_what_transformers_assumes(family):
    ours, theirs = read_config({"model_type": family}), transformers.AutoConfig.for_model(family)
    assert ours == read_config(theirs.to_dict())


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2, **ORIGINAL}}, "llama"),
        (LLAMA | {"qkv_bias": True, "attention_bias": True, "dropout": 0.1}, "llama"),
        (AWKWARD, "mistral"),
        (LLAMA | {"qkv_bias": True}, "qwen2"),
        (LLAMA | {"qk_norm": True}, "qwen3"),
        (GPT2 | {"max_position_embeddings": 40}, "gpt2"),
        (MOE, "mixtral"),
        (MOE | {"qk_norm": True, "moe": {"num_experts": 3, "normalize_top_k": False}}, "qwen3_moe"),
    ],
)
def test_a_model_trained_here_finds_its_family(tmp_path, settings, family):
    source = save_random(tmp_path / "in", settings)
    notes = convert(source, str(tmp_path / "out"), "hf")
    assert settings_of(tmp_path / "out")["model_type"] == family
    assert_near(their_logits(tmp_path / "out"), our_logits(source))
    assert any("dropout=0.1 is not recorded" in note for note in notes) == ("dropout" in settings)
    open_model(str(tmp_path / "out")).check_sequence_length(10**6)


def test_an_architecture_of_no_family_is_refused_by_name(tmp_path):
    source = save_random(tmp_path / "in", LLAMA | {"qk_norm": True, "mlp_bias": True})
    with pytest.raises(ConfigError, match=r"no Hugging Face family.*qk_norm=True"):
        convert(source, str(tmp_path / "out"), "hf")
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_a_large_export_is_sharded_with_an_index(tmp_path, llama, monkeypatch):
    monkeypatch.setattr("mpcore.interop.safetensors.SHARD_BYTES", 12_000)
    monkeypatch.setattr("mpcore.interop.safetensors._PIECE_BYTES", 9_000)
    convert(str(llama), str(tmp_path / "out"), "hf")
    index, weights = json.loads((tmp_path / "out" / INDEX).read_text()), stored_weights(llama)
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in weights.values())
    assert torch.equal(their_logits(tmp_path / "out"), their_logits(llama))


def test_the_tokenizer_and_other_settings_travel_along(tmp_path, llama):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1, "b": 2}, "</s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(llama)
    edit_json(llama / "config.json", attention_dropout=0.25, eos_token_id=[4, 5])
    notes = convert(str(llama), str(tmp_path / "ours"))
    assert any("attention_dropout=0.25 is not applied" in note for note in notes)
    assert open_model(str(tmp_path / "ours")).tokenizer.encode(["b a"])[0].tolist() == [2, 1]

    convert(str(tmp_path / "ours"), str(tmp_path / "out"), "hf")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (llama / name).read_bytes()
    assert settings_of(tmp_path / "out").items() >= {"attention_dropout": 0.25, "eos_token_id": [4, 5]}.items()


def test_transformers_splits_text_as_the_runs_own_tokenizer_does(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "12": 1, "b": 2}, "</s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    source = save_random(tmp_path / "weights", LLAMA | {"qk_norm": True})
    state = {**tensors_of(source), **open_model(source).source.values, "tokenizer": "words"}
    dc.save(state, tmp_path / "in", files={"tokenizer/tokenizer.json": backend.to_str().encode()})
    convert(str(tmp_path / "in"), str(tmp_path / "out"), "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("b 12").input_ids == [2, 1]
    assert settings_of(tmp_path / "out")["eos_token_id"] == 0


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_rank_reads_only_its_slices(tmp_path, family, monkeypatch):
    sizes = {"n_embd": 8, "n_inner": 4096} if family == "gpt2" else {"hidden_size": 8, "intermediate_size": 4096}
    source = open_model(save_transformers(tmp_path, family, **sizes))
    whole, counts, read = dc.load_plain_tensors(source.source), [], os.preadv
    state = ParallelState.unconnected(ParallelConfig(tp=4), 4, 3, torch.device("cpu"))
    shards = GPT(source.config, state, initialize=False).sharded_state_dict()
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(count := read(*args)) or count)
    dc.load(shards, source.source)
    assert 1 <= sum(counts) / sum(shard.data.nbytes for shard in shards.values()) < 1.05
    for key, shard in shards.items():
        index = tuple(slice(at, at + n) for at, n in zip(shard.global_offset, shard.data.shape, strict=True))
        assert torch.equal(shard.data, whole[key][index])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate=False"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one set of RoPE settings"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"vocab_size": 10**30}, "too large"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(llama, changes, named):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(ConfigError, match=named):
        open_model(str(llama))


@pytest.mark.parametrize(
    ("family", "settings", "slides"),
    [
        ("mistral", {}, True),
        ("mixtral", {}, True),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 8}, False),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 8, "use_sliding_window": True}, True),
        ("qwen2", {}, False),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, True),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 2}, False),
    ],
)
def test_a_sliding_window_limits_the_sequence_even_after_a_conversion(tmp_path, family, settings, slides):
    source = save_transformers(tmp_path / "in", family, sliding_window=39, **settings)
    assert torch.allclose(our_logits(source), their_logits(source), atol=1e-5) != slides
    assert_near(our_logits(source, TOKENS[:, :39]), their_logits(source, TOKENS[:, :39]))
    convert(source, str(tmp_path / "ours"))
    stored = open_model(str(tmp_path / "ours"))
    stored.check_sequence_length(39 if slides else 40)
    if slides:
        with pytest.raises(ConfigError, match="sliding_window=39"):
            stored.check_sequence_length(40)
        with pytest.raises(ConfigError, match="sliding_window=39"):
            convert(source, str(tmp_path / "megatron"), "megatron")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda w: w.update({"model.layers.0.mlp.up_proj.bias": torch.ones(52)}), "up_proj.bias, which this"),
        (lambda w: w.update({"model.norm.weight": torch.ones(33)}), r"norm.weight has shape \(33,\)"),
        (lambda w: w.update({"model.norm.weight": torch.ones(32, dtype=torch.int8)}), "norm.weight is I8"),
        (lambda w: w.update({"lm_head.weight": torch.ones(101, 32)}), "tied, but the stored lm_head.weight differs"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tmp_path, llama, change, message):
    weights = load_file(llama / WEIGHTS)
    change(weights)
    save_file(weights, llama / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        convert(str(llama), str(tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [llama]


@pytest.mark.parametrize("variant", ["buffers", "both tied copies", "only the head", "no prefix", "fp32 norm"])
def test_files_as_other_versions_write_them(llama, variant):
    expected, weights = tensors_of(llama), {key: value.clone() for key, value in load_file(llama / WEIGHTS).items()}
    match variant:
        case "buffers":
            weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
        case "both tied copies":
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        case "only the head":
            weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
        case "no prefix":
            weights = {key.removeprefix("model."): value for key, value in weights.items()}
        case "fp32 norm":
            weights, expected = (
                {k: v.bfloat16() if v.dim() == 2 else v for k, v in d.items()} for d in (weights, expected)
            )
    save_file(weights, llama / WEIGHTS)
    assert_same_bits(tensors_of(llama), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content[:100],
        lambda content: b"",
        lambda content: (1 << 60).to_bytes(8, "little") + content[8:],
        lambda content: content.replace(b"[101,32]", b"[901,32]"),
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_header_is_refused_at_once(llama, damage):
    (llama / WEIGHTS).write_bytes(damage((llama / WEIGHTS).read_bytes()))
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} is damaged"):
        open_model(str(llama))


def test_a_bad_index_or_config_is_refused(tmp_path):
    folder = Path(save_transformers(tmp_path, shard_size="20KB"))
    next(folder.glob("model-00002-*")).unlink()
    with pytest.raises(CheckpointError, match=r"model-00002.* is missing"):
        open_model(str(folder))
    edit_json(folder / INDEX, weight_map={"lm_head.weight": "../model.safetensors"})
    with pytest.raises(CheckpointError, match="not a safetensors file in its folder"):
        open_model(str(folder))
    os.truncate(folder / "config.json", 50)
    with pytest.raises(CheckpointError, match=r"config\.json is not valid JSON"):
        open_model(str(folder))
    os.truncate(folder / "config.json", 1 << 32)
    with pytest.raises(CheckpointError, match="larger than the 64 MiB"):
        open_model(str(folder))


def test_the_hub_is_asked_for_the_config_first_and_never_for_a_path(tmp_path, llama, monkeypatch):
    asked = []

    def snapshot_download(name, revision, allow_patterns, **options):
        asked.append((name, revision, WEIGHTS in allow_patterns))
        return str(llama)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    for name in ("llama/typo", "./typo", "a/b/c", "/typo", "two words", ""):
        with pytest.raises(CheckpointError, match=f"'{name}' does not exist"):
            open_model(name)
    assert open_model("owner/model").config.num_layers == 2
    assert asked == [("owner/model", None, False), ("owner/model", llama.name, True)]
    edit_json(llama / "config.json", model_type="gemma")
    with pytest.raises(ConfigError, match="gemma"):
        open_model("owner/other")
    assert len(asked) == 3
