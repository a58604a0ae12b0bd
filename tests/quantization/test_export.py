import errno
import json
import math
import os
from itertools import product
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpcore import dist_checkpointing as dc
from mpcore.cli import main
from mpcore.config import Config
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop import convert, open_model
from mpcore.quantization import CalibrationError, Quantizer, Scheme, export_fp8, quantize
from tests.harness import GPT2
from tests.interop.helpers import assert_same_bits, load_in_transformers, save_random, their_logits
from tests.interop.test_huggingface import stored_weights
from tests.quantization.helpers import DENSE, EXPERTS, TEXT, assert_most_rows_match, calibrated, load, save

STATIC = Scheme(weights="tensor", inputs="static")
QWEN3_MOE = EXPERTS | {"qk_norm": True, "tie_embeddings": False}
BYTES = {"vocab_size": 256}
SCHEMES = [Scheme(weights=w, inputs=i) for w, i in product(("channel", "tensor"), ("dynamic", "static"))]


def export(name, destination, scheme, text=TEXT, dtype=torch.float32, **layout):
    """One process runs on the CPU, as transformers does here."""
    quantizer = calibrated(load(name, dtype, **layout or {"device": "cpu"}), scheme, text)
    export_fp8(open_model(name), quantizer, str(destination))
    return quantizer


def settings_for(folder, source, **train):
    train = {"init_from": source, "seq_length": 15, "global_batch_size": 4, "eval_samples": 3} | train
    model = open_model(source).config.model_dump(mode="json")
    return {"output_dir": str(folder / "run"), "model": model, "train": train, "data": {"train": "demo"}}


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [*product([DENSE], SCHEMES), (EXPERTS, SCHEMES[0]), (EXPERTS, SCHEMES[2]), (QWEN3_MOE, SCHEMES[0])],
)
def test_transformers_uses_every_key_and_gives_the_simulated_logits(tmp_path, settings, scheme):
    quantizer = export(save_random(tmp_path / "in", settings), tmp_path / "out", scheme)
    exact = quantizer.model(TEXT)
    quantizer.round_weights()
    with quantizer.rounding_inputs(experts=False):
        simulated = quantizer.model(TEXT)
    assert_most_rows_match(their_logits(tmp_path / "out", TEXT), simulated)
    assert 1e-2 < (simulated - exact).norm() / exact.norm() < 0.3


def test_of_static_experts_transformers_leaves_only_the_input_scales_unused(tmp_path):
    quantizer = export(save_random(tmp_path / "in", EXPERTS), tmp_path / "out", STATIC)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", experts_implementation="eager", output_loading_info=True
    )
    assert all(".experts." in key and key.endswith(".input_scale") for key in report.pop("unexpected_keys"))
    assert not any(report.values())
    quantizer.round_weights()
    with quantizer.rounding_inputs(experts=False):
        assert_most_rows_match(theirs(TEXT).logits, quantizer.model(TEXT))


def test_experts_in_a_scheme_that_vllm_refuses_are_reported(tmp_path):
    source = save_random(tmp_path / "in", EXPERTS | {"num_layers": 1})
    for scheme, refused in zip(SCHEMES, [False, True, True, False], strict=True):
        notes = export_fp8(open_model(source), calibrated(load(source), scheme), str(tmp_path / str(scheme)))
        assert any("vLLM cannot load" in note for note in notes) == refused


def test_each_experts_inputs_are_simulated_with_its_own_exported_scale(tmp_path):
    quantizer = export(save_random(tmp_path / "in", EXPERTS), tmp_path / "out", STATIC)
    stored, down, seen = stored_weights(tmp_path / "out"), quantizer.model.layers["1"].mlp.down, []
    down.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].split(arguments[1].sizes)))
    down.register_forward_hook(lambda _, arguments, out: seen.append(arguments[0].split(arguments[1].sizes)))
    with quantizer.rounding_inputs():
        quantizer.model(TEXT)
    for expert, (exact, simulated) in enumerate(zip(*seen, strict=True)):
        scale = stored[f"model.layers.1.block_sparse_moe.experts.{expert}.w2.input_scale"]
        assert torch.equal(simulated, (exact / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize("scheme", [Scheme(), STATIC], ids=str)
def test_the_codes_and_scales_follow_from_the_bf16_weights(tmp_path, scheme, monkeypatch):
    weights = dc.load_plain_tensors(save_random(tmp_path / "random", DENSE))
    weights["layers.1.mlp.down.weight"].zero_()
    source = save(tmp_path / "in", DENSE, weights)
    convert(source, str(tmp_path / "bf16"), "hf", dtype="bf16")
    monkeypatch.setattr("mpcore.interop.safetensors._PIECE_BYTES", 32)  # less than a row
    export(source, tmp_path / "out", scheme, dtype=torch.bfloat16)
    stored = stored_weights(tmp_path / "out")
    for key, weight in stored_weights(tmp_path / "bf16").items():
        if not key.endswith("_proj.weight"):
            assert_same_bits({key: stored[key]}, {key: weight})
            continue
        scale, weight = stored[f"{key}_scale"], weight.float()
        assert_same_bits({key: stored[key]}, {key: (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)})
        assert (scale > 0).all() and (key.replace(".weight", ".input_scale") in stored) == (scheme == STATIC)
        if weight.any() and scheme.weights == "channel":
            assert torch.equal(scale, weight.abs().amax(1, keepdim=True) / 448)
    for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]) if scheme == STATIC else ():
        for kind in ("weight", "input"):
            assert len({stored[f"model.layers.0.{name}_proj.{kind}_scale"].item() for name in fused}) == 1


def test_idle_experts_and_idle_ranks_still_give_a_complete_export(tmp_path, ranks):
    """Tokens below 65 go to expert 0 and the rest to expert 1, which so is idle on the first of its two replicas."""
    settings = EXPERTS | {"moe": {"num_experts": 4, "top_k": 1, "normalize_top_k": True}}
    weights = dc.load_plain_tensors(save_random(tmp_path / "random", settings))
    weights["embedding.weight"][:, 0] = torch.where(torch.arange(131) < 65, -50, 50)
    for layer in range(2):
        weights[f"layers.{layer}.mlp_norm.weight"][0] = 1
        weights[f"layers.{layer}.mlp.router.weight"].zero_()[:2, 0] = torch.tensor([-1, 1])
    source, text = save(tmp_path / "in", settings, weights), torch.cat([TEXT[:2] % 65, TEXT[:2] % 65 + 65])

    def on_ranks():
        with mock.patch("mpcore.interop.safetensors.SHARD_BYTES", 15_000):  # several files, from several ranks
            return export(source, tmp_path / "out", STATIC, text, ep=2).expert_tokens()

    assert ranks(4, on_ranks) == [[[26, 26, 0, 0]] * 2] * 4
    export(source, tmp_path / "alone", STATIC, text)
    stored, alone = stored_weights(tmp_path / "out"), load_file(tmp_path / "alone/model.safetensors")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 4
    assert_same_bits(*({k: x for k, x in files.items() if "input_scale" not in k} for files in (stored, alone)))
    for layer, part in product(range(2), ("w1", "w2", "w3")):
        names = [f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{part}" for expert in range(4)]
        inputs = [stored[f"{name}.input_scale"].item() for name in names]
        assert inputs == pytest.approx([alone[f"{name}.input_scale"].item() for name in names], rel=1e-5)
        assert inputs[0] != inputs[1] and inputs[2] == inputs[3] == max(inputs[:2])
        assert len({stored[f"{name}.weight_scale"].item() for name in names}) == 4


def test_a_full_disk_on_one_rank_fails_on_all_and_leaves_nothing(tmp_path, ranks):
    source = save_random(tmp_path / "in", DENSE)

    def on_ranks():
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if torch.distributed.get_rank() else None
        with (
            mock.patch("mpcore.interop.safetensors.SHARD_BYTES", 15_000),
            mock.patch("mpcore.interop.safetensors._write_at", side_effect=full),
            pytest.raises(CheckpointError, match=r"rank 1.*No space left"),
        ):
            export(source, tmp_path / "out", STATIC, tp=2)

    ranks(2, on_ranks)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_the_library_call_reports_the_same_under_any_layout(tmp_path, ranks):
    source = save_random(
        tmp_path / "in", EXPERTS | BYTES | {"moe": {"num_experts": 32, "top_k": 1, "normalize_top_k": True}}
    )
    settings = settings_for(tmp_path, source, precision="fp32")
    alone = quantize(Config.parse(settings), str(tmp_path / "alone"), STATIC, samples=5)
    config = Config.parse(settings | {"parallel": {"tp": 2, "ep": 2, "shard_parameters": True}})
    for report in ranks(4, quantize, config, str(tmp_path / "out"), STATIC, samples=5):
        assert (report.expert_tokens, report.calibration_tokens) == (alone.expert_tokens, 75)
        assert report.perplexity_before == pytest.approx(alone.perplexity_before, rel=1e-5)
        assert report.perplexity_after == pytest.approx(alone.perplexity_after, rel=1e-3)
    assert [sum(counts) for counts in alone.expert_tokens] == [75, 75] and not alone.held_out
    idle = json.loads((tmp_path / "out/quantization_report.json").read_text())["idle_experts"]
    assert len(idle) == sum(counts.count(0) for counts in alone.expert_tokens) > 0 and ", ".join(idle) in str(alone)


def test_the_command_measures_what_evaluate_does_and_runs_an_fp8_config_in_bf16(tmp_path, capsys):
    settings = settings_for(tmp_path, save_random(tmp_path / "in", DENSE | BYTES))
    (tmp_path / "run.yaml").write_text(json.dumps(settings | {"data": {"train": "demo", "valid": "demo"}}))
    options = ["--output", str(tmp_path / "out"), "--samples", "2", "--inputs", "static", "train.precision=fp8"]
    for arguments in (["evaluate"], ["quantize", *options]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*arguments, "--config", str(tmp_path / "run.yaml")])
    output, report = capsys.readouterr().out, json.loads((tmp_path / "out/quantization_report.json").read_text())
    before, after = report["perplexity_before"], report["perplexity_after"]
    assert f"perplexity {before:.4f}" in output and f"data.valid: {before:.4f} before, {after:.4f} in FP8" in output
    assert before != after and math.isclose(before, after, rel_tol=0.1)
    assert load_in_transformers(tmp_path / "out").model.layers[0].mlp.up_proj.input_scale > 0
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_what_cannot_be_exported_is_refused(tmp_path):
    def attempt(source, output=tmp_path / "out", **train):
        quantize(Config.parse(settings_for(tmp_path, source, **train)), str(output), samples=1)

    dense = save_random(tmp_path / "dense", DENSE | BYTES)
    with pytest.raises(ConfigError, match="GPT2LMHeadModel, whose layers are not Linear"):
        attempt(save_random(tmp_path / "gpt2", GPT2 | BYTES))
    with pytest.raises(CheckpointError, match="already exists"):
        attempt(dense, output=tmp_path)
    with pytest.raises(CheckpointError, match="inside the source"), mock.patch.object(Quantizer, "calibrating") as run:
        attempt(dense, output=f"{dense}/fp8")
    assert not run.called
    with pytest.raises(ConfigError, match="no weights"):
        attempt(dense, init_from=None)
    weights = dc.load_plain_tensors(dense) | {"final_norm.weight": torch.full((35,), torch.nan)}
    with pytest.raises(CalibrationError, match="loss is not finite"):
        attempt(save(tmp_path / "nan", DENSE | BYTES, weights))
    with pytest.raises(CheckpointError, match="not the weights that were calibrated"):
        export_fp8(open_model(dense), Quantizer(load(dense)), str(tmp_path / "out"))
    assert not list(tmp_path.glob("out*"))
