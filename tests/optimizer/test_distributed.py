import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

from mpcore import ColumnParallelLinear, DistributedOptimizer, ParallelState, RowParallelLinear, forward_backward
from mpcore import dist_checkpointing as dc
from mpcore.parallel import sharded_state_dict
from mpcore.parallel.regions import own_tokens
from tests.harness import AWKWARD, LLAMA, OPTIMIZER, Job, assemble, boxes, build, run_batch

BF16 = Job(AWKWARD | {"attention_bias": True}, dtype=torch.bfloat16)


def state_boxes(optimizer):
    state = optimizer.sharded_state_dict()
    return [box for part in ("main", "exp_avg", "exp_avg_sq") for box in boxes(state[part])] + boxes(
        {"": state["step"]}
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_100_bf16_steps_equal_those_of_a_plain_fp32_main_copy(ranks):
    def both():
        job = replace(BF16, model=BF16.model | {"num_layers": 1}, steps=100, batch=2, length=8)
        (model, optimizer), (_, plain) = build(job), build(replace(job, dtype=torch.float32))
        for bucket, copy in zip(optimizer.buckets, plain.buckets, strict=True):
            copy.weights.shard.copy_(bucket.weights.shard)
        for batch in job.batches():
            run_batch(job, model, None, batch)
            for bucket, copy in zip(optimizer.buckets, plain.buckets, strict=True):
                copy.grads.copy_(bucket.grads)
            optimizer.step()
            plain.step()
        return state_boxes(optimizer), state_boxes(plain), boxes(model.sharded_state_dict())

    halved, plain, weights = map(assemble, zip(*ranks(2, both), strict=True))
    assert_identical(halved, plain)
    assert_identical(weights, {key: dc.to_bfloat16(plain[key]) for key in weights})
    assert any((plain[key] != weights[key]).any() for key in weights)


@pytest.mark.parametrize("dp", [1, 2, 4])
def test_a_bf16_parameter_takes_6_plus_10_over_dp_bytes(ranks, dp):
    def bytes_per_parameter():
        model, optimizer = build(Job(LLAMA | {"hidden_size": 128}, dtype=torch.bfloat16, bucket_size=None))
        tensors = [*model.parameters(), *(x for b in optimizer.buckets for x in vars(b).values() if torch.is_tensor(x))]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return sum(storages.values()) / sum(parameter.numel() for parameter in model.parameters())

    assert ranks(dp, bytes_per_parameter) == [pytest.approx(6 + 10 / dp, rel=0.005)] * dp


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_rank_with_a_non_finite_gradient_skips_the_step_on_all(ranks, value):
    def run(poison):
        job = replace(BF16, layout={"tp": 2, "pp": 2})
        model, optimizer = build(job)
        first, second, _ = job.batches()
        if poison:
            run_batch(job, model, None, first)
            if model.state.world.rank == 5:
                optimizer.buckets[1].grads[0] = value
            assert not optimizer.step().isfinite()
        run_batch(job, model, optimizer, second)
        assert optimizer.step().isfinite()
        return state_boxes(optimizer)

    assert_identical(assemble(ranks(8, run, True)), assemble(ranks(8, run, False)))


def test_reductions_start_during_backward_and_gathers_end_during_forward(ranks):
    def events():
        job = Job(LLAMA, micro_batch_size=7)
        model, optimizer = build(job)
        seen, last = [], optimizer.buckets[-1]
        reduce = last.reduce_gradients
        last.reduce_gradients = lambda: (seen.append("reduce"), reduce())[1]
        model.layers["0"].attention_norm.weight.register_hook(lambda _: seen.append("backward"))
        run_batch(job, model, optimizer, next(job.batches()))
        optimizer.step()
        last.weights.gathering._finish = lambda: seen.append("gathered")
        model.layers["0"].register_forward_hook(lambda *_: seen.append("forward"))
        with torch.no_grad():
            run_batch(job, model, None, next(job.batches()))
        return seen

    assert ranks(2, events) == [["reduce", "backward", "forward", "gathered"]] * 2


def test_weights_loaded_after_the_optimizer_was_built_survive_a_step_at_rate_0(tmp_path):
    model, optimizer = build(BF16)
    dc.save(model.sharded_state_dict(), tmp_path / "start")
    start = assemble([boxes(model.sharded_state_dict())])
    first, second, _ = BF16.batches()
    run_batch(BF16, model, optimizer, first)
    optimizer.step()  # leaves remainders behind, also under the biases that are about to be zero again
    dc.load(model.sharded_state_dict(), tmp_path / "start")
    run_batch(BF16, model, optimizer, second)
    optimizer.step(lr=0)
    assert_identical(assemble([boxes(model.sharded_state_dict())]), start)


def test_a_model_and_its_optimizer_save_each_weight_once(tmp_path):
    model, optimizer = build(BF16)
    dc.save({"model": model.sharded_state_dict(), "optimizer": optimizer.sharded_state_dict()}, tmp_path / "both")
    assert_identical(dc.load_plain_tensors(tmp_path / "both"), assemble([state_boxes(optimizer)]))


def train_other_model(tp, sequence_parallel):
    state = ParallelState.create(tp, sequence_parallel=sequence_parallel, device="cpu")
    torch.manual_seed(state.world.rank)  # a careless user: the optimizer has to make the ranks agree
    layers = [ColumnParallelLinear(6, 11, state, bias=True), nn.Tanh(), RowParallelLinear(11, 6, state, bias=True)]
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), *layers)
    optimizer = DistributedOptimizer(model, state, OPTIMIZER)
    weights = boxes(sharded_state_dict(model, state))
    x = torch.linspace(-1, 1, 48).view(8, 6).square().chunk(state.dp.size)[state.dp.rank]
    model(own_tokens(x, state)).square().sum().backward()
    return weights, boxes(optimizer.sharded_gradients())


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_a_model_of_parallel_and_plain_layers_matches_torch(ranks, sequence_parallel):
    weights, gradients = map(assemble, zip(*ranks(4, train_other_model, 2, sequence_parallel), strict=True))
    plain = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 6))
    plain.load_state_dict(weights)
    plain(torch.linspace(-1, 1, 48).view(8, 6).square()).square().sum().backward()
    torch.testing.assert_close(gradients, {name: p.grad for name, p in plain.named_parameters()}, rtol=1e-4, atol=1e-8)


def test_misuse_is_an_error():
    job = Job(LLAMA)
    model, optimizer = build(job)
    batch = next(job.batches())
    with pytest.raises(ValueError, match="same shape"):
        forward_backward(model, batch[0], batch[1][:-1])
    with pytest.raises(ValueError, match="same shape"):
        model(batch[0], batch[1][:, :-1])
    run_batch(job, model, optimizer, batch)
    with pytest.raises(RuntimeError, match="after gradients were reduced"):
        run_batch(job, model, optimizer, batch)
    model.double()
    with pytest.raises(RuntimeError, match="has left this optimizer"):
        optimizer.step()
    with pytest.raises(ValueError, match="all fp32 or all bf16"):
        DistributedOptimizer(model, model.state)


def test_a_second_optimizer_takes_over_and_the_first_is_freed(deterministic):
    job = Job(LLAMA)
    (model, first), (control, expected) = build(job), build(job)
    second = DistributedOptimizer(model, model.state, OPTIMIZER)
    run_batch(job, model, second, next(job.batches()))
    run_batch(job, control, expected, next(job.batches()))
    assert_identical(assemble([boxes(second.sharded_gradients())]), assemble([boxes(expected.sharded_gradients())]))
    moments = weakref.ref(first.buckets[1].exp_avg)
    del first
    gc.collect()
    assert moments() is None
    assert model.embedding.gradient_buffer is not None
    del second
    gc.collect()
    tokens, labels, _ = (x.to(model.state.device) for x in next(job.batches()))
    loss = model(tokens, labels)
    loss.backward(retain_graph=True)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_zero_grad_discards_a_batch(ranks):
    def gradients(discard):
        job = Job(LLAMA)
        model, optimizer = build(job)
        first, second, _ = job.batches()
        if discard:
            run_batch(job, model, optimizer, first)
            optimizer.zero_grad()
        run_batch(job, model, optimizer, second)
        return boxes(optimizer.sharded_gradients())

    assert_identical(assemble(ranks(2, gradients, True)), assemble(ranks(2, gradients, False)))
