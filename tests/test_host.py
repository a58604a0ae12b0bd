"""What a step asks of the host: it reads no value of the device, and compiles only at first."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from mpcore import GPT, DistributedOptimizer, ModelConfig, OptimizerConfig, ParallelState, forward_backward
from mpcore.kernels import Kernels
from tests.harness import AWKWARD, GPT2, LLAMA, Job, build, run_batch


@contextmanager
def fake_job(world_size, rank):
    dist.init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def gpu_kernels(monkeypatch):
    """The GPU's table, whose Triton launches do nothing."""
    jit = pytest.importorskip("triton.runtime.jit")
    monkeypatch.setattr(jit.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    return Kernels.triton()


def fake_step(kernels, model, layout=None, offload=False, recompute="selective"):
    """A fake tensor has no values, so any read of one raises."""
    state = ParallelState.create(**layout or {}, device="cpu")
    with FakeTensorMode():
        config = ModelConfig(**model | {"num_layers": 2, "dropout": 0.1})
        gpt = GPT(config, state, dtype=torch.bfloat16, recompute=recompute, kernels=kernels, initialize=False)
        optimizer = DistributedOptimizer(gpt, state, OptimizerConfig(offload=offload), kernels=kernels)
        tokens, ids = torch.zeros(2, 8, dtype=torch.int64), torch.arange(2)
        return forward_backward(gpt, tokens, tokens, optimizer, sample_ids=ids, equal_rows=True), optimizer.step()


@pytest.mark.parametrize(("model", "fp8"), [(AWKWARD, True), (GPT2, False)], ids=["llama_fp8", "gpt2_bf16"])
def test_a_dense_step_reads_no_value(gpu_kernels, model, fp8):
    loss, norm = fake_step(replace(gpu_kernels, use_fp8=fp8), model, offload=fp8, recompute="full")
    assert loss.shape == norm.shape == ()


@pytest.mark.parametrize("rank", [0, 15], ids=["first_stage", "last_stage"])
def test_nor_does_it_on_many_ranks(gpu_kernels, rank):
    layout = {"tp": 2, "pp": 2, "cp": 2, "schedule": "zero_bubble", "shard_parameters": bool(rank)}
    with fake_job(16, rank):
        loss, norm = fake_step(replace(gpu_kernels, use_fp8=bool(rank)), AWKWARD, layout)
    assert loss.shape == norm.shape == ()


def test_a_read_would_be_seen(gpu_kernels):
    """The CPU's AdamW asks whether to skip the step."""
    with pytest.raises(DataDependentOutputException):
        fake_step(replace(gpu_kernels, adamw_=Kernels.adamw_), LLAMA)


def graphs_after_each_step(job):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        model, optimizer = build(job)
    # Past its limit Dynamo would stop compiling, and the count would stop with it.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for step, batch in enumerate(job.batches()):
            run_batch(job, model, optimizer, batch)
            optimizer.step(lr=1e-3 / (1 + step))
            counts.append(len(graphs))
    return counts


@pytest.mark.parametrize(
    ("model", "options"),
    [(LLAMA | {"qk_norm": True}, {"precision": "fp8"}), (GPT2 | {"dropout": 0.1}, {"recompute": "full"})],
    ids=["llama", "gpt2"],
)
def test_graphs_grow_neither_with_steps_nor_with_depth(model, options):
    job = Job(model, kernels="compiled", dtype=torch.bfloat16, batch=3, length=8, **options)
    shallow, deep = (graphs_after_each_step(replace(job, model=model | {"num_layers": n})) for n in (2, 12))
    assert shallow == deep == [shallow[0]] * job.steps
    assert shallow[0] > 0 or torch.cuda.is_available()  # there a Llama needs only Triton's kernels
