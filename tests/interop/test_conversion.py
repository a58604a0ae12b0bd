import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpcore import GPT, ModelConfig, ParallelState
from mpcore import dist_checkpointing as dc
from mpcore.cli import main
from mpcore.config import Config, ParallelConfig
from mpcore.data import load_tokenizer
from mpcore.errors import CheckpointError, ConfigError
from mpcore.interop import ArchitectureUnknown, convert, open_model
from mpcore.interop.architecture import weight_shapes
from mpcore.optimizer.layout import Entry, plan_buckets
from mpcore.parallel.flat import boxes_of_range
from mpcore.training.trainer import Trainer
from tests.dist_checkpointing.test_object_store import server, url  # noqa: F401
from tests.harness import AWKWARD, LLAMA, assemble, boxes
from tests.interop.helpers import assert_same_bits, digest, save_random, save_transformers, tensors_of
from tests.interop.test_generation import generate
from tests.interop.test_megatron import SAMPLES

MODEL = AWKWARD | {"num_layers": 2, "vocab_size": 259, "dropout": 0.1}
TRAIN = {"seq_length": 16, "global_batch_size": 4, "micro_batch_size": 2, "precision": "bf16"}


def train(output_dir, steps, model=MODEL, parallel=None, **settings):
    """Returns the live weights at the end."""
    trainer = Trainer(
        Config.parse(
            {
                "output_dir": str(output_dir),
                "model": model,
                "parallel": parallel,
                "train": TRAIN | {"steps": steps} | settings,
                "optimizer": {"lr": 1e-2, "warmup_steps": 1, "decay_steps": 10},
                "data": {"train": "demo"},
            }
        )
    )
    trainer.train()
    return boxes(trainer.model.sharded_state_dict())


def history(output_dir):
    lines = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line["grad_norm"]) for line in lines]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, steps=2)
    return str(folder)


def test_a_converted_training_checkpoint_resumes_as_the_original_does(tmp_path, run, ranks):
    before = digest(run)
    convert(run, str(tmp_path / "zarr"), layout={"tp": 4, "pp": 2, "dp": 3})
    convert(str(tmp_path / "zarr"), str(tmp_path / "torch"), "torch", layout={"tp": 2})
    assert digest(run) == before
    original, converted = open_model(run), open_model(str(tmp_path / "torch"))
    assert converted.source.values == original.source.values | {"layout": {"tp": 2, "pp": 1, "dp": 1}}
    assert (converted.format, converted.tokenizer.name) == ("torch", "bytes")
    assert_same_bits(tensors_of(tmp_path / "torch"), tensors_of(run))

    for name, source in (("a", run), ("b", str(tmp_path / "torch"))):
        ranks(2, train, tmp_path / name, 4, parallel={"tp": 2}, resume_from=source)
    assert history(tmp_path / "a") == history(tmp_path / "b") and history(tmp_path / "a")[0][0] == 3
    assert_same_bits(tensors_of(tmp_path / "b"), tensors_of(tmp_path / "a"))


@pytest.mark.parametrize(("format", "dtype"), [("hf", None), ("megatron", None), ("zarr", "bf16")])
def test_exported_bf16_weights_are_the_live_ones_even_at_ties(tmp_path, run, format, dtype):
    stored = open_model(run)
    main = {key: x for key, x in tensors_of(run).items() if not key.startswith("optimizer.")}
    for weight in main.values():
        weight.view(torch.int32)[::2].bitwise_and_(-0x10000).bitwise_or_(0x8000)
    dc.save({**main, "config": stored.source.values["config"]}, tmp_path / "ties")
    settings = {"output_dir": str(tmp_path / "run"), "model": MODEL, "data": {"train": "demo"}}
    settings |= {"train": TRAIN | {"steps": 1, "init_from": str(tmp_path / "ties")}, "optimizer": {"lr": 0}}
    trainer = Trainer(Config.parse(settings))
    trainer.train()
    live = assemble([boxes(trainer.model.sharded_state_dict())])

    notes = convert(str(tmp_path / "run"), str(tmp_path / "out"), format, dtype=dtype)
    assert_same_bits(tensors_of(tmp_path / "out"), live)
    assert not any(torch.equal(live[key], weight.bfloat16()) for key, weight in main.items())
    assert any("weights only" in note for note in notes)


def test_weights_only_keeps_fp32_and_drops_what_a_resume_needs(tmp_path, run):
    weights = {key: x for key, x in tensors_of(run).items() if not key.startswith("optimizer.")}
    assert convert(run, str(tmp_path / "weights"), weights_only=True) == []
    assert_same_bits(tensors_of(tmp_path / "weights"), weights)
    assert "data" not in open_model(str(tmp_path / "weights")).source.values
    convert(run, str(tmp_path / "hf"), "hf", dtype="fp32")
    assert torch.equal(load_file(tmp_path / "hf/model.safetensors")["model.norm.weight"], weights["final_norm.weight"])


def test_the_bytes_tokenizer_goes_to_transformers_and_comes_back(tmp_path, run):
    convert(run, str(tmp_path / "hf"), "hf")
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"), "".join(map(chr, range(2100))) + "🙂 ."
    assert theirs(text).input_ids == list(text.encode()) and (theirs.eos_token_id, len(theirs)) == (255, 256)
    assert theirs.decode(list(text.encode())) == text
    assert open_model(str(tmp_path / "hf")).tokenizer.name == load_tokenizer(str(tmp_path / "hf")).name == "bytes"


@pytest.mark.parametrize("source", ["hf", "legacy_tp2", "v0_12_zarr_tp2_bf16", "bf16_optimizer_fully_reshardable"])
def test_ranks_read_their_shards_of_any_format(tmp_path, ranks, source):
    name = save_transformers(tmp_path, "gpt2") if source == "hf" else str(SAMPLES / source)

    def load():
        stored = open_model(name)
        shards = GPT(stored.config, ParallelState.create(tp=2), initialize=False).sharded_state_dict()
        dc.load(shards, stored.source)
        return boxes(shards)

    expected = {key: x.float() for key, x in tensors_of(name).items() if not key.startswith("optimizer.")}
    assert_same_bits(assemble(ranks(2, load)), expected)


@pytest.mark.parametrize("format", ["zarr", "torch"])
def test_after_a_conversion_each_rank_reads_about_its_own_share(tmp_path, format):
    settings = LLAMA | {"num_layers": 1, "hidden_size": 1024, "ffn_hidden_size": 2048}
    convert(save_random(tmp_path / "in", settings), str(tmp_path / "out"), format, layout={"tp": 4})
    state = ParallelState.unconnected(ParallelConfig(tp=4), 4, 1, torch.device("cpu"))
    shards = GPT(ModelConfig(**settings), state, initialize=False).sharded_state_dict()

    def shares_read(name):
        source, before = open_model(str(tmp_path / name)).source, psutil.Process().io_counters().read_chars
        dc.load(shards, source)
        return (psutil.Process().io_counters().read_chars - before) / sum(s.data.nbytes for s in shards.values())

    assert shares_read("in") > 1.7 and shares_read("out") < 1.1


@pytest.mark.parametrize("format", ["zarr", "torch"])
def test_a_data_parallel_rank_reads_about_its_own_share(tmp_path, format):
    settings, dp = LLAMA | {"num_layers": 1, "hidden_size": 1024, "ffn_hidden_size": 4096}, 3
    convert(save_random(tmp_path / "in", settings), str(tmp_path / "out"), format, layout={"dp": dp})
    stored = open_model(str(tmp_path / "out"))
    weights, shards = list(weight_shapes(stored.config).items()), []
    buckets = plan_buckets([Entry(math.prod(shape), len(shape) < 2, False) for _, shape in weights], dp, 8 << 20)
    for bucket in buckets:
        for index, start in bucket.starts.items():
            (key, shape), low, high = weights[index], bucket.size // dp - start, 2 * bucket.size // dp - start
            own = boxes_of_range(shape, max(low, 0), min(high, math.prod(shape)))
            shards += [dc.ShardedTensor(key, torch.empty(box.shape), shape, box.offset) for box in own]
    before = psutil.Process().io_counters().read_chars
    dc.load(shards, stored.source)
    extra = psutil.Process().io_counters().read_chars - before - sum(shard.data.nbytes for shard in shards)
    assert 0 <= extra < len(buckets) << 20  # two checksummed blocks at each end of a rank's range


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": {"tp": 3}}, "Sizes that work: 1, 2, 4"),
        ({"layout": {"ep": 2}}, "splits experts, and this model has none"),
        ({"layout": {"pp": 5}}, "would leave stages empty"),
        ({"layout": {"dp": 0}}, "dp must be at least 1"),
        ({"layout": {"tp": 2}, "format": "hf"}, "no parallel layout"),
        ({"format": "onnx"}, "not one of zarr, torch, hf, megatron"),
        ({"dtype": "fp8"}, "not one of bf16, fp32"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(tmp_path, run, options, message):
    with pytest.raises(ConfigError, match=message):
        convert(run, str(tmp_path / "out"), **options)
    assert not list(tmp_path.iterdir())


def test_a_destination_that_exists_or_cannot_take_the_model_is_refused(tmp_path, run, monkeypatch):
    (tmp_path / "file").touch()
    for taken in (run, tmp_path, tmp_path / "file"):
        with pytest.raises(CheckpointError, match="already exists"):
            convert(run, str(taken))
    with pytest.raises(CheckpointError, match="cannot write"):
        convert(run, str(tmp_path / "file/out"))
    with pytest.raises(CheckpointError, match="inside the source"):
        convert(run, f"{open_model(run).path}/out")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    with pytest.raises(CheckpointError, match="are free"):
        convert(run, str(tmp_path / "out"))


@pytest.mark.parametrize("format", ["zarr", "torch", "hf", "megatron"])
def test_the_destination_appears_whole_or_not_at_all(tmp_path, run, format):
    destination, progress = tmp_path / "out", []

    def fail_part_way(done, total):
        progress.append(done)
        if len(progress) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(CheckpointError, match="No space left"):
        convert(run, str(destination), format, on_progress=fail_part_way)
    assert not list(tmp_path.iterdir())

    seen = []
    convert(run, str(destination), format, on_progress=lambda *counts: seen.append((*counts, destination.exists())))
    done, totals, existed = zip(*seen, strict=True)
    assert {sum(done)} == set(totals) and not any(existed)
    assert list(tmp_path.iterdir()) == [destination]


def test_own_checkpoints_are_checked_against_the_architecture(tmp_path, run):
    config, tensors = open_model(run).config, tensors_of(run)
    dc.save(tensors, tmp_path / "bare")
    with pytest.raises(ArchitectureUnknown):
        open_model(str(tmp_path / "bare"))
    assert convert(str(tmp_path / "bare"), str(tmp_path / "described"), model=config) == []
    assert open_model(str(tmp_path / "described")).config.model_dump() == config.model_dump()
    other = config.model_copy(update={"rope_theta": 5.0})
    assert "model is not used" in convert(str(tmp_path / "described"), str(tmp_path / "again"), model=other)[0]
    dc.save(tensors | {"router.weight": torch.ones(2)}, tmp_path / "extra")
    with pytest.raises(CheckpointError, match=r"router\.weight, which this architecture would not use"):
        open_model(str(tmp_path / "extra"), config)
    with pytest.raises(CheckpointError, match="holds no complete checkpoint"):
        open_model(str(tmp_path))


def test_a_bucket_is_a_destination_and_a_source(run, url):  # noqa: F811
    convert(run, url, layout={"tp": 2})
    assert_same_bits(tensors_of(url), tensors_of(run))
    with pytest.raises(CheckpointError, match="already exists"):
        convert(run, url)
    with pytest.raises(ConfigError, match="written to a folder"):
        convert(run, f"{url}/export", "hf")


def test_the_command(tmp_path, run, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    dc.save(tensors_of(run), tmp_path / "bare")
    (tmp_path / "model.yaml").write_text(json.dumps({"model": MODEL}))
    destination = str(tmp_path / "new folder/ünï [bold]")
    options = ["--format", "torch", "--tp", "2", "--dp", "4", "--dtype", "bf16", "--config", f"{tmp_path}/model.yaml"]
    for status in ("0", "Error: .* already exists"):
        with pytest.raises(SystemExit, match=f"^{status}"):
            main(["convert", str(tmp_path / "bare"), destination, *options])
    output = capsys.readouterr().out
    assert "bf16 implies weights only" in output and f"Wrote {destination}" in output
    assert open_model(destination).source.values["layout"] == {"tp": 2, "pp": 1, "dp": 4}


def test_memory_stays_far_below_the_size_of_one_tensor(tmp_path):
    settings = {"tie_word_embeddings": True, "vocab_size": 3 << 20}  # 384 MiB of zeros, in a sparse file
    folder = Path(save_transformers(tmp_path / "0", **settings | {"vocab_size": 8}))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    header, end = {}, 0
    for key, tensor in load_file(folder / "model.safetensors").items():
        shape = torch.Size([settings["vocab_size"], 32]) if "embed" in key else tensor.shape
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * shape.numel()]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    script = """
import re, shutil, torch.distributed.checkpoint, mpcore.interop
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
for hop, format in enumerate(["zarr", "megatron", "hf"]):
    mpcore.interop.convert(str(hop), str(hop + 1), format)
    shutil.rmtree(str(hop))
shutil.rmtree(str(hop + 1))
print(peak() - before)
"""
    grown = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True).stdout
    assert int(grown) < 256


def test_an_fp8_run_is_a_bf16_model(tmp_path, run, capsys):
    dc.save({**tensors_of(run), **open_model(run).source.values, "dtype": "fp8"}, tmp_path / "fp8")
    for name, source in (("a", run), ("b", str(tmp_path / "fp8"))):
        convert(source, str(tmp_path / name), "hf")
        generate(source, "a")
    assert_same_bits(tensors_of(tmp_path / "b"), tensors_of(tmp_path / "a"))
    output = capsys.readouterr().out
    assert open_model(str(tmp_path / "b")).precision == "bf16" and output == 2 * output[: len(output) // 2]
