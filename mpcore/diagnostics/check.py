"""`mpcore check`: a layout's loss and gradients against one process."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpcore.config import Config, ParallelConfig
from mpcore.diagnostics.differences import Box, Difference, Step, differences
from mpcore.diagnostics.scaling import changed, scaled_down
from mpcore.diagnostics.target import layout_in_words, target_device
from mpcore.errors import JobError, MpcoreError
from mpcore.parallel import IGNORED, ParallelState
from mpcore.pipeline import forward_backward
from mpcore.planner import resolve
from mpcore.training import settings
from mpcore.training.assembly import create_model, create_optimizer, create_state, select_kernels
from mpcore.training.launch import find_job, launch
from mpcore.training.watchdog import Heartbeat

_STEPS = 3  # the second shows the first update, and the third the optimizer state that it left
# An eps this large makes the update linear in the gradient, where Adam would blow up the rounding of small ones.
_OPTIMIZER = {"lr": 0.1, "min_lr": 0, "eps": 1, "clip_grad": 1}
_PLAIN = {"recompute": "none", "compile": False, "backend": "native"}
_BUCKETS = 8
_OTHER_SEEDS = 2


class MismatchError(MpcoreError):
    """A layout that computes something else than one process does."""


def check(config: Config, nproc: int | None = None, device: str | None = None) -> int:
    """Starts or joins the ranks, and returns the exit status. An automatic layout is planned for `device`."""
    job = find_job(config, nproc)
    target, planned, note = target_device(device, job.world_size), config.parallel.auto, ""
    try:
        config = resolve(config, job.world_size, target)
    except JobError:  # the copy that is checked needs little memory, so a few ranks can try a large model's layout
        config = resolve(config, job.world_size, target.model_copy(update={"memory": 1e9}))
        note = "\nThe whole model would not fit these ranks, so the plan ignores memory."
    title = f"Checking {layout_in_words(config, job.world_size, target, planned)}{note}"
    return launch(partial(check_rank, title=title), config, job)


def check_rank(config: Config, heartbeat: Heartbeat, title: str = "Checking") -> None:
    """Every rank calls this. The first prints the result, and all raise it if something differs."""
    state = create_state(config, heartbeat)
    small = scaled_down(config, state.world.size)

    def say(text: str) -> None:
        if state.world.rank == 0:
            print(text, flush=True)

    say(f"{title}\nIt runs on the {'GPUs' if state.device.type == 'cuda' else 'CPU'}, with random weights and tokens.")
    if changes := settings.differences(config.model_dump(), small.model_dump()):
        say("\n  ".join(["It is a scaled-down copy, with the same remainders over the ranks:", *changes]))
    # fp32 shows a wrong sum however small. The job's own precision then runs the code that only it has.
    for precision in dict.fromkeys(["fp32", config.train.precision]):
        own = precision == config.train.precision
        run = changed(small, optimizer=_OPTIMIZER, train={} if own else {"precision": "fp32", "backend": "native"})
        found = _compare(run, state, heartbeat)
        # Rounding can send a token to another expert. That is rare, so it does not happen with every seed.
        for seed in range(run.train.seed + 1, run.train.seed + 1 + _OTHER_SEEDS * bool(run.model.moe)):
            if wrong := _wrong(found):
                say(f"{precision}: {wrong[0].name} differs, perhaps as rounding changed a route. Trying seed {seed}.")
                found = _compare(changed(run, train={"seed": seed}), state, heartbeat)
        if wrong := _wrong(found):
            raise MismatchError(_explain(precision, wrong, found))
        worst = max(found, key=lambda difference: difference.excess)
        say(f"{precision}: the loss, the norm and {len(found) // _STEPS - 2} gradients match in {_STEPS} steps. "
            f"The closest to its limit is {worst.name}: {worst.error:.1e} of {worst.allowed:.1e}.")  # fmt: skip


def _wrong(found: list[Difference]) -> list[Difference]:
    return [difference for difference in found if difference.excess > 1]


def _explain(precision: str, wrong: list[Difference], found: list[Difference]) -> str:
    first = wrong[0]
    name = f"the gradient of {first.name}" if "." in first.name else f"the {first.name}"
    others = [difference.name for difference in wrong[1:] if difference.step == first.step]
    lines = [
        f"this layout differs from one process in {precision}, at step {first.step}.",
        f"First, in the order of the backward pass, {name} is off by {first.error:.1e}, where rounding explains "
        f"{first.allowed:.1e}. It is {first.ratio:.4g} times as large as it should be.",
    ]
    if others:
        listed = ", ".join(others[:4] + ["..."] * (len(others) > 4))
        lines.append(f"{len(others)} more of {len(found) // _STEPS} differ: {listed}")
    return "\n".join(lines)


def _compare(config: Config, state: ParallelState, heartbeat: Heartbeat) -> list[Difference]:
    """The first rank also plays the one process, and tells the others."""
    with heartbeat.watched():
        by_rank = [_train(config, state, heartbeat)]
        if state.world.size > 1:
            mine, by_rank = by_rank[0], by_rank * state.world.size
            dist.gather_object(mine, by_rank if state.world.rank == 0 else None, dst=0)
    found: list[list[Difference]] = [[]]
    if state.world.rank == 0:
        actual: list[Step] = [defaultdict(list) for _ in range(_STEPS)]
        for steps in by_rank:
            for merged, step in zip(actual, steps, strict=True):
                for name, boxes in step.items():
                    merged[name] += boxes
        alone = ParallelState.unconnected(ParallelConfig(), 1, 0, state.device)
        references = (
            changed(config, train=_PLAIN | {"precision": precision}, optimizer={"offload": False})
            for precision in dict.fromkeys(["fp32", config.train.precision])
        )
        found = [differences(actual, *(_train(reference, alone, heartbeat) for reference in references))]
    if state.world.size > 1:
        dist.broadcast_object_list(found, src=0)
    return found[0]


def _train(config: Config, state: ParallelState, heartbeat: Heartbeat) -> list[Step]:
    # Like a large model, a small one is to have several chunks of logits and several buckets.
    kernels = replace(select_kernels(config, state.device), loss_chunk_tokens=max(config.train.seq_length // 2, 1))
    model = create_model(config, state, kernels, initialize=True)
    model.register_forward_hook(heartbeat.beat)
    optimizer = create_optimizer(config, model, sum(x.numel() for x in model.parameters()) // _BUCKETS + 1)
    order, steps = list(reversed(model.sharded_state_dict())), []
    for batch in _batches(config):
        mine: dict[str, Any] = {name: x.tensor_split(state.dp.size)[state.dp.rank] for name, x in batch.items()}
        loss = forward_backward(model, optimizer=optimizer, micro_batch_size=config.train.micro_batch_size, **mine)
        shards = optimizer.sharded_gradients()
        step = {"loss": [Box((), loss.cpu())]}
        for name in order:
            step[name] = [Box(x.global_offset, x.data[()].to("cpu", copy=True)) for x in shards.get(name, [])]
        steps.append(step | {"gradient norm": [Box((), optimizer.step().cpu())]})
    optimizer.synchronize()
    return steps


def _batches(config: Config) -> Iterator[dict[str, Tensor]]:
    """Random tokens. Rows score different numbers of them, so that a mean of means would show."""
    rows, length = config.train.global_batch_size, config.train.seq_length
    generator = torch.Generator().manual_seed(config.train.seed)
    for step in range(_STEPS):
        text = torch.randint(config.model.vocab_size, (rows, length + 1), generator=generator)
        unscored = torch.arange(length) >= torch.linspace(length, (length + 1) // 2, rows)[:, None]
        batch = {"tokens": text[:, :-1], "labels": text[:, 1:].masked_fill(unscored, IGNORED)}
        if config.data.document_mask:
            batch["document_starts"] = torch.rand(rows, length, generator=generator) < 3 / length
        yield batch | {"sample_ids": torch.arange(rows) + step * rows}
