"""Runs any rank's program of passes and exchanges."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

import torch
from torch import Tensor

from mpcore.parallel import ParallelState
from mpcore.parallel.collectives import Pending, exchange
from mpcore.parallel.deferral import DeferredWork
from mpcore.pipeline.schedule import Kind, Pass, deferring_stages
from mpcore.pipeline.simulator import Exchange

_OPEN_EXCHANGES = 4  # older ones are waited for, which frees what they sent


class Stages(Protocol):
    """This rank's part of a model, bound to one batch."""

    def forward(self, chunk: int, micro_batch: int, hidden: Tensor | None) -> Tensor:
        """The next stage's input or, from the last stage, the loss."""

    def empty_hidden(self, micro_batch: int) -> Tensor: ...

    @property
    def loss_gradient(self) -> Tensor: ...


def execute(
    actions: list[Pass | Exchange],
    model: Stages,
    state: ParallelState,
    final_backward: Callable[[], AbstractContextManager[object]],
) -> list[Tensor]:
    """Returns this rank's losses. Each stage's last backward pass runs inside `final_backward()`."""
    pp, stages = state.pp, state.pp.size * state.chunks
    passes = [action for action in actions if isinstance(action, Pass)]
    last_backward = {step.stage: step for step in passes if step.kind == Kind.BACKWARD}
    deferring = deferring_stages(passes)
    inbox: dict[Pass, tuple[Tensor, Pending[None]]] = {}
    outbox: dict[Pass, Tensor] = {}
    graphs: dict[tuple[int, int], tuple[Tensor | None, torch.autograd.graph.GradientEdge]] = {}
    owed: dict[tuple[int, int], DeferredWork] = {}
    open_exchanges: deque[Pending[None]] = deque()
    losses = []

    def post(action: Exchange) -> None:
        sends = [(outbox.pop(step).contiguous(), step.stage % pp.size) for step in action.sends]
        receives = [
            (model.empty_hidden(step.micro_batch), (step.stage + (1 if step.kind == Kind.BACKWARD else -1)) % pp.size)
            for step in action.receives
        ]
        pending = exchange(sends, receives, pp)
        inbox.update({step: (buffer, pending) for step, (buffer, _) in zip(action.receives, receives, strict=True)})
        open_exchanges.append(pending)
        if len(open_exchanges) > _OPEN_EXCHANGES:
            open_exchanges.popleft().wait()

    def take(step: Pass) -> Tensor:
        buffer, pending = inbox.pop(step)
        pending.wait()
        return buffer

    def forward(step: Pass) -> None:
        hidden = take(step).requires_grad_(bool(last_backward)) if step.stage else None
        output = model.forward(step.stage // pp.size, step.micro_batch, hidden)
        if last_backward and output.requires_grad:
            # The edge alone is enough for backward, so the output is freed once it is sent.
            graphs[step.stage, step.micro_batch] = hidden, torch.autograd.graph.get_gradient_edge(output)
        if step.stage == stages - 1:
            losses.append(output.detach())
        else:
            outbox[step._replace(stage=step.stage + 1)] = output.detach()

    def backward(step: Pass) -> None:
        gradient = model.loss_gradient if step.stage == stages - 1 else take(step)
        if (step.stage, step.micro_batch) not in graphs:  # a frozen first stage
            return
        hidden, edge = graphs.pop((step.stage, step.micro_batch))
        with ExitStack() as contexts:
            if step == last_backward[step.stage]:
                contexts.enter_context(final_backward())
            if step.stage in deferring:
                owed[step.stage, step.micro_batch] = contexts.enter_context(state.deferral.collecting())
            torch.autograd.backward([edge], [gradient])
        if hidden is not None:
            assert hidden.grad is not None
            outbox[step._replace(stage=step.stage - 1)] = hidden.grad

    def weight(step: Pass) -> None:
        owed.pop((step.stage, step.micro_batch)).run()

    for action in actions:
        if isinstance(action, Exchange):
            post(action)
        else:
            (forward, backward, weight)[action.kind](action)
    for pending in open_exchanges:
        pending.wait()
    return losses
