import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpcore import Config, load_config
from mpcore.config import write_config
from mpcore.errors import ConfigError

ROOT = Path(__file__).parents[2]
TINY = ROOT / "configs/gpt_tiny.yaml"
CLEAN = """\
model: {num_layers: 2, hidden_size: 48, num_attention_heads: 12, num_query_groups: 2, vocab_size: 256}
train:
  steps: 1000
optimizer:
  lr: 0.0003
data:
  train: {café/a: 1, b: 3}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=CLEAN, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def test_defaults(load):
    config = load()
    assert (config.output_dir, config.checkpoint_dir) == ("runs/run", "runs/run/checkpoints")
    assert (config.model.head_size, config.model.ffn_hidden_size, config.parallel.tp) == (4, 128, 1)
    assert config.optimizer.min_lr == pytest.approx(3e-5)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("0.0003", "3e-4"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "01000"),
        CLEAN.replace("1000", "'1000'"),
        CLEAN.replace("1000", "!!int 1000"),
        CLEAN.replace("steps: 1000", "<<: {steps: 1000}"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}parallel:\n# a comment\n",
    ],
    ids=[
        "exponent",
        "underscore",
        "whole exponent",
        "zero first",
        "quoted",
        "tag",
        "merge",
        "bom crlf",
        "utf-16",
        "empty section",
    ],
)
def test_files_as_people_write_them(load, text):
    assert load(text) == load()


def test_overrides(load):
    config = load(CLEAN, "parallel.tp=2", "optimizer.betas=[0.8, 0.9]", "train.compile=true", "optimizer.lr=1e-3")
    assert (config.parallel.tp, config.optimizer.betas, config.train.compile) == (2, (0.8, 0.9), True)
    assert config.optimizer.min_lr == pytest.approx(1e-4)
    assert load(CLEAN, "data.train={c: 1}").data.train == {"c": 1}
    assert load(CLEAN, "data.train.b=5").data.train == {"café/a": 1, "b": 5}
    assert load(CLEAN, "train.steps=5", "train.steps=null").train.steps == 1000


@pytest.mark.parametrize("name", ["007", "2027-01-02", "no", "1e3", "runs/a #1", "a: b", "lr=3e-4", "实验 1"])
def test_a_path_stays_as_typed_and_survives_the_resolved_config(load, tmp_path, name):
    config = load(CLEAN, f"output_dir={name}")
    assert config.output_dir == name
    write_config(config, tmp_path / "resolved.yaml")
    assert load_config(tmp_path / "resolved.yaml") == config


def test_a_tilde_is_the_home_folder(load):
    assert load(CLEAN, "output_dir=~/run").checkpoint_dir == f"{Path.home()}/run/checkpoints"


def test_a_shipped_config_goes_by_its_name(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("gpt_tiny") == load_config(TINY)
    assert load("extends: gpt_tiny").model == load_config(TINY).model
    with pytest.raises(ConfigError, match=r"gpt_tinny: No such file.*gpt_8b_gqa.*gpt_tiny"):
        load_config("gpt_tinny")
    (tmp_path / "gpt_tiny").write_text(CLEAN, "utf-8")
    assert load_config("gpt_tiny").model == load().model


def test_extends_is_relative_to_its_file_and_replaces_a_blend(load, tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/first.yaml").write_text(CLEAN, "utf-8")
    (tmp_path / "bases/second.yaml").write_text("extends: first.yaml\ntrain: {seed: 5}\n")
    config = load("extends: bases/second.yaml\nmodel: {num_layers: 9}\ndata: {train: {c: 1}}\n")
    assert (config.model.num_layers, config.model.hidden_size, config.train.seed) == (9, 48, 5)
    assert config.data.train == {"c": 1}


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (CLEAN, "train.stpes=5", "train.stpes: unknown key; did you mean train.steps?"),
        (CLEAN, "train.lr=5", "train.lr: unknown key; did you mean optimizer.lr?"),
        (CLEAN, "train.steps=0", "train.steps: Input should be greater than or equal to 1"),
        (CLEAN, "train.steps=1.5", "train.steps: Input should be a valid integer"),
        (CLEAN, "optimizer.lr=nan", "optimizer.lr: Input should be a finite number (got 'nan')"),
        (CLEAN, "optimizer.min_lr=1", "min_lr (1.0) is above lr"),
        (CLEAN, "train.compile=maybe", "train.compile: expected auto, true or false (got 'maybe')"),
        (CLEAN, "data.train={a: -1}", "data.train: expected demo, a .bin/.idx prefix"),
        (CLEAN, "parallel.tp=3", "Sizes that work: 1, 2, 4, 6, 12"),
        (CLEAN, "parallel.ep=2", "this model has none (model.moe). The nearest layout that works: parallel.ep=1"),
        (CLEAN, "model.num_query_groups=5", "num_query_groups (5) must divide num_attention_heads (12)"),
        (CLEAN, "model.hidden_size=50", "or head_size must be set"),
        (CLEAN, "model.position_embedding=learned", "need max_position_embeddings"),
        (CLEAN, "model.rope_scaling={type: longrope, factor: 2}", "model.rope_scaling.type"),
        (CLEAN, "model=null", "model: required"),
        (CLEAN, "output_dir=s3://bucket/run", "set checkpoint.dir"),
        (CLEAN, "train.timeout_s=1e15", "train.timeout_s: Input should be less"),
        (CLEAN, "monitor.profile_steps=10", "expected a list in brackets"),
        (CLEAN, "parallel.tp", "write key=value"),
        (CLEAN + "train:\n  seed: 1\n", None, "line 8: duplicate key 'train'"),
        (CLEAN.replace("  steps", "\tsteps"), None, "line 3"),
        (CLEAN.encode("cp1252"), None, "is not UTF-8 text"),
        (CLEAN.replace("steps: ", "seed: 1\n  steps:\xa0"), None, "no-break space"),
        ("extends: run.yaml", None, "extends itself"),
        ("extends: gone.yaml", None, "gone.yaml: No such file"),
        ("- a\n- b", None, "must hold keys with values"),
        ("#" * (2 << 20), None, "larger than"),
        ("[" * 5000, None, "not valid YAML"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), None, "100,000 values"),
        (CLEAN + "output_dir: &a [*a]", None, "100,000 values"),
        (CLEAN + "output_dir: !!timestamp x", None, "line 8"),
        (CLEAN + 'extends: "a\\0"', None, "line 8: a value holds a NUL"),
        (CLEAN + "train.seed: 5", None, "indent seed under train"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_one_line_that_names_it(load, text, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        load(text, *filter(None, [override]))
    assert "\n" not in str(caught.value)


@given(
    st.sampled_from([key for key in Config.dotted_keys() if not key.endswith("_from")]),
    st.text("[]{}:,'\"&*!-.e019 anul\0", max_size=8),
)
def test_any_override_gives_a_config_or_a_clear_error(key, value):
    try:
        assert isinstance(load_config(TINY, [f"{key}={value}"]), Config)
    except ConfigError as error:
        assert key.partition(".")[0] in str(error)


@given(
    steps=st.lists(st.integers(1, 10**15), min_size=1, max_size=3),
    spelling=st.sampled_from(["train.steps={}", "train.steps={:_}", "train.steps='{}'", "train={{steps: {:.15e}}}"]),
    rate=st.floats(0, 10),
    path=st.text(st.characters(exclude_categories=["Cs", "Cc"])).map("runs/{}".format),
)
def test_the_last_override_gives_exactly_its_value_and_changes_nothing_else(steps, spelling, rate, path):
    overrides = [*map(spelling.format, steps), f"optimizer.weight_decay={rate}", f"output_dir={path}"]
    expected = load_config(TINY).model_dump() | {"output_dir": path}
    expected["train"]["steps"], expected["optimizer"]["weight_decay"] = steps[-1], rate
    assert load_config(TINY, overrides).model_dump() == expected


@settings(max_examples=200)
@given(at=st.integers(0, len(CLEAN)), cut=st.integers(0, 3), text=st.text("[]{}:,'\"&*!<|>?%#-. \n\t\\a1", max_size=4))
def test_any_slip_in_a_file_gives_a_config_or_a_config_error(tmp_path_factory, at, cut, text):
    path = tmp_path_factory.getbasetemp() / "slip.yaml"
    path.write_text(CLEAN[:at] + text + CLEAN[at + cut :], "utf-8")
    try:
        assert isinstance(load_config(path), Config)
    except ConfigError as error:
        assert str(error)


def test_the_manual_lists_every_key():
    documented = set(re.findall(r"^\| `([\w.]+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE))
    keys = set(Config.dotted_keys())
    assert documented - {"extends"} == {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
