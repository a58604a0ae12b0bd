import os
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from mpcore import load_config
from mpcore.diagnostics.check import MismatchError, check_rank
from mpcore.diagnostics.differences import Box, differences
from mpcore.diagnostics.scaling import scaled_down
from mpcore.optimizer import bucket
from mpcore.optimizer.reduction import ReplicaViews
from mpcore.parallel import linear
from mpcore.parallel.flat import FlatWeights
from mpcore.pipeline.step import micro_batching
from mpcore.training.watchdog import Heartbeat
from tests.diagnostics.helpers import CONFIGS, config_of
from tests.harness import AWKWARD, GPT2, MOE

DENSE = AWKWARD | {"num_layers": 2}
BATCH = {"seq_length": 31, "global_batch_size": 5, "micro_batch_size": 2}


def _verdict(config, plant=nullcontext):
    with plant():
        try:
            check_rank(config, Heartbeat())
        except MismatchError as error:
            return str(error)
    return None


@pytest.mark.parametrize(
    ("model", "layout", "precision"),
    [
        (GPT2 | {"num_layers": 2, "dropout": 0.3}, {"tp": 2}, "bf16"),
        (DENSE, {"tp": 2, "pp": 2, "schedule": "zero_bubble"}, "fp8"),
        (MOE | {"num_layers": 1}, {"cp": 2, "ep": 2, "shard_parameters": True}, "bf16"),
    ],
)
def test_rounding_is_not_a_difference(ranks, model, layout, precision):
    config = config_of(model, layout, {"document_mask": True}, precision=precision, **BATCH)
    assert not any(ranks(config.parallel.least_ranks, _verdict, config))


def no_sum_over_replicas():
    return patch.object(ReplicaViews, "sum", lambda self: None)


def mean_over_data_ranks():
    real = bucket.reduce_scatter
    return patch.object(bucket, "reduce_scatter", lambda x, axis, **options: real(x.div_(axis.size), axis, **options))


def sums_in_bf16():
    real = bucket.reduce_scatter

    def rounded(x, axis, **options):
        return real(x.copy_(x.bfloat16()) if axis.size > 1 else x, axis, **options)

    return patch.object(bucket, "reduce_scatter", rounded)


def wrong_only_in_bf16():
    real = linear.sum_terms

    def summed(x, state):
        return real(x * 0.8 if x.dtype == torch.bfloat16 and state.tp.rank else x, state)

    return patch.object(linear, "sum_terms", summed)


def forgotten_moments():
    real = bucket.Bucket.zero_gradients

    def forget(self):
        real(self)
        self.exp_avg.mul_(self.weights.shards.size == 1)

    return patch.object(bucket.Bucket, "zero_gradients", forget)


def stale_weights():
    return patch.object(FlatWeights, "refresh", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "layout", "phrases"),
    [
        (no_sum_over_replicas, {"tp": 2}, ["in fp32, at step 1", "the gradient of final_norm.weight is off"]),
        (no_sum_over_replicas, {"pp": 2}, ["the gradient of embedding.weight is off"]),
        (mean_over_data_ranks, {}, ["final_norm.weight", "0.5 times as large"]),
        (sums_in_bf16, {}, ["in fp32, at step 1"]),
        (wrong_only_in_bf16, {"tp": 2}, ["in bf16, at step 1"]),
        (stale_weights, {}, ["in fp32, at step 2"]),
        (forgotten_moments, {}, ["in fp32, at step 3"]),
    ],
)
def test_a_planted_fault_is_named(ranks, plant, layout, phrases):
    for verdict in ranks(2, _verdict, config_of(DENSE, layout, **BATCH), plant):
        assert all(phrase in verdict for phrase in phrases), verdict


def test_other_seeds_do_not_excuse_a_fault_in_a_model_with_experts(ranks):
    config = config_of(MOE | {"num_layers": 1}, {"tp": 2, "sequence_parallel": False}, **BATCH)
    assert "layers.0.mlp.router.weight" in ranks(2, _verdict, config, no_sum_over_replicas)[0]


@pytest.mark.parametrize("fault", ["gap", "nan", "replica", "absent"])
def test_every_element_of_every_replica_counts(fault):
    whole = torch.arange(1.0, 5)
    boxes = {
        "gap": [Box((0,), whole[:3])],
        "nan": [Box((0,), whole.where(whole > 1, torch.nan)), Box((0,), whole)],
        "replica": [Box((0,), whole), Box((3,), whole[3:] + 0.01), Box((0,), whole)],
        "absent": [],
    }
    exact = [{"w": [Box((0,), whole)]}]
    assert differences(exact, exact)[0].excess == 0
    assert differences([{"w": boxes[fault]}], exact)[0].excess > 1


def test_a_key_bias_with_no_gradient_is_measured_against_its_weight():
    def step(bias):
        gradients = {"table": torch.zeros(10**4), "k.weight": torch.ones(4), "k.bias": torch.full((2,), bias)}
        return [{name: [Box((0,), values)] for name, values in gradients.items()}]

    assert differences(step(3e-7), step(-1e-7))[-1].excess < 1 < differences(step(1e-4), step(-1e-7))[-1].excess


def test_a_scaled_down_copy_keeps_what_is_awkward():
    model = {"num_layers": 83, "hidden_size": 8200, "num_attention_heads": 24, "num_query_groups": 2, "head_size": 72}
    model |= {"ffn_hidden_size": 28001, "vocab_size": 50257, "moe": {"num_experts": 96}}
    layout = {"tp": 4, "pp": 2, "virtual_stages": 2, "cp": 5, "ep": 3}
    large = config_of(model, layout, seq_length=8191, global_batch_size=1001, micro_batch_size=2)
    small = scaled_down(large, 120)
    assert small.parallel == large.parallel and small.model.num_query_groups == 2
    moduli = {"num_layers": 4, "hidden_size": 16, "head_size": 16, "ffn_hidden_size": 64, "vocab_size": 256}
    for key, modulus in moduli.items():
        assert getattr(small.model, key) < min(model[key], 600)
        assert getattr(small.model, key) % modulus == model[key] % modulus
    assert small.model.moe.num_experts == 9 and small.train.seq_length == 111 and 8191 % 20 == 111 % 20
    # As before, the last DP rank lacks a row, and the micro batches do not divide into rounds.
    assert small.train.global_batch_size == 41 and micro_batching(14, 2)[0] % 2 == micro_batching(334, 2)[0] % 2
    # Large micro batches shrink too, and the last one still has a filler row.
    train = scaled_down(config_of(model, {}, global_batch_size=1001, micro_batch_size=64), 1).train
    assert (train.global_batch_size, train.micro_batch_size) == (3, 2)
    tiny = load_config(CONFIGS / "gpt_tiny.yaml")
    assert scaled_down(tiny, 1) is tiny


def test_the_command_fails_on_a_planted_wrong_reduction(tmp_path):
    script = tmp_path / "planted.py"  # each rank imports it again
    script.write_text(
        "from mpcore.cli import main\n"
        "from mpcore.optimizer.reduction import ReplicaViews\n"
        "ReplicaViews.sum = lambda self: None\n"
        "if __name__ == '__main__':\n"
        "    main()\n"
    )
    command = [
        sys.executable,
        script,
        "check",
        "--config",
        CONFIGS / "gpt_70b_gqa.yaml",
        "--nproc",
        "2",
        "parallel.tp=2",
    ]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(CONFIGS.parent)}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1 and "scaled-down copy" in result.stdout and "ignores memory" in result.stdout
    assert result.stderr.count("Error:") == 1 and "Traceback" not in result.stderr
    assert "the gradient of final_norm.weight is off" in result.stderr
