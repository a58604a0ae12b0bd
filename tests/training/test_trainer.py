import errno
import re
import shutil
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from mpcore import Trainer
from mpcore import dist_checkpointing as dc
from mpcore.data import Loader
from mpcore.data.indexed import write_index
from mpcore.errors import CheckpointError, ConfigError, DataError, DivergedError, JobError
from mpcore.training import commands
from mpcore.training.evaluation import validate
from mpcore.training.run_folder import RunFolder
from mpcore.training.watchdog import Heartbeat
from tests.data.helpers import write_source
from tests.training.runs import config_for, metrics, train

RESULTS = ("step", "loss", "grad_norm", "lr", "tokens", "valid_loss")


pytestmark = pytest.mark.usefixtures("deterministic")  # which also undoes the trainer's own setting


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, "model.dropout=0.3")
    return folder


def stored(folder, step):
    return dc.load_plain_tensors(folder / f"checkpoints/step_{step:08d}")


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [(1, ["checkpoint.format=torch"]), (8, ["parallel.tp=2", "parallel.pp=2", "train.precision=bf16"])],
)
def test_3_plus_3_steps_are_bit_identical_to_6(ranks, tmp_path, world_size, layout):
    settings = [*layout, "model.dropout=0.3", "model.tie_embeddings=true"]
    ranks(world_size, train, tmp_path / "whole", *settings)
    ranks(world_size, train, tmp_path / "broken", *settings, "train.steps=3")
    assert ranks(world_size, train, tmp_path / "broken", *settings) == [6] * world_size
    assert metrics(tmp_path / "broken", *RESULTS) == metrics(tmp_path / "whole", *RESULTS)
    torch.testing.assert_close(stored(tmp_path / "broken", 6), stored(tmp_path / "whole", 6), rtol=0, atol=0)


def test_a_run_that_changes_its_layout_at_every_resume_matches(ranks, tmp_path, finished):
    hops = [
        (4, "parallel.tp=2"),
        (6, "parallel.pp=2"),
        (2, "parallel={pp: 2, virtual_stages: 2}"),
        (1, "parallel.tp=1"),
    ]
    for steps, (world_size, layout) in zip((1, 3, 5, 6), hops, strict=True):
        ranks(world_size, train, tmp_path, layout, "model.dropout=0.3", f"train.steps={steps}")
    for ours, theirs in zip(metrics(tmp_path), metrics(finished, *RESULTS), strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-5)
    torch.testing.assert_close(stored(tmp_path, 6), stored(finished, 6), rtol=1e-5, atol=1e-6)


def test_the_runs_files(finished):
    assert config_for(finished, "model.dropout=0.3") == config_for(finished).parse(
        dc.open_checkpoint(finished / "checkpoints/step_00000006").values["config"]
    )
    lines = metrics(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["tokens"] for line in lines] == [75 * step for step in range(1, 7)]
    assert [line["step"] for line in lines if "valid_loss" in line] == [3, 6]
    assert all(line[name] > 0 for line in lines for name in ("step_time_s", "tokens_per_s", "peak_memory_bytes", "mfu"))
    assert sorted(path.name for path in finished.iterdir()) == ["checkpoints", "config.yaml", "metrics.jsonl"]


def test_a_damaged_checkpoint_is_passed_over_and_each_step_is_logged_once(finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    chunk = max(
        (folder / "checkpoints/step_00000006/embedding.weight").rglob("*"),
        key=lambda p: p.is_file() and p.stat().st_size,
    )
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(folder, "model.dropout=0.3")
    assert "Resuming after step 3" in capsys.readouterr().out
    assert metrics(folder, *RESULTS) == metrics(finished, *RESULTS)


def test_a_new_peak_rate_is_used_logged_and_listed(finished, tmp_path, capsys):
    start = f"train.resume_from={finished}/checkpoints/step_00000003"
    train(tmp_path / "double", start, "model.dropout=0.3", "optimizer.lr=6e-3", "train.steps=4")
    assert "optimizer.lr: 0.003 -> 0.006" in capsys.readouterr().out
    train(tmp_path / "same", start, "model.dropout=0.3", "train.steps=4")
    assert metrics(tmp_path / "same", "step", "loss", "lr") == metrics(finished, "step", "loss", "lr")[3:4]
    assert metrics(tmp_path / "double", "lr") == [{"lr": 6e-3}]
    before, same, double = (
        weights["output.weight"]
        for weights in (stored(finished, 3), stored(tmp_path / "same", 4), stored(tmp_path / "double", 4))
    )
    torch.testing.assert_close(double - before, 2 * (same - before), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ("model.num_layers=2", ConfigError, "model.num_layers: 3 -> 2"),
        ("model.rope_theta=5000", ConfigError, "model.rope_theta: 10000.0 -> 5000.0"),
        ("train.resume_from=elsewhere", ConfigError, "Use a new output_dir"),
        ("train.seed=1", DataError, "seed"),
        ("train.seq_length=16", DataError, "seq_length"),
    ],
)
def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(finished, override, error, message):
    before = [(finished / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")]
    with pytest.raises(error, match=re.escape(message)):
        train(finished, "train.steps=9", override)
    assert [(finished / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")] == before


def test_a_bad_start_is_an_error_and_never_random_weights(finished, tmp_path):
    with pytest.raises(CheckpointError, match="typo"):
        train(tmp_path / "run", f"train.init_from={tmp_path}/typo")
    values = dict(dc.open_checkpoint(dc.find_latest(finished)).values)
    weights = {key: value for key, value in stored(finished, 6).items() if not key.startswith("optimizer")}
    dc.save(weights | {key: values[key] for key in ("config", "dtype", "step")}, tmp_path / "weights")
    with pytest.raises(CheckpointError, match="no optimizer state"):
        train(tmp_path / "run", f"train.resume_from={tmp_path}/weights")
    del weights["layers.1.mlp.up.weight"]
    dc.save(weights | {key: values[key] for key in ("config", "dtype", "step")}, tmp_path / "lacking")
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up\.weight"):
        train(tmp_path / "run", f"train.init_from={tmp_path}/lacking")


@pytest.mark.parametrize(("world_size", "layout"), [(3, "parallel.tp=3"), (4, "parallel.pp=2")])
def test_a_hugging_face_llama_starts_from_the_loss_that_transformers_gives(ranks, tmp_path, world_size, layout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=3, vocab_size=257, initializer_range=0.2, **sizes)
    theirs = transformers.LlamaForCausalLM(config)
    theirs.save_pretrained(tmp_path / "llama")
    settings = ["model=null", f"train.init_from={tmp_path}/llama", "train.steps=1", "optimizer.lr=0"]
    ranks(world_size, train, tmp_path / "run", layout, *settings)

    def their_loss(blend, samples):
        batch = next(Loader(blend, samples, dp_rank=0, dp_size=1))
        logits = theirs(torch.from_numpy(batch.tokens)).logits
        return F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.labels).flatten()).item()

    shutil.rmtree(tmp_path / "llama")  # the run's own checkpoint now gives the architecture
    trainer = Trainer(config_for(tmp_path / "run", *settings))
    expected = {"loss": their_loss(trainer.data, 5), "valid_loss": their_loss(trainer.inputs.valid["demo"][1], 7)}
    assert metrics(tmp_path / "run", *expected) == [pytest.approx(expected, rel=1e-5)]


def test_non_finite_steps_are_reported_and_a_run_of_them_stops_the_job(tmp_path, capsys):
    trainer = Trainer(config_for(tmp_path, "train.max_skipped_steps=2"))
    weight = trainer.model.final_norm.weight
    weight.register_hook(lambda gradient: gradient * torch.nan if trainer.step in (2, 4, 5) else gradient)
    with pytest.raises(DivergedError, match="2 steps in a row, up to step 5"):
        trainer.train()
    assert "Step 2 was skipped" in capsys.readouterr().out
    assert [line["grad_norm"] is None for line in metrics(tmp_path)] == [False, True, False, True, True]
    assert stored(tmp_path, 3)["optimizer.step"] == 2


def test_the_time_limit_saves_and_stops(tmp_path):
    assert train(tmp_path, "train.time_limit_s=0.001") == 1
    assert dc.find_latest(tmp_path).endswith("step_00000001")


def test_every_0_saves_nothing_and_says_so(tmp_path, capsys):
    train(tmp_path, "checkpoint.every=0", "train.steps=1")
    assert "nothing will be saved" in capsys.readouterr().out
    assert not (tmp_path / "checkpoints").exists()


def test_a_start_without_the_checkpoints_keeps_the_old_metrics(finished, tmp_path):
    shutil.copy(finished / "metrics.jsonl", tmp_path)
    train(tmp_path, "train.steps=1")
    assert (tmp_path / "metrics.1.jsonl").read_bytes() == (finished / "metrics.jsonl").read_bytes()
    assert metrics(tmp_path, "step") == [{"step": 1}]


def test_evaluation_needs_neither_the_training_data_nor_its_length(finished, capsys):
    assert commands.evaluate(config_for(finished, "data.train=/gone", "train.seq_length=20"), 1) == 0
    assert "perplexity" in capsys.readouterr().out


def test_a_second_job_on_one_folder_is_refused(tmp_path):
    first = RunFolder(str(tmp_path))
    with pytest.raises(JobError, match="another job"):
        train(tmp_path)
    first.close()
    assert train(tmp_path, "train.steps=1") == 1


def test_a_second_job_is_refused_before_it_builds_a_model_but_a_restart_waits(tmp_path, monkeypatch):
    first = RunFolder(str(tmp_path))
    with pytest.raises(JobError, match="another job"):
        Trainer(config_for(tmp_path))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    threading.Timer(0.3, first.close).start()
    assert train(tmp_path, "train.steps=1") == 1


def test_a_full_disk_under_the_metrics_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with closing(RunFolder(str(tmp_path))) as folder, pytest.raises(JobError, match=r"output_dir .* No space left"):
        folder.append({"step": 1}, durable=True)


def test_experts_and_document_masks_match_across_layouts_and_a_resume(ranks, tmp_path):
    tokens = write_source(tmp_path / "tokens", range(250))
    with Path(f"{tokens}.idx").open("wb") as index:
        write_index(index, np.dtype("<i4"), np.full(50, 5), np.ones(50, bool))
    settings = ["model.moe={num_experts: 4, top_k: 2}", f"data.train={tokens}", "train.seq_length=16", "train.steps=2"]
    train(tmp_path / "unmasked", *settings)
    settings.append("data.document_mask=true")
    train(tmp_path / "one", *settings)
    ranks(4, train, tmp_path / "many", *settings, "parallel={cp: 2, ep: 2}", "train.steps=1")
    layout = dc.open_checkpoint(dc.find_latest(tmp_path / "many")).values["layout"]
    assert layout == {"tp": 1, "pp": 1, "dp": 2, "cp": 2, "ep": 2}
    ranks(2, train, tmp_path / "many", *settings, "parallel=auto")
    names = ("loss", "grad_norm", "aux_loss", "max_expert_load", "min_expert_load")
    for ours, theirs in zip(metrics(tmp_path / "many"), metrics(tmp_path / "one"), strict=True):
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-5)
    assert metrics(tmp_path / "one", "loss")[0] != metrics(tmp_path / "unmasked", "loss")[0]


def test_a_run_resumes_across_every_axis_and_evaluates_to_what_it_logged(ranks, tmp_path):
    settings = ["model.moe.num_experts=4", "data.document_mask=true", "train.seq_length=16", "train.eval_every=1"]
    hops = [
        ["parallel={pp: 2, ep: 2, schedule: zero_bubble, shard_parameters: true}", "optimizer.offload=true"],
        ["parallel={tp: 2, cp: 2, shard_parameters: true}", "checkpoint.format=torch"],
        ["parallel={ep: 2, shard_group_size: 2}", "train.recompute=full"],
    ]
    train(tmp_path / "one", *settings, "train.steps=3")
    for steps, hop in enumerate(hops, 1):
        ranks(4, train, tmp_path / "many", *settings, *hop, f"train.steps={steps}")
    for ours, theirs in zip(metrics(tmp_path / "many", *RESULTS), metrics(tmp_path / "one", *RESULTS), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    torch.testing.assert_close(stored(tmp_path / "many", 3), stored(tmp_path / "one", 3), rtol=1e-5, atol=1e-6)

    def evaluated(config):
        config, inputs, model = commands.load_for_inference(config, Heartbeat())
        return validate(model, inputs.valid, config.train).loss

    in_fp8 = [*settings, *hops[0], "train.precision=fp8", "train.steps=4"]
    ranks(4, train, tmp_path / "many", *in_fp8)
    logged = metrics(tmp_path / "many")[-1]["valid_loss"]
    assert ranks(4, evaluated, config_for(tmp_path / "many", *in_fp8)) == pytest.approx([logged] * 4, rel=1e-6)


def test_a_run_without_a_planned_end_starts(tmp_path):
    assert train(tmp_path, "train.steps=1e15", "train.time_limit_s=0.001") == 1


def test_a_failed_background_save_stops_the_run_before_the_next_one(tmp_path):
    trainer = Trainer(config_for(tmp_path, "train.steps=3000", "checkpoint.every=1000", "train.eval_every=0"))

    def jump_to_the_save_and_block_it(*_):
        if trainer.step == 1:
            trainer.step = 999
            (tmp_path / "checkpoints").mkdir(exist_ok=True)
            (tmp_path / "checkpoints/step_00001000").touch()

    trainer.model.register_forward_hook(jump_to_the_save_and_block_it)
    with pytest.raises(CheckpointError, match="step_00001000"):
        trainer.train()
    assert trainer.step < 2000
