"""Loss, gradient norm and every gradient, on real ranks, against transformers or one process."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.harness import AWKWARD, GPT2, LLAMA, Job, assert_matches, train
from tests.oracle import train_with_transformers

STEPS = 2  # the second starts from updated weights and moments
MODELS = {
    "llama": LLAMA,
    "awkward": AWKWARD,
    "biases": LLAMA | {"num_layers": 2, "attention_bias": True, "mlp_bias": True, "num_query_groups": 1},
    "qk_norm": AWKWARD | {"num_layers": 2, "qk_norm": True, "attention_bias": True, "tie_embeddings": False},
    "gpt2": GPT2 | {"dropout": 0.3},
    "shallow": LLAMA | {"num_layers": 1, "vocab_size": 3, "ffn_hidden_size": 3, "tie_embeddings": True},
}
LAYOUTS = {
    "one": (1, {}),
    "tp2": (2, {"tp": 2}),
    "tp2_no_sp": (2, {"tp": 2, "sequence_parallel": False}),
    "tp4": (4, {"tp": 4}),
    "pp2": (2, {"pp": 2}),
    "pp2_interleaved": (2, {"pp": 2, "virtual_stages": 2}),
    "dp2": (2, {}),
    "dp3": (3, {}),
    "tp2_pp2_dp2": (8, {"tp": 2, "pp": 2}),
    "pp4": (4, {"pp": 4}),
    "pp3_interleaved_dp2": (6, {"pp": 3, "virtual_stages": 2}),
    "tp4_dp2_no_sp": (8, {"tp": 4, "sequence_parallel": False}),
    "dp8": (8, {}),
}


@cache
def expected(model):
    job = Job(MODELS[model], steps=STEPS)
    alone = train(replace(job, micro_batch_size=job.batch, recompute="none"))
    return alone if model == "gpt2" else train_with_transformers(job, alone["initial"])


def run(ranks, model, layout, **options):
    world_size, sizes = LAYOUTS[layout]
    return train(Job(MODELS[model], sizes, **{"steps": STEPS} | options), ranks, world_size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ["llama", "awkward"])
def test_matches_transformers(ranks, model, layout):
    assert_matches(run(ranks, model, layout), expected(model))


@pytest.mark.parametrize("layout", ["one", "tp2", "tp2_no_sp", "tp4", "tp2_pp2_dp2"])
@pytest.mark.parametrize("model", ["biases", "qk_norm", "gpt2"])
def test_options_match(ranks, model, layout):
    assert_matches(run(ranks, model, layout), expected(model))


@pytest.mark.parametrize("layout", ["tp4", "pp4", "pp3_interleaved_dp2", "dp8"])
def test_ranks_that_hold_nothing(ranks, layout):
    """Stages with no layer, TP ranks with no vocabulary or FFN feature, and DP ranks with no sample or no shard."""
    assert_matches(run(ranks, "shallow", layout), expected("shallow"))


@pytest.mark.parametrize("micro_batch_size", [1, 3, 7])
@pytest.mark.parametrize("layout", ["pp4", "pp2_interleaved"])
def test_any_number_of_micro_batches(ranks, layout, micro_batch_size):
    assert_matches(run(ranks, "awkward", layout, micro_batch_size=micro_batch_size), expected("awkward"))


@pytest.mark.parametrize("layout", ["one", "tp2_pp2_dp2"])
def test_recomputation_changes_no_bit_under_dropout(ranks, layout):
    plain, selective, full = (run(ranks, "gpt2", layout, recompute=mode) for mode in ("none", "selective", "full"))
    torch.testing.assert_close(selective, plain, rtol=0, atol=0)
    torch.testing.assert_close(full, plain, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["one", "tp2_pp2_dp2"])
def test_bf16_is_within_its_rounding(ranks, layout):
    actual, exact = run(ranks, "awkward", layout, dtype=torch.bfloat16, steps=1), expected("awkward")
    assert actual["losses"][0] == pytest.approx(exact["losses"][0], rel=2**-8)
    for key, gradient in exact["gradients"][0].items():
        assert (actual["gradients"][0][key] - gradient).norm() < 0.05 * gradient.norm(), key


@pytest.mark.parametrize(("model", "layout"), [("awkward", "tp2"), ("gpt2", "pp2_interleaved")])
def test_compiled(ranks, model, layout):
    assert_matches(run(ranks, model, layout, kernels="compiled"), expected(model))


def test_triton_kernels_in_a_model(ranks):
    pytest.importorskip("triton")
    tp = 1 if torch.cuda.device_count() == 1 else 2
    job = Job(MODELS["qk_norm"] | {"num_layers": 1}, {"tp": tp}, steps=2, batch=2, length=5, kernels="triton")
    actual = train(job, ranks, tp)
    assert_matches(actual, train_with_transformers(job, actual["initial"]))
