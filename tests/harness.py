"""Trains a small GPT for a few steps on any layout, and returns what happened under logical names."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch

from mpcore import GPT, DistributedOptimizer, ModelConfig, OptimizerConfig, ParallelState, forward_backward
from mpcore.kernels import Kernels
from mpcore.parallel.collectives import Pending

LLAMA = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 64,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "vocab_size": 128,
    "init_std": 0.1,
}
# Nothing here divides by 2, 3 or 4, the heads are wider than hidden / heads, and TP 4 has to share KV heads.
AWKWARD = LLAMA | {
    "num_layers": 5,
    "hidden_size": 35,
    "ffn_hidden_size": 53,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "head_size": 6,
    "vocab_size": 131,
    "tie_embeddings": True,
}
GPT2 = LLAMA | {
    "num_query_groups": 8,
    "normalization": "layernorm",
    "activation": "gelu_tanh",
    "position_embedding": "learned",
    "max_position_embeddings": 31,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_embeddings": True,
}
MOE = AWKWARD | {"num_layers": 3, "moe": {"num_experts": 8, "top_k": 2, "aux_loss_weight": 0.5}}
# The clip always fires. A large eps keeps Adam from blowing up the rounding noise of gradients that are nearly zero.
OPTIMIZER = OptimizerConfig(lr=1e-2, eps=1e-4, clip_grad=0.05)


@dataclass
class Job:
    model: dict
    layout: dict = field(default_factory=dict)
    steps: int = 3
    batch: int = 7
    length: int = 31
    micro_batch_size: int = 2
    dtype: torch.dtype = torch.float32
    recompute: str = "selective"
    kernels: str = "default"
    bucket_size: int | None = 5000
    offload: bool = False
    documents: bool = False
    precision: str = "bf16"
    backend: str = "native"

    def document_starts(self, tokens):
        return tokens % 7 == 0 if self.documents else None

    def batches(self):
        """Rows have from 1 to all of their tokens scored."""
        generator = torch.Generator().manual_seed(0)
        for step in range(self.steps):
            text = torch.randint(self.model["vocab_size"], (self.batch, self.length + 1), generator=generator)
            scored = torch.linspace(1, self.length, self.batch).roll(step)
            labels = text[:, 1:].masked_fill(torch.arange(self.length) >= scored[:, None], -100)
            yield text[:, :-1], labels, torch.arange(self.batch) + step * self.batch


@contextmanager
def settled_collectives():
    """For measuring memory: gloo's thread keeps a tensor alive for a moment after its collective has ended."""
    wait = Pending.wait

    def wait_and_yield(pending):
        communicates, result = bool(pending._works), wait(pending)
        time.sleep(0.002 * communicates)
        return result

    with mock.patch.object(Pending, "wait", wait_and_yield):
        yield


def boxes(shards):
    """Copies of a rank's shards, for `assemble`."""
    flat = [shard for value in shards.values() for shard in (value if isinstance(value, list) else [value])]
    everything = [(shard, shard.data[(slice(None),) * len(shard.global_shape)]) for shard in flat]
    return [(shard.key, shard.global_shape, shard.global_offset, data.cpu().clone()) for shard, data in everything]


def assemble(boxes_by_rank):
    """Whole tensors. It fails on a gap, and where replicas differ in any bit."""
    whole, filled = {}, {}
    for key, shape, offset, data in (box for rank in boxes_by_rank for box in rank):
        index = tuple(slice(start, start + n) for start, n in zip(offset, data.shape, strict=True))
        target = whole.setdefault(key, data.new_zeros(shape))[index]
        seen = filled.setdefault(key, torch.zeros(shape, dtype=torch.bool))[index]
        assert torch.equal(target[seen], data[seen]), f"replicas of {key} differ"
        target.copy_(data)
        seen.fill_(True)
    assert all(mask.all() for mask in filled.values())
    return whole


def build(job, initialize=True):
    state = ParallelState.create(**job.layout)
    kernels = Kernels.select(state.device, job.kernels == "compiled", precision=job.precision, backend=job.backend)
    kernels = Kernels.triton() if job.kernels == "triton" else kernels
    config = ModelConfig(**job.model)
    model = GPT(config, state, dtype=job.dtype, recompute=job.recompute, kernels=kernels, initialize=initialize)
    settings = OPTIMIZER.model_copy(update={"offload": job.offload})
    optimizer = DistributedOptimizer(
        model, state, settings, kernels=kernels, overlap_gather=True, bucket_size=job.bucket_size
    )
    return model, optimizer


def run_batch(job, model, optimizer, batch, **options):
    tokens, labels, ids = (x.tensor_split(model.state.dp.size)[model.state.dp.rank] for x in batch)
    options |= {
        "micro_batch_size": job.micro_batch_size,
        "sample_ids": ids,
        "document_starts": job.document_starts(tokens),
    }
    return forward_backward(model, tokens, labels, optimizer, **options)


def _train_rank(job):
    model, optimizer = build(job)
    record = {"initial": boxes(model.sharded_state_dict()), "losses": [], "norms": [], "gradients": [], "loads": []}
    for batch in job.batches():
        record["losses"].append(run_batch(job, model, optimizer, batch).item())
        if model.balance:
            record["loads"].append([x.tolist() for x in model.balance.load()])
        record["gradients"].append(boxes(optimizer.sharded_gradients()))
        record["norms"].append(optimizer.step().item())
    with torch.no_grad():
        record["losses"].append(run_batch(job, model.eval(), None, batch).item())
    return record | {"final": boxes(model.sharded_state_dict())}


def train(job, ranks=None, world_size=1):
    """Losses (the last is an evaluation), norms, each step's gradients, and the initial and final weights."""
    records = ranks(world_size, _train_rank, job) if ranks else [_train_rank(job)]
    for name in ("losses", "norms", "loads"):
        assert all(record[name] == records[0][name] for record in records), f"the ranks' {name} differ"
    return {
        "losses": records[0]["losses"],
        "norms": records[0]["norms"],
        "loads": records[0]["loads"],
        "gradients": [assemble(step) for step in zip(*(record["gradients"] for record in records), strict=True)],
        **{name: assemble(record[name] for record in records) for name in ("initial", "final")},
    }


def assert_matches(actual, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its own largest element."""
    torch.testing.assert_close(actual["initial"], expected["initial"], rtol=0, atol=0)
    for name in ("losses", "norms", "loads"):
        torch.testing.assert_close(actual[name], expected[name], rtol=tolerance, atol=0)
    for step, (ours, theirs) in enumerate(zip(actual["gradients"], expected["gradients"], strict=True)):
        assert ours.keys() == theirs.keys()
        for key, gradient in theirs.items():
            # Without RoPE, softmax cancels a bias on the keys: its gradient is rounding noise, on the scale of q's.
            scale = theirs[key.replace(".k.bias", ".q.bias")].abs().max().clamp(min=1e-30)  # an idle expert
            error = (ours[key] - gradient).abs().max() / scale
            assert error <= tolerance, f"step {step + 1}: the gradient of {key} is off by {error:.1e}"
    torch.testing.assert_close(actual["final"], expected["final"], rtol=tolerance, atol=tolerance)
