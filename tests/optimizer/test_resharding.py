"""The optimizer's state is the same bits wherever it is kept: on any layout, and in host memory."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from mpcore import GPT, DistributedOptimizer, ModelConfig, ParallelState, VocabParallelEmbedding
from mpcore import dist_checkpointing as dc
from tests.harness import MOE, Job, assemble, boxes, build, run_batch
from tests.optimizer.test_distributed import BF16, assert_identical, state_boxes

JOB = Job(MOE | {"num_layers": 2, "moe": {"num_experts": 4}}, dtype=torch.bfloat16, steps=2)
HYBRID = {"shard_parameters": True, "shard_group_size": 2}


def hop(job, source, destination, format="zarr"):
    model, optimizer = build(job, initialize=source is None)
    if source:
        optimizer.load_state_dict(dc.load(optimizer.sharded_state_dict(), source))
    for batch in job.batches():
        run_batch(job, model, optimizer, batch)
        optimizer.step()
    dc.save(optimizer.sharded_state_dict(), destination, format=format)
    return state_boxes(optimizer), boxes(model.sharded_state_dict())


def states(ranks, world_size, *args):
    return [assemble(part) for part in zip(*ranks(world_size, hop, *args), strict=True)]


def test_state_is_bit_identical_from_layout_to_layout(ranks, tmp_path):
    first = states(ranks, 4, replace(BF16, layout={"tp": 2}, steps=2), None, tmp_path / "a")
    assert first[0]["optimizer.step"] == 2
    assert_identical(dc.load_plain_tensors(tmp_path / "a"), first[0])
    assert_identical(states(ranks, 6, replace(BF16, layout={"pp": 2}, steps=0), tmp_path / "a", tmp_path / "b"), first)
    assert_identical(states(ranks, 1, replace(BF16, steps=0), tmp_path / "b", tmp_path / "c"), first)


def test_state_is_bit_identical_through_every_axis(ranks, tmp_path):
    first = states(ranks, 4, replace(JOB, layout=HYBRID | {"cp": 2, "ep": 2}), None, tmp_path / "0")
    assert_identical(dc.load_plain_tensors(tmp_path / "0"), first[0])
    layouts = [
        (4, {"tp": 2, "ep": 2}, "torch"),
        (3, {"shard_parameters": True}, "zarr"),
        (4, {"pp": 2, "cp": 2}, "torch"),
        (4, {"ep": 4, "shard_group_size": 2}, "zarr"),
        (1, {}, "zarr"),
        (4, HYBRID, "zarr"),
    ]
    for index, (world_size, layout, format) in enumerate(layouts):
        job = replace(JOB, layout=layout, steps=0, offload=index % 2 == 1)
        assert_identical(
            states(ranks, world_size, job, tmp_path / f"{index}", tmp_path / f"{index + 1}", format), first
        )


def test_a_resume_goes_on_bit_for_bit(ranks, tmp_path):
    def second_step(resume):
        job = replace(JOB, layout=HYBRID | {"cp": 2, "ep": 2})
        (model, optimizer), (first, second) = build(job, initialize=not resume), job.batches()
        if resume:
            with torch.no_grad():
                run_batch(job, model, None, first)  # leaves gathered layers behind, which the load makes stale
            optimizer.load_state_dict(dc.load(optimizer.sharded_state_dict(), tmp_path / "a"))
        else:
            run_batch(job, model, optimizer, first)
            optimizer.step()
            dc.save(optimizer.sharded_state_dict(), tmp_path / "a")
        run_batch(job, model, optimizer, second)
        optimizer.step()
        return state_boxes(optimizer)

    assert_identical(*(assemble(ranks(4, second_step, resume)) for resume in (False, True)))


@pytest.mark.parametrize("format", ["zarr", "torch"])
def test_hybrid_sharding_writes_each_byte_once(ranks, tmp_path, format):
    def stored_bytes(path):
        files = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".json"]
        return sum(file.stat().st_size for file in files if file.name != ".metadata")

    job = replace(JOB, model=JOB.model | {"num_layers": 1, "hidden_size": 256, "ffn_hidden_size": 256}, steps=0)
    state, _ = states(ranks, 4, replace(job, layout=HYBRID), None, tmp_path / "a", format)
    assert stored_bytes(tmp_path / "a") == pytest.approx(sum(x.nbytes for x in state.values()), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_offload_changes_no_bit(ranks, tmp_path, dtype):
    def run(offload):
        with mock.patch("mpcore.optimizer.offload.PIECE_ELEMENTS", 1024):
            return hop(replace(JOB, dtype=dtype, offload=offload, steps=3), None, tmp_path / str(offload))[0]

    assert_identical(assemble(ranks(2, run, True)), assemble(ranks(2, run, False)))


def test_sharded_weights_load_without_an_optimizer_and_are_never_read_by_mistake(ranks, tmp_path):
    def logits(layout, save):
        job = replace(JOB, layout=layout)
        model, _ = build(job, initialize=save)
        (dc.save if save else dc.load)(model.sharded_state_dict(), tmp_path / "weights")
        if layout:
            with pytest.raises(RuntimeError, match="use sharded_state_dict"):
                model.state_dict()
        with torch.no_grad():
            return model(next(job.batches())[0].to(model.state.device)).cpu()

    (expected,) = ranks(1, logits, {}, True)
    assert_identical(ranks(3, logits, {"shard_parameters": True}, False), [expected] * 3)


@pytest.mark.parametrize("layout", [{}, {"shard_parameters": True}], ids=str)
def test_frozen_weights_stay_and_are_saved(ranks, tmp_path, layout):
    def weights(resume):
        job = replace(JOB, layout=layout)
        state = ParallelState.create(**layout)
        model = GPT(ModelConfig(**job.model), state, initialize=not resume)
        model.layers["0"].requires_grad_(False)
        optimizer = DistributedOptimizer(model, state)
        before = boxes(model.sharded_state_dict())
        if resume:
            optimizer.load_state_dict(dc.load(optimizer.sharded_state_dict(), tmp_path / "a"))
        else:
            run_batch(job, model, optimizer, next(job.batches()))
            optimizer.step()
            dc.save(optimizer.sharded_state_dict(), tmp_path / "a")
        return before, boxes(model.sharded_state_dict())

    (start, trained), (_, loaded) = (map(assemble, zip(*ranks(2, weights, r), strict=True)) for r in (False, True))
    assert_identical(loaded, trained)
    assert all(torch.equal(start[key], trained[key]) == key.startswith("layers.0.") for key in start)


def test_freezing_too_late_and_another_optimizers_state_are_errors():
    (model, optimizer), (_, other) = build(JOB), build(JOB)
    with pytest.raises(ValueError, match="not this optimizer's own"):
        optimizer.load_state_dict(other.sharded_state_dict())
    model.embedding.requires_grad_(False)
    with pytest.raises(RuntimeError, match="frozen or thawed"):
        optimizer.step()


def test_a_table_that_a_plain_module_shares_stays_whole(ranks):
    def gradients(shard):
        state = ParallelState.create(shard_parameters=shard, device="cpu")
        torch.manual_seed(0)
        model = nn.Sequential(VocabParallelEmbedding(64, 8, state), nn.Linear(8, 64, bias=False))
        model[1].weight = model[0].weight
        optimizer = DistributedOptimizer(model, state)
        model(torch.arange(5) + state.dp.rank).square().sum().backward()
        return boxes(optimizer.sharded_gradients())

    assert_identical(assemble(ranks(2, gradients, True)), assemble(ranks(2, gradients, False)))


def test_a_single_expert_for_each_token_still_trains_the_router():
    job = Job(MOE | {"moe": {"num_experts": 4, "top_k": 1, "aux_loss_weight": 0}})
    model, optimizer = build(job)
    run_batch(job, model, optimizer, next(job.batches()))
    assert assemble([boxes(optimizer.sharded_gradients())])["layers.0.mlp.router.weight"].norm() > 1e-3
