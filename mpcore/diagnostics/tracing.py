"""One rank's training step on fake tensors and a fake process group, which compute nothing and hold nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the back end
from torch._subclasses.fake_tensor import FakeTensorMode

from mpcore.config import Config
from mpcore.diagnostics.meters import MemoryMeter, Traffic, traffic_of
from mpcore.kernels import Kernels
from mpcore.parallel import ParallelState
from mpcore.pipeline.schedule import most_in_flight, rank_passes, round_lengths, shortened
from mpcore.pipeline.step import forward_backward, micro_batching
from mpcore.training.assembly import create_model, create_optimizer


class Trace(NamedTuple):
    layers: int
    state_bytes: int
    """What stays between steps."""
    peak_bytes: int
    """From start-up to the end of a step."""
    host_bytes: int
    """Offloaded state, which is in neither of the above."""
    traffic: Traffic
    micro_batches: int
    traced_micro_batches: int


def trace(config: Config, world_size: int, pp_rank: int, gpu_kernels: bool = False) -> Trace:
    """For the first rank of a pipeline stage. The process must be in no job."""
    layout, train = config.parallel, config.train
    dist.init_process_group(
        "fake", store=dist.HashStore(), rank=pp_rank * world_size // layout.pp, world_size=world_size
    )
    try:
        state = ParallelState.create(**dict(layout), device="cpu")
        count, rows = micro_batching(-(-train.global_batch_size // state.dp.size), train.micro_batch_size)
        traced, counts, marks = _enough(state, count), state.world.traffic, []
        with _kernels(gpu_kernels) as kernels, FakeTensorMode(), MemoryMeter() as meter:
            model = create_model(config, state, replace(kernels, use_fp8=train.precision == "fp8"), initialize=False)
            optimizer = create_optimizer(config, model)
            model.register_forward_pre_hook(lambda *_: marks.append(counts.copy()))
            counts.clear()
            tokens = torch.zeros(traced * rows, train.seq_length, dtype=torch.int64)
            starts = tokens.bool() if config.data.document_mask else None
            options: dict[str, Any] = {"sample_ids": tokens[:, 0], "document_starts": starts}
            forward_backward(model, tokens, tokens, optimizer, micro_batch_size=rows, equal_rows=True, **options)
            optimizer.step()
            del tokens, starts, options
            held = meter.held
    finally:
        dist.destroy_process_group()

    if traced < count:
        # The last round of forward passes is in the steady state, which the other micro batches repeat.
        length = round_lengths(layout.pp, state.chunks, traced)[-1]
        steady = marks[-1] - marks[-1 - length * state.chunks]
        counts += Counter({key: amount * (count - traced) // length for key, amount in steady.items()})
    offloaded = [(b.remainder, b.exp_avg, b.exp_avg_sq) for b in optimizer.buckets if config.optimizer.offload]
    host = sum(x.nbytes for tensors in offloaded for x in tensors if x is not None)
    return Trace(len(model.layers), held - host, meter.peak - host, host, traffic_of(counts), count, traced)


def _enough(state: ParallelState, count: int) -> int:
    """The fewest micro batches that take this rank into its steady state, where its memory peaks."""
    pp, chunks = state.pp.size, state.chunks
    if chunks > 1:
        return shortened(pp, chunks, count, rounds=3)
    passes = rank_passes(state.layout.schedule, pp, 1, shortened(pp, 1, count), state.pp.rank)
    settling = 2 if pp > 1 or state.layout.shard_parameters else 1  # for messages under way, and for prefetching
    return min(count, most_in_flight(passes) + settling)


@contextmanager
def _kernels(gpu: bool) -> Iterator[Kernels]:
    if gpu:
        # Their wrappers allocate what they would on a GPU, and launch nothing. There, weight gradients need no buffer.
        with patch("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: _in_place):
            yield replace(Kernels.triton(), add_weight_gradient_=_in_place)
    else:
        # These three loop over thousands of pieces that fit a cache. So does the CPU's attention, which is left out.
        yield Kernels(
            adamw_=_in_place,
            logit_gradient_=_in_place,
            logit_statistics=lambda logits, *_: logits.new_empty(2, len(logits), dtype=torch.float32),
        )


def _in_place(*_: object, **__: object) -> None:
    """Stands for an operation that allocates nothing."""
