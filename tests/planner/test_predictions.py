"""Predicted bytes against those that the real code holds and sends."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from mpcore import Config, forward_backward, load_config, parallelize
from mpcore.diagnostics.meters import MemoryMeter, recorded_traffic
from mpcore.diagnostics.tracing import trace
from mpcore.planner.layout import Candidate, Layout
from mpcore.planner.memory import rank_memory
from mpcore.planner.traffic import step_traffic
from mpcore.training import assembly
from mpcore.training.watchdog import Heartbeat
from tests.harness import GPT2, LLAMA, settled_collectives

CONFIGS = Path(__file__).parents[2] / "configs"
SIZES = {"hidden_size": 64, "ffn_hidden_size": 224, "num_attention_heads": 4, "vocab_size": 250}
DENSE = LLAMA | SIZES | {"num_query_groups": 2}
TIED = GPT2 | SIZES | {"num_query_groups": 4, "max_position_embeddings": 256}
MOE = DENSE | {"num_layers": 2, "init_std": 0.02, "moe": {"num_experts": 4}}

LAYOUTS = {  # ranks, model, precision, batch, layout
    "dp with filler": (2, DENSE, "fp32", 3, Layout(recompute="none", micro_batch_size=2)),
    "tp over shared kv heads": (4, DENSE, "fp32", 2, Layout(tp=4, micro_batch_size=2)),
    "tp without sp": (2, DENSE, "fp32", 2, Layout(tp=2, sequence_parallel=False, recompute="full")),
    "tied pp": (2, TIED | {"dropout": 0.1}, "fp32", 3, Layout(pp=2)),
    "interleaved": (2, DENSE, "bf16", 4, Layout(pp=2, virtual_stages=2)),
    "zero bubble with tp": (4, DENSE, "fp32", 4, Layout(tp=2, pp=2, schedule="zero_bubble")),
    "cp": (4, DENSE, "fp32", 4, Layout(cp=4, micro_batch_size=4)),
    "hybrid sharding": (4, DENSE, "fp32", 16, Layout(shard_parameters=True, shard_group_size=2, micro_batch_size=4)),
    "sharded pp": (4, DENSE, "fp32", 12, Layout(pp=2, shard_parameters=True, micro_batch_size=2)),
    "ep with tp": (4, MOE, "fp32", 4, Layout(tp=2, ep=2, micro_batch_size=2)),
    "fp8 with tp": (2, DENSE | {"num_layers": 2}, "fp8", 2, Layout(tp=2, micro_batch_size=2)),
}


class Measured(NamedTuple):
    pp_rank: int
    state: int
    beyond_state: int
    traffic: Counter


def take_step(config, model, optimizer, meter):
    shape = (-(-config.train.global_batch_size // model.state.dp.size), config.train.seq_length)
    tokens = torch.randint(config.model.vocab_size, shape, generator=torch.Generator().manual_seed(model.state.dp.rank))
    options = {"micro_batch_size": config.train.micro_batch_size, "sample_ids": torch.arange(len(tokens))}
    with meter:
        forward_backward(model, tokens, tokens, optimizer, equal_rows=True, **options)
    optimizer.step()
    optimizer.synchronize()


def measure(config):
    state = assembly.create_state(config, Heartbeat(), torch.device("cpu"))
    model = assembly.create_model(config, state, assembly.select_kernels(config, state.device), initialize=True)
    optimizer = assembly.create_optimizer(config, model)
    for _ in range(2 if config.parallel.shard_parameters else 0):  # prefetching learns from these
        take_step(config, model, optimizer, torch.enable_grad())
    with settled_collectives(), recorded_traffic(state) as traffic:
        take_step(config, model, optimizer, meter := MemoryMeter())
    held = [x for b in optimizer.buckets for x in (b.weights.shard, b.grad_shard, b.remainder, b.exp_avg, b.exp_avg_sq)]
    state_bytes = sum(x.untyped_storage().nbytes() for x in held if x is not None)
    return Measured(state.pp.rank, state_bytes, meter.peak, Counter({key: size.bytes for key, size in traffic.items()}))


@pytest.mark.parametrize("name", LAYOUTS)
def test_state_and_traffic_are_exact_and_the_peak_is_within_5_percent(ranks, name):
    world_size, model, precision, batch, layout = LAYOUTS[name]
    train = {"seq_length": 255, "global_batch_size": batch, "precision": precision, "compile": False}
    settings = {"output_dir": "unused", "model": model, "train": train, "data": {"train": "demo"}}
    config = layout.applied_to(Config.parse(settings))
    measured, run = ranks(world_size, measure, config), Candidate.of(config, world_size, "cpu")
    assert step_traffic(run) == sum((rank.traffic for rank in measured), Counter())
    for pp_rank in range(layout.pp):
        memory, stage = rank_memory(run, pp_rank), [rank for rank in measured if rank.pp_rank == pp_rank]
        assert {rank.state for rank in stage} == {memory.state}
        peak = sum(rank.beyond_state for rank in stage) / len(stage)  # experts' loads differ between ranks
        print(f"{name}, stage {pp_rank}: {(memory.total - memory.state) / peak - 1:+.1%}")
        assert memory.total - memory.state == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(
    ("name", "world_size", "pp_rank", "layout", "more"),
    [
        ("gpt_8b_gqa", 8, 0, Layout(shard_parameters=True, recompute="none"), ""),
        ("gpt_8b_gqa", 16, 1, Layout(tp=4, pp=2, cp=2, schedule="zero_bubble"), ""),
        ("moe_8x7b", 8, 0, Layout(ep=8, recompute="full"), ""),
        ("moe_8x7b", 8, 0, Layout(ep=2, shard_parameters=True), ""),
        ("gpt_1b_gqa", 8, 0, Layout(), "model.dropout=0.1 model.vocab_size=1000 train.compile=false"),
    ],
)
def test_the_gpu_kernels_peak_at_full_width_is_within_5_percent(name, world_size, pp_rank, layout, more):
    pytest.importorskip("triton")
    shorter = ["model.num_layers=6", "train.global_batch_size=8", *more.split()]
    config = layout.applied_to(load_config(CONFIGS / f"{name}.yaml", shorter))
    memory = rank_memory(Candidate.of(config, world_size, "h100"), pp_rank)
    traced = trace(config, world_size, pp_rank, gpu_kernels=True)
    print(f"{name}: {(memory.total - memory.state) / (traced.peak_bytes - memory.state) - 1:+.1%}")
    assert memory.total - memory.state == pytest.approx(traced.peak_bytes - memory.state, rel=0.05)


def peak_on_a_gpu(config):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    config, model, optimizer = parallelize(config)
    for _ in range(2):
        take_step(config, model, optimizer, torch.enable_grad())
    run = Candidate.of(config, 1, model.state.device)
    return rank_memory(run, 0).total, torch.cuda.max_memory_allocated() - before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "setting", ["train.recompute=none", "train.recompute=selective", "train.recompute=full", "optimizer.offload=true"]
)
def test_a_gpus_peak_is_within_5_percent(ranks, setting):
    config = load_config(CONFIGS / "gpt_1b_gqa.yaml", ["model.num_layers=8", "train.global_batch_size=4", setting])
    ((predicted, measured),) = ranks(1, peak_on_a_gpu, config)
    assert predicted == pytest.approx(measured, rel=0.05)
