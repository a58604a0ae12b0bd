"""FP8 training against an emulation that shares no code with it, on real ranks."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from mpcore import ColumnParallelLinear, ParallelState, RowParallelLinear
from mpcore.kernels import Kernels
from mpcore.kernels.grouped import Groups
from mpcore.parallel.experts import ExpertLinear
from mpcore.parallel.regions import own_tokens
from tests.harness import AWKWARD, MOE, Job, build, run_batch, train
from tests.oracle import train_with_transformers

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
)
JOBS = {
    name: Job(model | {"num_layers": 2}, steps=1, length=7, precision="fp8")
    for name, model in (("dense", AWKWARD), ("experts", MOE))
}


def rounded(x, mantissa_bits, least_exponent, largest):
    """To the nearest FP8 number, times the least power of two under which all of `x` fits."""
    if not x.any():
        return x
    scale = 2.0 ** math.ceil(math.log2(x.abs().max() / largest))
    spacing = 2 ** ((x.double().abs() / scale).log2().floor().clamp(min=least_exponent) - mantissa_bits) * scale
    return ((x / spacing).round() * spacing).to(x.dtype)


class EmulatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = rounded(x, 3, -6, 448), rounded(weight, 3, -6, 448)
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, rounded(grad, 2, -14, 57344)
        return grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


class EmulatedBlocks(torch.overrides.TorchFunctionMode):
    """Every linear layer of transformers but the output layer and the routers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and len(args[1]) not in (MOE["vocab_size"], MOE["moe"]["num_experts"]):
            return EmulatedLinear.apply(*args[:2])
        return function(*args, **(kwargs or {}))


def distance(ours, theirs):
    (ours,), (theirs,) = ours["gradients"], theirs["gradients"]
    return torch.stack([(ours[key] - gradient).norm() for key, gradient in theirs.items()]).norm()


@cache
def emulated(name):
    """And how far that is from training in fp32."""
    initial = train(JOBS[name])["initial"]
    with EmulatedBlocks():
        record = train_with_transformers(JOBS[name], initial)
    return record, distance(record, train_with_transformers(JOBS[name], initial))


@pytest.mark.parametrize(
    ("name", "world_size", "layout", "recompute"),
    [
        ("dense", 1, {}, "none"),
        ("dense", 2, {"tp": 2, "sequence_parallel": False}, "full"),
        ("dense", 4, {"tp": 2, "pp": 2, "schedule": "zero_bubble"}, "selective"),
        ("dense", 4, {"tp": 2, "cp": 2, "shard_parameters": True}, "full"),
        ("experts", 1, {}, "selective"),
        ("experts", 4, {"tp": 2, "ep": 2}, "full"),
        ("experts", 4, {"pp": 2, "schedule": "zero_bubble", "shard_parameters": True}, "selective"),
    ],
    ids=str,
)
def test_a_model_matches_the_emulation(ranks, name, world_size, layout, recompute):
    """The last bit of an fp32 sum can tip a later rounding, so only single layers are compared more closely."""
    actual = train(replace(JOBS[name], layout=layout, recompute=recompute), ranks if layout else None, world_size)
    expected, fp8_error = emulated(name)
    # A GPU's tensor cores sum in fewer bits, and tip many more.
    assert distance(actual, expected) < fp8_error / (1 if torch.cuda.device_count() >= world_size else 4)


def skewed(*shape):
    """Most of it underflows with a scale for the whole, and would not with one for a part."""
    rows, columns = (torch.logspace(0, -10, n) for n in (shape[0], shape[-1]))
    return torch.randn(shape) * rows.view(-1, *[1] * (len(shape) - 1)) * columns


def assert_same(actual, expected):
    """A GPU's tensor cores sum in fewer bits. What underflows is exactly zero."""
    tolerance = 2e-3 if actual.is_cuda else 1e-6
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())
    assert actual.is_cuda or torch.equal(actual == 0, expected == 0)


def fp8_layer(kind, sequence_parallel, *sizes, **options):
    state = ParallelState.create(2, sequence_parallel=sequence_parallel)
    return kind(*sizes, state, kernels=Kernels.select(state.device, precision="fp8"), **options), state


def check_layer(row, sequence_parallel):
    torch.manual_seed(0)
    layer, state = fp8_layer(RowParallelLinear if row else ColumnParallelLinear, sequence_parallel, 48, 80)
    x, weight, grad = skewed(6, 3, 48).requires_grad_(), skewed(80, 48).requires_grad_(), skewed(6, 3, 80)
    out = EmulatedLinear.apply(x, weight)
    out.backward(grad)

    def share(whole, features):
        whole = whole.detach()
        return whole.chunk(2, dim=-1)[state.tp.rank] if features else own_tokens(whole, state)

    layer.weight.detach().copy_(weight.detach().chunk(2, dim=row)[state.tp.rank])
    mine = share(x, row).to(state.device).requires_grad_()
    result = layer(mine).mul_(1)  # an output may be changed in place
    result.backward(share(grad, not row).to(state.device))
    assert_same(result, share(out, not row))
    assert_same(mine.grad, share(x.grad, row))
    assert_same(layer.weight.grad, weight.grad.chunk(2, dim=row)[state.tp.rank])

    mine.detach()[0, 0, 0] = -math.nan if state.tp.rank else 0
    assert layer(mine).isnan().all()


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("row", [0, 1], ids=["column", "row"])
def test_tp_ranks_round_as_one_process_does(ranks, row, sequence_parallel):
    ranks(2, check_layer, row, sequence_parallel)


def check_experts(sizes):
    torch.manual_seed(0)
    layer, state = fp8_layer(ExpertLinear, True, 35, 48, 3, ["up"])
    magnitudes = torch.tensor([1, 1e-5, 1e4])
    weight = (torch.stack([skewed(48, 35) for _ in sizes]) * magnitudes[:, None, None]).requires_grad_()
    x, grad = (torch.cat([skewed(n, width) * m for n, m in zip(sizes, magnitudes, strict=True)]) for width in (35, 48))
    out = torch.cat([EmulatedLinear.apply(*pair) for pair in zip(x.split(sizes), weight, strict=True)])
    out.backward(grad)

    def share(whole):
        return whole.detach().chunk(2, dim=1)[state.tp.rank]

    layer.weight.detach().copy_(share(weight).flatten(0, 1))
    result = layer(x.to(state.device), Groups(sizes, torch.tensor(sizes).cumsum(0)))
    result.backward(share(grad).to(state.device))
    pairs = [*zip(result.split(sizes), share(out).split(sizes), strict=True)]
    for actual, expected in [*pairs, *zip(layer.weight.grad.chunk(3), share(weight.grad), strict=True)]:
        if len(expected):
            assert_same(actual, expected)


@pytest.mark.parametrize("sizes", [[5, 17, 1], [0, 3, 0]], ids=str)
def test_each_expert_has_its_own_scales(ranks, sizes):
    ranks(2, check_experts, sizes)


def test_weights_are_cast_once_a_step_and_never_stale():
    job = replace(JOBS["dense"], steps=2, dtype=torch.bfloat16, recompute="full")
    (model, optimizer), casts = build(job), Counter()
    layer = model.layers["0"].mlp.down
    kernels = layer.kernels

    def to_fp8(x, *rest):
        casts[x.data_ptr()] += 1
        return kernels.to_fp8(x, *rest)

    layer.kernels = replace(kernels, to_fp8=to_fp8)
    for batch in job.batches():
        run_batch(job, model, optimizer, batch)
        optimizer.step()
    assert casts[layer.weight.data_ptr()] == job.steps

    x = torch.randn(5, layer.weight.shape[1], device=layer.weight.device)
    for change in (optimizer.step, lambda: layer.load_state_dict({"weight": layer.weight.flip(0)})):
        layer(x).sum().backward()
        change()
        assert_same(layer(x), EmulatedLinear.apply(x.cpu(), layer.weight.detach().float().cpu()))


@pytest.mark.parametrize("sharded", [False, True], ids=["resident", "sharded"])
def test_ranks_keep_no_cast_of_weights_that_a_peer_has_updated(ranks, sharded):
    def losses():
        job = replace(JOBS["dense"], layout={"shard_parameters": sharded}, batch=2, dtype=torch.bfloat16)
        (model, optimizer), (batch,) = build(job), job.batches()
        before = run_batch(job, model, optimizer, batch).item()
        optimizer.step()
        with torch.no_grad():
            after = run_batch(job, model, None, batch).item()
            for module in model.modules():
                module.weight_cache = None
            return before, after, run_batch(job, model, None, batch).item()

    for before, after, afresh in ranks(2, losses):
        assert before != after == afresh


def test_the_output_layer_is_not_in_fp8():
    model, _ = build(JOBS["dense"])
    x = torch.randn(5, model.config.hidden_size, device=model.state.device)
    torch.testing.assert_close(model.embedding.logits(x), x @ model.embedding.weight[: model.config.vocab_size].T)
