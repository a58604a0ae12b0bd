"""The samples in `megatron/` are tiny random models that Megatron-Core saved, with the logits that it gave."""

import argparse
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from mpcore import dist_checkpointing as dc
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop import ArchitectureUnknown, convert, open_model
from mpcore.interop.megatron_args import read_args
from tests.harness import AWKWARD, GPT2, LLAMA, MOE
from tests.interop.helpers import assert_near, assert_same_bits, digest, our_logits, save_random, tensors_of

SAMPLES = Path(__file__).parent / "megatron"
FP32 = ["tp2", "pp2", "per_layer_keys", "v0_12_tp2", "legacy_tp2", "legacy_pp2"]
BF16 = ["v0_12_zarr_tp2_bf16", "bf16_optimizer_dp_reshardable", "bf16_optimizer_fully_reshardable"]
ITERATION, RANK_FILE = "iter_0000001", "model_optim_rng.pt"
ARGS = torch.load(SAMPLES / "v0_12_tp2" / ITERATION / "common.pt", weights_only=False)["args"]


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name) / ITERATION


def stock_load(folder):
    """Every tensor, by torch's own reader."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors, entries.keys() - tensors.keys()


def legacy_model(name, rank):
    stand_ins = [(int, "megatron.core.transformer.enums.AttnBackend")]
    with torch.serialization.safe_globals([argparse.Namespace, signal.Signals, *stand_ins]):
        return torch.load(SAMPLES / name / ITERATION / rank / RANK_FILE)["model"]


def save_rank(folder, rank, changes=None, **content):
    (folder / rank).mkdir(parents=True)
    torch.save({"args": argparse.Namespace(**vars(ARGS) | (changes or {})), **content}, folder / rank / RANK_FILE)


@pytest.mark.parametrize("name", [*FP32, *BF16, "experts"])
def test_every_sample_gives_megatrons_logits(tmp_path, name):
    expected = load_file(SAMPLES / f"{'fp32' if name in FP32 else name}.expected.safetensors")
    before, in_bf16 = digest(SAMPLES / name), name in BF16
    notes = convert(str(SAMPLES / name), str(tmp_path / "out"))
    for source in (SAMPLES / name, SAMPLES / name / ITERATION, tmp_path / "out"):
        assert_near(our_logits(source, expected["input_ids"]), expected["logits"], 0.06 if in_bf16 else 1e-5)
    values = open_model(str(tmp_path / "out")).source.values
    assert (values["step"], values["dtype"]) == (1, "bf16" if in_bf16 else "fp32")
    assert any("Only the weights came" in note for note in notes) == ("fully" not in name)
    assert any("not the data position" in note for note in notes) == ("fully" in name)
    assert not any("came" in note for note in convert(str(SAMPLES / name), str(tmp_path / "hf"), "hf"))
    assert digest(SAMPLES / name) == before


def test_named_optimizer_state_comes_along(tmp_path):
    convert(str(SAMPLES / "bf16_optimizer_fully_reshardable"), str(tmp_path / "out"))
    state, start = tensors_of(tmp_path / "out"), tensors_of(SAMPLES / "v0_12_zarr_tp2_bf16")
    assert state["optimizer.step"].item() == 1
    for key, weight in tensors_of(SAMPLES / "bf16_optimizer_dp_reshardable").items():
        assert state[key].dtype == torch.float32 and torch.equal(state[key].bfloat16(), weight)
        # The sample's one AdamW step follows from its moments only if each is in its place.
        update = (state[f"optimizer.exp_avg.{key}"] / 0.1) / (
            (state[f"optimizer.exp_avg_sq.{key}"] / 0.001).sqrt() + 1e-8
        )
        assert_near(state[key], start[key].float() * (1 - 0.01 * 0.1) - 0.01 * update, 1e-6)


@pytest.mark.parametrize(("format", "dtype"), [("hf", None), ("zarr", "bf16")])
def test_bf16_weights_are_megatrons_own_even_at_ties(tmp_path, format, dtype):
    original = SAMPLES / "bf16_optimizer_fully_reshardable"
    tensors = dc.load_plain_tensors(original / ITERATION)
    for key in (key for key in tensors if key.startswith("optimizer.state.param.")):
        tensors[key].view(torch.int32).bitwise_and_(-0x10000).bitwise_or_(0x8000)
        tensors[key.removeprefix("optimizer.state.param.")].copy_(tensors[key])  # ties go to even, as in Megatron
    dc.save(tensors, tmp_path / "in", "torch")
    shutil.copy(original / ITERATION / "metadata.json", tmp_path / "in")
    model = open_model(str(original)).config
    convert(str(tmp_path / "in"), str(tmp_path / "out"), format, dtype=dtype, model=model)
    convert(str(tmp_path / "in"), str(tmp_path / "main"), weights_only=True, model=model)
    assert_same_bits(tensors_of(tmp_path / "out"), {k: x.bfloat16() for k, x in tensors_of(tmp_path / "main").items()})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_export_holds_what_megatron_itself_wrote(tmp_path):
    convert(str(SAMPLES / "legacy_tp2"), str(tmp_path / "out"), "megatron", layout={"tp": 1})
    tensors, objects = stock_load(tmp_path / "out/release")
    theirs = dc.open_checkpoint(SAMPLES / "v0_12_tp2" / ITERATION)
    assert_same_bits(tensors, dc.load_plain_tensors(theirs))
    assert objects == theirs.values.keys()
    with torch.serialization.safe_globals([argparse.Namespace]):
        args = vars(torch.load(tmp_path / "out/release/common.pt")["args"])
    assert {key for key in args.keys() & vars(ARGS).keys() if args[key] != vars(ARGS)[key]} == {
        "tensor_model_parallel_size"
    }


@pytest.mark.parametrize(
    "settings",
    [
        AWKWARD | {"qk_norm": True, "qkv_bias": True, "rope_scaling": {"type": "linear", "factor": 2}},
        LLAMA | {"rope_scaling": {"type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}},
        GPT2 | {"max_position_embeddings": 40},
        GPT2 | {"max_position_embeddings": 40, "activation": "gelu"},
        MOE | {"moe": {"num_experts": 3, "top_k": 3, "normalize_top_k": False}},
    ],
)
def test_an_export_reads_back(tmp_path, settings):
    source = save_random(tmp_path / "in", settings, torch.bfloat16)
    convert(source, str(tmp_path / "out"), "megatron", layout={"tp": 2})
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(source))
    assert torch.equal(our_logits(tmp_path / "out"), our_logits(source))
    table = dc.load_plain_tensors(tmp_path / "out/release")["embedding.word_embeddings.weight"]
    assert len(table) == 256 and not table[settings["vocab_size"] :].any()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"attention_bias": True}, "attention_bias=True"),
        ({"activation": "gelu_tanh"}, "activation=gelu_tanh"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8}}, "rope_scaling.*yarn"),
    ],
)
def test_what_megatron_cannot_express_is_refused(tmp_path, changes, named):
    with pytest.raises(ConfigError, match=named):
        convert(save_random(tmp_path / "in", LLAMA | changes), str(tmp_path / "out"), "megatron")


def test_args_are_read_as_megatron_means_them():
    def config(**changes):
        return read_args(vars(ARGS) | changes)

    assert config(group_query_attention=False).num_query_groups == 8
    assert (config(norm_epsilon=0.1).norm_eps, config(layernorm_epsilon=0.2).norm_eps) == (0.1, 0.2)
    assert config(vocab_size=100).vocab_size == 100
    assert config(vocab_size=100, tokenizer_type="NullTokenizer").vocab_size == 128
    for changes in (
        {"qk_l2_norm": True},
        {"rotary_percent": 0.5},
        {"apply_layernorm_1p": True},
        {"window_size": (8, 0)},
    ):
        with pytest.raises(ConfigError, match=next(iter(changes))):
            config(**changes)


def test_an_export_of_experts_holds_what_megatron_itself_wrote(tmp_path):
    convert(str(SAMPLES / "experts"), str(tmp_path / "out"), "megatron", layout={"ep": 3})
    ours, theirs = dc.open_checkpoint(tmp_path / "out/release"), dc.open_checkpoint(SAMPLES / "experts" / ITERATION)
    tensors = dc.load_plain_tensors(ours)
    # The sample was saved without Transformer Engine.
    tensors["decoder.layers.mlp.linear_fc1.layer_norm_weight"] = tensors.pop("decoder.layers.pre_mlp_layernorm.weight")
    layers = ({k: x for k, x in side.items() if "decoder" in k} for side in (tensors, dc.load_plain_tensors(theirs)))
    assert_same_bits(*layers)
    assert theirs.values.keys() <= ours.values.keys()
    assert open_model(str(tmp_path / "out")).source.values["layout"] == {"tp": 1, "pp": 1, "dp": 3, "ep": 3}


def test_experts_that_route_in_another_way_or_lie_in_legacy_files_are_refused(tmp_path):
    assert read_args(vars(ARGS) | {"num_experts": 4, "moe_layer_freq": [1, 1]}).moe.num_experts == 4
    for key, value in {
        "moe_layer_freq": [0, 1],
        "moe_shared_expert_intermediate_size": 8,
        "moe_router_score_function": "sigmoid",
        "moe_router_load_balancing_type": "sinkhorn",
        "moe_expert_capacity_factor": 1.0,
    }.items():
        with pytest.raises(ConfigError, match=key):
            read_args(vars(ARGS) | {"num_experts": 4, key: value})
    model = {"decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight": torch.ones(2, 2)}
    for rank in ("mp_rank_00", "mp_rank_00_000_001"):
        save_rank(tmp_path / rank / ITERATION, rank, {"num_experts": 4}, model=model)
        with pytest.raises(CheckpointError, match="experts in Megatron's legacy format"):
            open_model(str(tmp_path / rank / ITERATION))


def test_without_args_the_architecture_comes_from_a_config(tmp_path):
    folder, config = copy_of("v0_12_tp2", tmp_path), read_args(vars(ARGS))
    torch.save({"iteration": 1}, folder / "common.pt")
    with pytest.raises(ArchitectureUnknown):
        open_model(str(folder))
    with pytest.raises(CheckpointError, match="has shape"):
        open_model(str(folder), config.model_copy(update={"num_layers": 1}))
    with pytest.raises(CheckpointError, match="differs"):
        our_logits(folder, config=config.model_copy(update={"tie_embeddings": True}))
    assert torch.equal(our_logits(folder, config=config), our_logits(SAMPLES / "tp2"))


def test_legacy_with_virtual_stages_tied_embeddings_and_transformer_engine_names(tmp_path):
    first, last = (legacy_model("legacy_pp2", f"mp_rank_00_00{stage}") for stage in range(2))
    table, norm = first.pop("embedding.word_embeddings.weight"), last.pop("decoder.final_layernorm.weight")
    layers = [{key: x for key, x in model.items() if "layers" in key and x is not None} for model in (first, last)]
    layers += [{key: -x for key, x in layer.items()} for layer in layers]
    layers[1] = {key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"): x for key, x in layers[1].items()}
    # As in the distributed optimizer, these are views of one buffer; this one is not even row-major.
    layers[0]["embedding.word_embeddings.weight"] = torch.cat([table, table], 1).T.contiguous().T[:, 32:]
    layers[3] |= {"decoder.final_layernorm.weight": norm, "output_layer.weight": table}
    changes = {"num_layers": 4, "untie_embeddings_and_output_weights": False}
    for stage in range(2):
        save_rank(tmp_path, f"mp_rank_00_00{stage}", changes, model0=layers[stage], model1=layers[stage + 2])

    expected = tensors_of(SAMPLES / "tp2")
    del expected["output.weight"]
    expected |= {f"layers.{int(key[7]) + 2}{key[8:]}": -x for key, x in expected.items() if key.startswith("layers.")}
    assert_same_bits(tensors_of(tmp_path), expected)


def test_nothing_that_a_pickle_names_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for rank in ("mp_rank_00", "mp_rank_01"):
        save_rank(tmp_path / "in", rank, {"hook": MakesAFolder()}, model=legacy_model("legacy_tp2", rank))
    assert_same_bits(tensors_of(tmp_path / "in"), tensors_of(SAMPLES / "tp2"))
    assert not (tmp_path / "ran").exists()


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        ("tp2", "metadata.json", Path.unlink, "missing or incomplete"),
        ("tp2", "../latest_checkpointed_iteration.txt", lambda path: path.write_text("../x"), "not an iteration"),
        ("tp2", ".metadata", cut_short, r"\.metadata is damaged"),
        ("tp2", "__1_0.distcp", cut_short, r"__1_0\.distcp"),
        ("v0_12_tp2", "common.pt", cut_short, r"common\.pt is damaged"),
        ("v0_12_zarr_tp2_bf16", "output_layer.weight/1.0", Path.unlink, "lacks some of its 2 chunks"),
        ("v0_12_zarr_tp2_bf16", "output_layer.weight/1.0", cut_short, "size of a chunk"),
        ("legacy_tp2", f"mp_rank_01/{RANK_FILE}", cut_short, "mp_rank_01.* is damaged"),
        ("legacy_tp2", "mp_rank_00", shutil.rmtree, "1 of the 2 mp_rank folders"),
        ("legacy_tp2", "mp_rank_01", shutil.rmtree, "has shape"),
        ("legacy_pp2", "mp_rank_00_001", shutil.rmtree, r"lacks decoder\.layers\.1"),
    ],
)
def test_damage_is_named_and_nothing_is_written(tmp_path, name, file, damage, message):
    folder = copy_of(name, tmp_path)
    damage(folder / file)
    with pytest.raises(CheckpointError, match=message):
        convert(str(folder.parent), str(tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [folder.parent]
