"""Deferred weight gradients on real ranks. test_axes.py also draws this schedule in its random layouts."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests import harness
from tests.harness import assert_matches, train
from tests.test_axes import JOBS, check
from tests.test_layouts import MODELS, STEPS, expected

ZERO_BUBBLE = {"pp": 2, "schedule": "zero_bubble"}


@pytest.mark.parametrize(
    ("name", "world_size", "layout", "options"),
    [
        ("dense", 4, {"pp": 4}, {"micro_batch_size": 1}),
        ("dense", 4, {"pp": 4}, {"micro_batch_size": 7}),
        ("dense", 6, {"pp": 3, "virtual_stages": 2}, {"micro_batch_size": 1, "recompute": "none"}),
        ("dense", 8, {"tp": 2, "virtual_stages": 3}, {"recompute": "full"}),
        ("dense", 4, {"tp": 2, "sequence_parallel": False}, {}),
        ("documents", 4, {"cp": 2, "virtual_stages": 2, "shard_parameters": True}, {}),
        ("balanced", 8, {"ep": 2, "tp": 2, "virtual_stages": 2}, {}),
        ("everything", 8, {"ep": 2, "cp": 2, "shard_parameters": True}, {"recompute": "full"}),
    ],
    ids=str,
)
def test_matches_one_process(ranks, name, world_size, layout, options):
    check(ranks, name, world_size, ZERO_BUBBLE | layout, **options)


def test_compiled(ranks):
    job = harness.Job(MODELS["gpt2"], ZERO_BUBBLE | {"virtual_stages": 2}, STEPS, kernels="compiled")
    assert_matches(train(job, ranks, 2), expected("gpt2"))


def test_stages_with_no_layer(ranks):
    job = harness.Job(MODELS["shallow"], ZERO_BUBBLE | {"pp": 3, "virtual_stages": 2}, STEPS)
    assert_matches(train(job, ranks, 3), expected("shallow"))


def test_deferring_changes_no_bit_in_bf16(ranks):
    job = replace(JOBS["dense"], dtype=torch.bfloat16, micro_batch_size=1)
    whole, deferred = (
        train(replace(job, layout={"pp": 2, "schedule": name}), ranks, 4) for name in ("1f1b", "zero_bubble")
    )
    torch.testing.assert_close(deferred["gradients"], whole["gradients"], rtol=0, atol=0)


def _events(job):
    """The counts of sends and of reductions so far, at each product for an MLP's down weight."""
    model, optimizer = harness.build(job)
    traffic, events = model.state.world.traffic, []

    def note(buffer):
        events.append((traffic["send", "pp", "calls"], traffic["reduce_scatter", "dp", "calls"]))
        return buffer()

    for layer in model.layers.values():
        layer.mlp.down.gradient_buffer = partial(note, layer.mlp.down.gradient_buffer)
    harness.run_batch(job, model, optimizer, next(job.batches()))
    return events


def test_gradients_travel_first_and_buckets_reduce_during_the_last_weight_pass(ranks):
    job = harness.Job(harness.LLAMA, ZERO_BUBBLE, batch=6, micro_batch_size=1)
    sends, reductions = zip(*ranks(4, _events, job)[-1], strict=True)
    assert sends == (2, 2, 3, 3, 3, 3)  # two layers, and the last rank stays a micro batch behind
    assert reductions[:4] == (0, 0, 1, 1)  # the output layer's bucket, which is never deferred
    assert reductions[-1] > reductions[-2]
