import pytest
import torch

from mpcore import GPT, DistributedOptimizer, ModelConfig, ParallelState, forward_backward
from tests.harness import LLAMA, MOE, Job, assemble, boxes, build, run_batch


def _gradients_above_frozen_layers(layout):
    state = ParallelState.create(**layout)
    model = GPT(ModelConfig(**LLAMA), state)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(("embedding", "layers.0", "layers.1")))
    optimizer, job = DistributedOptimizer(model, state), Job(LLAMA)
    run_batch(job, model, optimizer, next(job.batches()))
    return boxes(optimizer.sharded_gradients())


@pytest.mark.parametrize("layout", [{"pp": 2}, {"pp": 2, "virtual_stages": 2, "schedule": "zero_bubble"}], ids=str)
def test_a_frozen_first_stage(ranks, layout):
    actual = assemble(ranks(2, _gradients_above_frozen_layers, layout))
    torch.testing.assert_close(actual, assemble([_gradients_above_frozen_layers({})]))


def test_filler_rows_spread_over_the_experts():
    model, optimizer = build(Job(MOE))
    routes = []
    model.layers["0"].mlp.router.register_forward_hook(lambda _, __, logits: routes.append(logits.argmax(-1)))
    tokens = torch.zeros(3, 31, dtype=torch.int64)
    forward_backward(model, tokens, tokens, optimizer, micro_batch_size=2)
    real, filler = routes[-1].view(2, 31)
    assert len(real.unique()) == 1 and len(filler.unique()) > 4
