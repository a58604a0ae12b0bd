import io
import json
import logging
import shutil
import struct
import sys
from contextlib import closing
from unittest import mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from mpcore.errors import ConfigError, JobError
from mpcore.training.display import Display
from tests.data.helpers import write_source
from tests.training.runs import metrics, train

STEP = {"step": 1, "loss": 2.5, "step_time_s": 1.0, "tokens_per_s": 10.0, "mfu": 0.5}


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr("torch.use_deterministic_algorithms", lambda _: None)
    yield
    wandb.teardown()


def train_with_steps_lost(folder, *overrides):
    """Steps 4 and 5 are logged and then lost, and come again with other losses."""
    train(folder, *overrides, "train.steps=5")
    shutil.rmtree(folder / "checkpoints/step_00000005")
    train(folder, *overrides, "model.dropout=0.5")
    return [(line["step"], pytest.approx(line["loss"])) for line in metrics(folder)]


def offline_history(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, in which a record may come in parts."""
    content, at, record = path.read_bytes(), 7, b""
    while at < len(content):
        size, part = struct.unpack_from("<HB", content, at + 4)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if part in (1, 4):  # whole, or the last
            parsed, record = Record.FromString(record), b""
            if items := parsed.history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_both_trackers_hold_each_step_once_after_a_resume(tmp_path):
    other = write_source(tmp_path / "other", range(200))
    settings = ["monitor.tensorboard=true", "monitor.wandb_project=p", f"data.valid={{demo: 3, {other}: 1}}"]
    expected = train_with_steps_lost(run := tmp_path / "run", *settings)
    by_source = metrics(run)[-1]["valid_losses"]
    assert metrics(run)[-1]["valid_loss"] == pytest.approx(0.75 * by_source["demo"] + 0.25 * by_source[other])

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    assert [event.step for event in events.Scalars("valid_losses/demo")] == [3, 6]

    (newest,) = run.glob("wandb/latest-run/*.wandb")
    history = list(offline_history(newest))
    assert [(row["_step"], row["loss"]) for row in history] == expected
    assert history[-1][f"valid_losses/{other}"] == by_source[other]
    assert [path.name for path in run.glob("wandb/offline-run-*/*.wandb")] == [newest.name] * 2  # one id


@pytest.mark.parametrize("received", [2, 5])
def test_weights_and_biases_gets_just_the_steps_that_it_lacks(tmp_path, monkeypatch, received):
    attempts = [mock.Mock(step=0), mock.Mock(step=received + 1)]
    monkeypatch.setattr(wandb, "init", mock.Mock(side_effect=attempts))
    train_with_steps_lost(tmp_path, "monitor.wandb_project=p")
    assert [call.kwargs["step"] for call in attempts[1].log.call_args_list] == list(range(received + 1, 7))


def test_a_tracker_must_start_but_may_then_fail(tmp_path, monkeypatch, capsys):
    failing = mock.Mock(step=0, log=mock.Mock(side_effect=OSError("its service died")))
    monkeypatch.setattr(wandb, "init", mock.Mock(side_effect=[wandb.UsageError("no API key"), failing]))
    with pytest.raises(JobError, match="no API key"):
        train(tmp_path, "monitor.wandb_project=p")
    assert train(tmp_path, "monitor.wandb_project=p") == 6
    assert capsys.readouterr().out.count("its service died") == 1
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ConfigError, match="pip install tensorboard"):
        train(tmp_path, "monitor.tensorboard=true")


def test_chosen_steps_are_profiled_on_each_stage(ranks, tmp_path):
    chosen = ["monitor.profile_steps=[1]", "monitor.memory_snapshot_steps=[3]"]
    ranks(4, train, tmp_path, "parallel.pp=2", "train.steps=3", *chosen)
    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in (tmp_path / "profiles").iterdir()}
    assert traces.keys() == {f"step_0000000{step}_rank_{rank}.trace.json" for step in (1, 3) for rank in (0, 2)}
    for file, events in traces.items():
        names = {event["name"] for event in events}
        assert "aten::mm" in names and ("[memory]" in names) == ("00003" in file)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_display_is_live_only_on_a_terminal_and_users_text_stays_text(monkeypatch, terminal):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    monkeypatch.setattr("mpcore.training.display._SECONDS_BETWEEN_LINES", 1e6)
    output.isatty = lambda: terminal
    name = "[/b][red]語料 :smile:\x1b[2J\udce9"
    with closing(Display(quiet=False)) as display:
        display.summary({"Data": [name]})
        display.step(STEP, 3, last=False)
        display.step(STEP | {"step": 2}, 3, last=False)
        logging.getLogger("mpcore.any").warning("Saved %s", name)
        display.step(STEP | {"step": 3, "valid_loss": 2, "valid_losses": {"a": 1, name: 3}}, 3, last=True)
        shown = output.getvalue()
    assert shown.count("[/b][red]語料 :smile:\\x1b[2J\\udce9") == 3 and "valid 1.0000 on a" in shown
    assert ("step 2/3" in shown) == ("\x1b" in shown) == ("\r" in shown) == terminal
    assert shown.rfind("\x1b[?25h") >= shown.rfind("\x1b[?25l")  # the cursor is visible, should the job be killed
