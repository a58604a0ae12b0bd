import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from mpcore import dist_checkpointing as dc
from mpcore.cli.inspect import inspect
from mpcore.cli.verify import verify
from tests.dist_checkpointing.helpers import flip_bit

VALUES = {"step": 5, "dtype": "bf16", "layout": {"tp": 2, "pp": 1, "dp": 4}, "config": {"model": {"num_layers": 2}}}


def test_inspect_takes_a_runs_folder(tmp_path, capsys):
    state = {"w[bold]": torch.zeros(3, 4), **VALUES, "data": "\x1b[2J"}
    dc.save(state, tmp_path / "checkpoints/step_00000005", files={"tokenizer/tokenizer.json": b"{}"})
    inspect(str(tmp_path))
    text = capsys.readouterr().out
    for expected in ("step    5", "tp=2 pp=1 dp=4", "num_layers=2", "tokenizer.json", "w[bold]", "[3, 4]", r"\x1b[2J"):
        assert expected in text
    inspect(str(tmp_path), json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["step"], report["layout"], report["bytes"]) == ("zarr", 5, VALUES["layout"], 48)
    assert report["tensors"] == {"w[bold]": {"shape": [3, 4], "dtype": "float32", "bytes": 48}}


def test_verify_names_each_damaged_tensor(tmp_path, capsys):
    dc.save({"a": torch.ones(9), "b": torch.ones(9), "c": torch.ones(9)}, tmp_path)
    verify(str(tmp_path))
    assert "is intact: 3 tensors" in capsys.readouterr().out
    flip_bit(tmp_path / "a/c.0")
    (tmp_path / "c/c.0").unlink()
    with pytest.raises(dc.CheckpointError, match="is damaged"):
        verify(str(tmp_path))
    assert capsys.readouterr().out.splitlines() == [
        f"tensor a is damaged: {tmp_path}/a/c.0 does not match its checksum",
        f"tensor c is damaged: {tmp_path}/c/c.0 is missing",
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_verify_against_another(tmp_path, capsys):
    state = {"w": torch.tensor([float("nan"), 0.0, 1.0]), "n": torch.tensor(1), "v": torch.ones(2)}
    dc.save(state, tmp_path / "ours")
    dcp.save(state, checkpoint_id=tmp_path / "stock")
    verify(str(tmp_path / "ours"), str(tmp_path / "stock"))
    assert "are equal: 3 tensors" in capsys.readouterr().out
    dc.save({"w": torch.tensor([float("nan"), -0.0, 1.0]), "v": torch.ones(3)}, tmp_path / "other", "torch")
    with pytest.raises(dc.CheckpointError, match="differ"):
        verify(str(tmp_path / "ours"), str(tmp_path / "other"))
    assert capsys.readouterr().out.splitlines() == [
        "n: only in the first",
        "v: (2,) torch.float32 against (3,) torch.float32",
        "w: 1 of 3 elements differ",
    ]


def test_verify_sums_up_optimizer_state_that_only_one_has(tmp_path, capsys):
    dc.save({"w": torch.ones(2)}, tmp_path / "weights")
    dc.save({"w": torch.ones(2), "optimizer": {"a": torch.ones(2), "b": torch.ones(2)}}, tmp_path / "whole")
    with pytest.raises(dc.CheckpointError, match="differ"):
        verify(str(tmp_path / "weights"), str(tmp_path / "whole"))
    assert capsys.readouterr().out == "Only one of them has optimizer state; all else is equal.\n"


def test_a_hugging_face_folder(tmp_path, capsys):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(tmp_path)
    inspect(str(tmp_path), json=True)
    assert json.loads(capsys.readouterr().out)["model"]["hidden_size"] == 8
    verify(str(tmp_path))
    assert "is readable: 12 tensors" in capsys.readouterr().out


@pytest.mark.parametrize("command", [inspect, verify])
def test_a_folder_without_a_checkpoint(tmp_path, command):
    with pytest.raises(dc.CheckpointError, match="no complete checkpoint"):
        command(str(tmp_path))
