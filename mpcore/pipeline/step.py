"""One batch, forward and backward, under any layout."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mpcore.config.layout import ScheduleName
from mpcore.models.gpt import GPT, LossFunction, check_batch
from mpcore.parallel import IGNORED
from mpcore.parallel.collectives import Pending, all_reduce
from mpcore.pipeline.executor import execute
from mpcore.pipeline.schedule import Pass, forward_only, make_schedule
from mpcore.pipeline.simulator import Exchange, program


class OverlapsReduction(Protocol):
    def final_backward(self) -> AbstractContextManager[object]: ...


def forward_backward(
    model: GPT,
    tokens: Tensor,
    labels: Tensor,
    optimizer: OverlapsReduction | None = None,
    *,
    micro_batch_size: int = 1,
    sample_ids: Tensor | None = None,
    document_starts: Tensor | None = None,
    loss_function: LossFunction | None = None,
    equal_rows: bool = False,
) -> Tensor:
    """Accumulates the gradients of a batch's mean loss, and returns that loss on every rank, with no host sync.

    `tokens` and `labels` are this data-parallel rank's whole rows; the mean is over all ranks' labels that are not
    -100. `GPT.forward` explains `sample_ids` and `document_starts`.
    Passing the `optimizer` says that its step comes next, so it can reduce gradients while backward still runs.
    `loss_function(logits, labels)` replaces the cross-entropy, and returns a micro batch's sum.
    With EP or sharded parameters the ranks first agree on a number of rows, a host sync that `equal_rows` saves.
    Under `torch.no_grad()` only the forward passes run.
    """
    check_batch(tokens, labels, sample_ids, document_starts)
    state, most = model.state, len(tokens)
    if not equal_rows and (state.ep.size > 1 or state.layout.shard_parameters):
        most = int(all_reduce(torch.full((), most, device=state.device), state.dp, dist.ReduceOp.MAX).wait())
    count, rows = micro_batching(most, micro_batch_size)

    def micro_batches(x: Tensor, filler: int) -> Tensor:
        x = x.to(state.device, non_blocking=True)
        return F.pad(x, (0, 0) * (x.dim() - 1) + (0, count * rows - len(x)), value=filler).unflatten(0, (count, rows))

    given = {"tokens": tokens, "sample_ids": sample_ids, "document_starts": document_starts}
    inputs = {name: micro_batches(x, 0) for name, x in given.items() if x is not None}
    inputs["labels"] = micro_batches(labels, IGNORED)
    batch = _BoundBatch(model, inputs, all_reduce((inputs["labels"] != IGNORED).sum(), state.dp), loss_function)
    if model.balance:
        model.balance.reset()
        inputs["tokens"] = _with_varied_filler(inputs["tokens"], inputs["labels"], model.config.vocab_size)
    actions = _program(
        state.layout.schedule, state.pp.size, state.chunks, count, state.pp.rank, torch.is_grad_enabled()
    )
    final_backward = optimizer.final_backward if optimizer else nullcontext
    losses = execute(actions, batch, state, final_backward)
    scale = batch.loss_gradient
    loss = torch.stack(losses).sum() * scale if losses else torch.zeros_like(scale)
    return all_reduce(all_reduce(loss, state.pp).wait(), state.data).wait()


def micro_batching(rows: int, micro_batch_size: int) -> tuple[int, int]:
    """The count and the size of equal micro batches that hold `rows` with the fewest filler rows."""
    count = max(-(-rows // micro_batch_size), 1)
    return count, max(-(-rows // count), 1)


def _with_varied_filler(tokens: Tensor, labels: Tensor, vocab_size: int) -> Tensor:
    """A row of one token would all go to the same experts, whose ranks would then be slow and full."""
    filler = ((tokens == 0) & (labels == IGNORED)).all(-1, keepdim=True)
    return torch.where(filler, torch.arange(tokens.shape[-1], device=tokens.device) % vocab_size, tokens)


@lru_cache(maxsize=8)
def _program(name: ScheduleName, pp: int, chunks: int, count: int, rank: int, training: bool) -> list[Pass | Exchange]:
    schedule = make_schedule(name, pp, chunks, count)
    return program(schedule if training else forward_only(schedule), pp * chunks, rank)


@dataclass
class _BoundBatch:
    model: GPT
    inputs: dict[str, Tensor]
    scored: Pending[Tensor]
    loss_function: LossFunction | None

    @cached_property
    def loss_gradient(self) -> Tensor:
        return 1 / self.scored.wait().clamp(min=1).float()

    def forward(self, chunk: int, micro_batch: int, hidden: Tensor | None) -> Tensor:
        return self.model(
            **{name: x[micro_batch] for name, x in self.inputs.items()},
            loss_function=self.loss_function,
            chunk=chunk,
            hidden=hidden,
            # Asked for late: on NCCL the count queues behind the all-gathers of the weights, which forward overlaps.
            gradient_scale=lambda: self.loss_gradient,
        )

    def empty_hidden(self, micro_batch: int) -> Tensor:
        return self.model.empty_hidden(self.inputs["tokens"][micro_batch])
