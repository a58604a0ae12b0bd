"""The start-up summary: what is about to be trained, where, on what, and in how much memory."""

import math
from collections.abc import Iterator

from mpcore.config import Config
from mpcore.data import DEMO, Blend
from mpcore.interop.architecture import weight_shards
from mpcore.parallel import ParallelState
from mpcore.planner.advice import breakdown
from mpcore.planner.layout import Candidate
from mpcore.planner.memory import fullest
from mpcore.planner.report import in_brief, slow_saves
from mpcore.training.assembly import compiles
from mpcore.training.hardware import Peak, device_name
from mpcore.training.inputs import Inputs

_SOURCES_SHOWN = 20


def summarize(
    config: Config, state: ParallelState, inputs: Inputs, data: Blend, step: int, peak: Peak
) -> dict[str, list[str]]:
    model, train, saves = config.model, config.train, config.checkpoint
    parameters = sum(math.prod(shard.global_shape) for shard in weight_shards(model).values())
    shape = (
        f"{model.num_layers} layers, hidden {model.hidden_size}, {model.num_attention_heads} heads, "
        f"{model.num_query_groups} KV heads, vocabulary {model.vocab_size}"
    )
    if moe := model.moe:
        shape += f", {moe.num_experts} experts of which {moe.top_k} see each token"
    run = Candidate.of(config, state.world.size, state.device)
    memory = fullest(run)
    mode = "Triton kernels" if state.device.type == "cuda" else "torch operations"
    mode += f", back end {train.backend}" if train.backend != "native" else ""
    mode += ", compile on" if compiles(config, state.device) else ", compile off"
    precision = "fp8 in the layers' products and bf16 elsewhere" if train.precision == "fp8" else train.precision
    return {
        "Model": [f"{_rounded(parameters)} parameters: {shape}"],
        "Layout": [f"{in_brief(run)} on {device_name(state.device)}", *_layout_lines(run)],
        "Compute": [
            f"{precision}, recompute {train.recompute}, {mode}; "
            f"MFU is against {peak.flops / 1e12:.3g} TFLOP/s a rank ({peak.basis})"
        ],
        "Batch": [
            f"{train.global_batch_size} x {train.seq_length} tokens, for {train.steps} steps; "
            f"each rank runs {run.batching[0]} micro batch(es) of {run.batching[1]}"
        ],
        "Data": _data_lines(inputs, data, max(train.steps - step, 0) * train.global_batch_size),
        "Memory": [f"predicted on the fullest rank: {breakdown(memory)}", *slow_saves(run, memory)],
        "Output": [
            config.output_dir,
            f"a checkpoint every {saves.every} steps in {config.checkpoint_dir}, keeping {saves.keep}"
            if saves.every
            else "checkpoint.every is 0: nothing will be saved, not even on a signal",
        ],
    }


def _layout_lines(run: Candidate) -> Iterator[str]:
    layout = run.layout
    if layout.pp > 1:
        yield f"schedule {layout.schedule}, layers in each stage: {' '.join(map(str, run.stage_layers))}"
    if layout.shard_parameters or layout.shard_group_size:
        what = "weights, gradients and optimizer state are" if layout.shard_parameters else "optimizer state is"
        yield f"{what} sharded over {layout.shard_group_size or run.data} rank(s)"
    if layout.offload:
        yield "optimizer state is offloaded to host memory"


def _data_lines(inputs: Inputs, data: Blend, samples: int) -> list[str]:
    plans = sorted(data.describe(samples), key=lambda plan: -plan.epochs)
    lines = [
        f"{'the demo, not your data (the source of the Python library)' if plan.name == DEMO else plan.name}: "
        f"{_rounded(plan.tokens)} tokens, {plan.share:.1%} of samples, {plan.epochs:.2f} epochs"
        for plan in plans[:_SOURCES_SHOWN]
    ]
    if rest := plans[_SOURCES_SHOWN:]:
        lines.append(f"{len(rest)} more sources, with {rest[-1].epochs:.2f} to {rest[0].epochs:.2f} epochs")
    tokenizer = inputs.tokenizer.name if inputs.tokenizer else "unknown"
    return [*lines, f"tokenizer: {tokenizer}; validation: {', '.join(inputs.valid) or 'none'}"]


def _rounded(count: int) -> str:
    unit, suffix = next(
        (u, s) for u, s in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (1000, "K"), (0, "")) if count >= u
    )
    return f"{count / unit:.4g}{suffix}" if unit else str(count)
