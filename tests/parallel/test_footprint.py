"""What each axis saves, measured on every rank."""

from dataclasses import replace

import pytest
import torch

from mpcore.diagnostics.meters import MemoryMeter, recorded_traffic
from tests.harness import LLAMA, Job, build, run_batch, settled_collectives

WIDE = LLAMA | {"num_layers": 12, "hidden_size": 128, "ffn_hidden_size": 384}
LAYER = 128 * (128 + 2 * 64 + 128 + 3 * 384)
PARAMETERS = 12 * LAYER + 2 * 128 * 128


def kept_for_backward(job):
    model, _ = build(job)
    tokens, labels, _ = (x.to(model.state.device) for x in next(job.batches()))
    with settled_collectives(), MemoryMeter(model.state.device.type) as meter:
        loss = model(tokens, labels)
    assert loss.requires_grad
    return meter.held


@pytest.mark.parametrize("cp", [2, 4])
def test_saved_activations_fall_as_1_over_cp(ranks, cp):
    job = Job(WIDE, batch=2, length=64, dtype=torch.bfloat16)
    alone, *_ = ranks(cp, kept_for_backward, job)  # on the same kind of device
    assert ranks(cp, kept_for_backward, replace(job, layout={"cp": cp})) == [pytest.approx(alone / cp, rel=0.01)] * cp


@pytest.mark.parametrize("ep", [1, 2, 4])
def test_expert_weights_fall_as_1_over_ep(ranks, ep):
    def expert_elements():
        model, _ = build(Job(LLAMA | {"moe": {"num_experts": 8}}, {"ep": ep}), initialize=False)
        return sum(p.numel() for name, p in model.named_parameters() if ".mlp.up" in name or ".mlp.down" in name)

    assert ranks(4, expert_elements) == [4 * 8 * 3 * 32 * 64 // ep] * 4


def state_and_peak(layout):
    job = Job(WIDE, layout, steps=2, batch=8, length=2, micro_batch_size=1, dtype=torch.bfloat16)
    with MemoryMeter("cuda" if torch.cuda.device_count() >= torch.distributed.get_world_size() else "cpu") as meter:
        model, optimizer = build(job, initialize=False)
        state = meter.held
        for batch in job.batches():
            run_batch(job, model, optimizer, batch)
            optimizer.zero_grad()
    return state, meter.peak


@pytest.mark.parametrize(("dp", "group"), [(2, 2), (4, 4), (4, 2)])
def test_sharded_state_is_16_over_dp_bytes_and_two_layers(ranks, dp, group):
    for state, peak in ranks(dp, state_and_peak, {"shard_parameters": True, "shard_group_size": group}):
        assert state == pytest.approx(16 / group * PARAMETERS, rel=0.01)
        # Two layers' weights and gradients; then gloo's copy of one gradient, and a CPU's bf16 product for one matrix.
        assert peak - state <= (2 * 6 + 4 + 2) * LAYER


@pytest.mark.parametrize(("recompute", "tied"), [("selective", False), ("full", False), ("selective", True)])
def test_each_layer_is_gathered_ahead_and_once_in_each_pass(ranks, recompute, tied):
    def gathers():
        job = Job(LLAMA | {"tie_embeddings": tied}, {"shard_parameters": True}, batch=4, recompute=recompute)
        model, optimizer = build(job)
        late = []
        for layer in model.layers.values():
            flat = layer.attention.qkv.flat
            layer.register_forward_pre_hook(lambda *_, flat=flat: late.append(flat.gathering is None))
        for batch in job.batches():
            with recorded_traffic(model.state) as traffic:
                run_batch(job, model, optimizer, batch)
                optimizer.step()
        return any(late), traffic["all_gather", "dp"].calls

    for late, calls in ranks(2, gathers):
        assert not late
        assert calls <= 2 * 4 + 3 + 1  # the layers both ways, the tables, and the bucket of norms
