from collections import Counter
from functools import cache

import pytest
import torch

from mpcore import dist_checkpointing as dc
from mpcore.interop import convert
from mpcore.quantization import CalibrationError, Quantizer, Scheme
from tests.harness import assemble, boxes
from tests.interop.helpers import load_in_transformers
from tests.quantization.helpers import (
    DENSE,
    EXPERTS,
    TEXT,
    assert_most_rows_match,
    calibrated,
    load,
    loss_on,
    save,
    save_with_loud_filler,
)

SCHEMES = [Scheme(weights="channel", inputs="dynamic"), Scheme(weights="tensor", inputs="static")]
SHARDED = {"shard_parameters": True}
LAYOUTS = [
    ("dense", 4, {"tp": 4}),  # with shared KV heads
    ("dense", 4, {"tp": 2, "sequence_parallel": False}),
    ("dense", 4, {"pp": 4}),  # with stages that have no layer
    ("dense", 4, {"tp": 2, "cp": 2}),
    ("dense", 3, SHARDED),
    ("experts", 4, {"tp": 2, "ep": 2}),
    ("experts", 4, {"ep": 2}),  # a rank has no rows
    ("experts", 4, {"pp": 2, "cp": 2, "ep": 2}),
    ("experts", 8, {"tp": 2, "ep": 2, **SHARDED}),
    ("experts", 4, {"shard_group_size": 2, **SHARDED}),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    cases = {"dense": DENSE, "experts": EXPERTS}
    return {name: save_with_loud_filler(tmp_path_factory.mktemp(name), settings) for name, settings in cases.items()}


def run(name, **layout):
    """For each scheme: the quantiser's state, the rounded weights, and each row's loss in FP8."""
    model, records = load(name, **layout), []
    for scheme in SCHEMES:
        dc.load(model.sharded_state_dict(), name)
        quantizer = calibrated(model, scheme)
        quantizer.round_weights()
        with quantizer.rounding_inputs():
            loss = torch.tensor([loss_on(model, row) for row in TEXT.split(1)])
        shards = quantizer.sharded_state_dict(), model.sharded_state_dict()
        records.append((*map(boxes, shards), loss, quantizer.expert_tokens()))
    return records


run_alone = cache(run)


def state_of(quantizer):
    return assemble([boxes(quantizer.sharded_state_dict())])


@pytest.mark.parametrize(("name", "world_size", "layout"), LAYOUTS, ids=str)
def test_every_layout_finds_what_one_process_does(ranks, models, name, world_size, layout):
    by_rank = ranks(world_size, run, models[name], **layout)
    for (state, weights, loss, tokens), *records in zip(run_alone(models[name]), *by_rank, strict=True):
        expected, actual = assemble([state]), assemble(record[0] for record in records)
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            torch.testing.assert_close(actual[key], value, rtol=1e-5 * key.endswith("input_amax"), atol=0, msg=key)
        torch.testing.assert_close(assemble(record[1] for record in records), assemble([weights]), rtol=0, atol=0)
        assert_most_rows_match(records[0][2], loss)
        assert all(record[3] == tokens for record in records)


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_amax_and_counts_are_those_seen_in_transformers(tmp_path, models, name):
    convert(models[name], str(tmp_path / "hf"), "hf")
    theirs, seen = load_in_transformers(tmp_path / "hf"), {}
    for path, module in theirs.named_modules():
        module.register_forward_pre_hook(lambda _, arguments, path=path: seen.update({path: arguments}))
    theirs(TEXT[:, :-1])
    weights, channel = dc.load_plain_tensors(models[name]), state_of(calibrated(load(models[name])))
    inputs = {"attention.k": "self_attn.k_proj", "attention.out": "self_attn.o_proj"}
    inputs |= {"mlp.gate": "mlp.gate_proj", "mlp.down": "mlp.down_proj"} if name == "dense" else {}
    expected = {ours: seen[f"model.layers.1.{path}"][0] for ours, path in inputs.items()}
    if name == "experts":
        x, chosen, _ = seen["model.layers.1.mlp.experts"]
        assert channel["layers.1.mlp.expert_tokens"].tolist() == chosen.flatten().bincount(minlength=4).tolist()
        for expert in chosen.unique().tolist():
            rows = expected[f"mlp.experts.{expert}.up"] = x[(chosen == expert).any(1)]
            gate, up = (rows @ weights[f"layers.1.mlp.experts.{expert}.{part}.weight"].T for part in ("gate", "up"))
            expected[f"mlp.experts.{expert}.down"] = gate * gate.sigmoid() * up
    for ours, x in expected.items():
        assert channel[f"layers.1.{ours}.input_amax"].item() == pytest.approx(x.abs().max().item(), rel=1e-5)

    tensor = state_of(calibrated(load(models[name]), Scheme(weights="tensor")))
    for key in (key for key in channel if key.endswith(".weight_amax")):
        parent, part, _ = key.rsplit(".", 2)
        fused = next((names for names in (("q", "k", "v"), ("gate", "up")) if part in names), [part])
        assert torch.equal(channel[key], weights[key.removesuffix("_amax")].abs().amax(1))
        assert tensor[key] == max(weights[f"{parent}.{part}.weight"].abs().max() for part in fused)


def test_each_group_has_one_collective_for_all_its_amax(ranks, models):
    def count():
        model = load(models["experts"], tp=2, ep=2)
        with Quantizer(model).calibrating():  # no rank sees a token
            before = Counter(model.state.world.traffic)
        return {key[:2]: calls for key, calls in (model.state.world.traffic - before).items() if key[2] == "calls"}

    # "dp" is two groups: all its ranks, and those with the same experts, which also sum their counts of tokens.
    assert ranks(8, count) == [{("all_reduce", "tp"): 1, ("all_reduce", "dp"): 3, ("all_reduce", "world"): 1}] * 8


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_state_saved_under_one_layout_loads_under_another(tmp_path, ranks, models, scheme):
    def save_state():
        dc.save(calibrated(load(models["experts"], ep=4), scheme).sharded_state_dict(), tmp_path / "state")

    def load_state():
        quantizer = Quantizer(load(models["experts"], tp=2, ep=2), scheme)
        dc.load(quantizer.sharded_state_dict(), tmp_path / "state", strict="exact")
        return boxes(quantizer.sharded_state_dict())

    ranks(4, save_state)
    loaded, expected = assemble(ranks(4, load_state)), state_of(calibrated(load(models["experts"]), scheme))
    torch.testing.assert_close(loaded, expected, rtol=1e-5, atol=0)
    for kind in ("weight", "input"):
        assert len({loaded[f"layers.0.mlp.experts.{e}.down.{kind}_amax"][0].item() for e in range(4)}) == 4


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("layers.1.mlp.experts.3.up.weight", torch.nan, "the weight of layers.1.mlp.experts.3.up "),
        ("layers.0.attention.v.weight", -torch.inf, "the weight of layers.0.attention.v "),
        ("layers.1.attention_norm.weight", torch.nan, "the input of layers.1.attention.q "),
    ],
)
def test_a_value_that_is_not_finite_is_the_same_error_on_all_ranks(tmp_path, ranks, models, key, value, named):
    weights = dc.load_plain_tensors(models["experts"])
    weights[key].view(-1)[-1] = value
    name = save(tmp_path, EXPERTS, weights)

    def calibrate():
        with pytest.raises(CalibrationError, match=named):
            calibrated(load(name, pp=2, ep=2), Scheme(weights="tensor"))

    ranks(4, calibrate)
