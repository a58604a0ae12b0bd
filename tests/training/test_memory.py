import math

import pytest
import torch

from mpcore import GPT, DistributedOptimizer, ParallelState, load_config
from mpcore.config import ParallelConfig
from mpcore.errors import JobError
from mpcore.training.memory import check_fits, rank_memory
from tests.training.runs import CONFIG, config_for


@pytest.mark.parametrize(("name", "parameters"), [("gpt_1b_gqa", 1_235_814_400), ("gpt_8b_gqa", 8_030_261_248)])
def test_shipped_configs_have_the_published_parameter_counts(name, parameters):
    config = load_config(CONFIG.with_stem(name))
    model = GPT(config.model, ParallelState.unconnected(ParallelConfig(), 1, 0, torch.device("meta")))
    assert sum(math.prod(shard.global_shape) for shard in model.sharded_state_dict().values()) == parameters


def test_a_model_that_cannot_fit_is_refused_with_its_need():
    config = load_config(CONFIG.with_stem("gpt_8b_gqa"), ["model.num_layers=3200", "parallel.tp=1"])
    with pytest.raises(JobError, match=r"needs at least 12,\d\d\d\.\d GiB"):
        check_fits(config, 1, 1, torch.device("cpu"))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_the_estimate_is_never_above_what_a_rank_holds(tmp_path, precision, recompute):
    config = config_for(tmp_path, f"train.precision={precision}", f"train.recompute={recompute}", "model.num_layers=16")
    state, tokens = ParallelState.create(device="cpu"), torch.zeros(2, 15, dtype=torch.int64)
    model = GPT(
        config.model, state, dtype=torch.bfloat16 if precision == "bf16" else torch.float32, recompute=recompute
    )
    buckets = DistributedOptimizer(model, state).buckets
    held = sum(
        x.nbytes for b in buckets for x in (b.weights, b.grads, b.remainder, b.exp_avg, b.exp_avg_sq) if x is not None
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        model(tokens, tokens).backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    peak = torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max()
    estimate = rank_memory(config, 1, 0)
    assert 0.97 * held <= estimate.state <= held
    assert estimate.activations <= peak
