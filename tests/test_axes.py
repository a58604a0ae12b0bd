"""Context parallelism, experts, sharded parameters and documents: alone, in pairs and at random, on real ranks."""

import random
from dataclasses import replace
from functools import cache
from itertools import combinations

import pytest
import torch

from mpcore.config import ModelConfig, ParallelConfig
from tests.harness import AWKWARD, GPT2, LLAMA, MOE, Job, assert_matches, train
from tests.oracle import train_with_transformers

DENSE = AWKWARD | {"num_layers": 3}
JOBS = {
    "dense": Job(DENSE, steps=2),
    "documents": Job(DENSE, steps=2, documents=True),
    "mixtral": Job(MOE | {"moe": MOE["moe"] | {"aux_loss_weight": 0}}, steps=2),
    "balanced": Job(MOE, steps=2, micro_batch_size=3),
    # One token in all: most experts, and whole ranks, get nothing.
    "sparse": Job(MOE | {"moe": {"num_experts": 8, "top_k": 2}}, steps=2, batch=1, length=1),
    "uneven_heads": Job(LLAMA | {"num_layers": 2, "num_attention_heads": 6, "num_query_groups": 2, "head_size": 4}),
    # transformers has no such model, so one process is the oracle.
    "everything": Job(
        GPT2 | {"mlp_bias": False, "dropout": 0.3, "qk_norm": True, "normalization": "rmsnorm"}
        | {"num_layers": 3, "num_query_groups": 2}
        | {"moe": {"num_experts": 8, "top_k": 3, "normalize_top_k": False, "aux_loss_weight": 0.5}},
        steps=2,
        batch=5,
        documents=True,
    ),
}  # fmt: skip
AXES = {
    "tp": {"tp": 2},
    "pp": {"pp": 2, "virtual_stages": 2},
    "dp": {},
    "cp": {"cp": 2},
    "ep": {"ep": 2},
    "sharded": {"shard_parameters": True},
}


@cache
def expected(name):
    job = JOBS[name]
    alone = train(replace(job, micro_batch_size=job.batch, recompute="none"))
    return alone if name == "everything" else train_with_transformers(job, alone["initial"])


def check(ranks, name, world_size, layout, **options):
    assert_matches(train(replace(JOBS[name], layout=layout, **options), ranks, world_size), expected(name))


@pytest.mark.parametrize("name", ["documents", "mixtral", "balanced"])
def test_one_process_matches_transformers(name):
    check(None, name, 1, {})


@pytest.mark.parametrize("axes", [*combinations(AXES, 1), *combinations(AXES, 2)], ids="_".join)
def test_each_axis_and_each_pair(ranks, axes):
    check(ranks, "balanced", 2 ** len(axes), {key: value for axis in axes for key, value in AXES[axis].items()})


@pytest.mark.parametrize(
    ("name", "world_size", "layout"),
    [
        ("dense", 3, {"cp": 3}),
        ("dense", 8, {"cp": 4, "tp": 2}),
        ("uneven_heads", 3, {"cp": 3}),
        ("uneven_heads", 4, {"cp": 4}),
        ("documents", 4, {"cp": 2, "tp": 2}),
        ("dense", 3, {"shard_parameters": True}),
        ("dense", 4, {"shard_parameters": True, "shard_group_size": 2}),
        ("dense", 4, {"shard_group_size": 2}),
        ("dense", 2, {"shard_parameters": True, "shard_group_size": 1}),
        ("mixtral", 4, {"ep": 4}),
        ("balanced", 4, {"ep": 2, "tp": 2, "sequence_parallel": False}),
        ("balanced", 8, {"ep": 2, "shard_parameters": True, "shard_group_size": 4}),
    ],
    ids=str,
)
def test_awkward_layouts(ranks, name, world_size, layout):
    check(ranks, name, world_size, layout)


def random_layout(seed):
    rng, model = random.Random(seed), ModelConfig(**JOBS["everything"].model)
    while True:
        world_size = rng.choice([4, 6, 8, 8])
        layout = {key: rng.choice([1, 1, 2, 2, 3, 4]) for key in ("tp", "pp", "cp", "ep", "virtual_stages")}
        layout |= {key: rng.random() < 0.6 for key in ("sequence_parallel", "shard_parameters")}
        layout |= {"shard_group_size": rng.choice([None, 2, 4]), "schedule": rng.choice(["1f1b", "zero_bubble"])}
        options = {"recompute": rng.choice(["none", "selective", "full"]), "micro_batch_size": rng.randint(1, 4)}
        if not any(ParallelConfig(**layout).problems(model, world_size)):
            return world_size, layout, options | {"offload": rng.random() < 0.3}


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts(ranks, seed):
    world_size, layout, options = random_layout(seed)
    check(ranks, "everything", world_size, layout, **options)


@pytest.mark.parametrize("layout", [{"ep": 4}, {"ep": 2, "shard_parameters": True}], ids=str)
def test_experts_and_ranks_with_no_tokens(ranks, layout):
    actual, oracle = train(replace(JOBS["sparse"], layout=layout), ranks, 4), expected("sparse")
    # With one token, attention ignores its queries and keys: their gradients are rounding noise around zero.
    torch.testing.assert_close(actual["gradients"], oracle["gradients"], rtol=1e-5, atol=1e-5)
    assert sum(not gradient.any() for key, gradient in actual["gradients"][0].items() if ".down." in key) == 3 * 6


def test_compiled(ranks):
    check(ranks, "balanced", 2, {"cp": 2, "ep": 2, "shard_parameters": True}, kernels="compiled", recompute="full")


def test_bf16_is_within_its_rounding(ranks):
    job = replace(JOBS["documents"], layout={"cp": 2, "shard_parameters": True}, dtype=torch.bfloat16, steps=1)
    actual = train(job, ranks, 4)
    for key, gradient in expected("documents")["gradients"][0].items():
        assert (actual["gradients"][0][key] - gradient).norm() < 0.05 * gradient.norm(), key
