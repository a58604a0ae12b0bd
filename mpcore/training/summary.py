"""The start-up summary: what is about to be trained, where, on what, and in how much memory."""

import math

from mpcore.config import Config
from mpcore.data import DEMO, Blend
from mpcore.interop.architecture import weight_shards
from mpcore.models.stages import split_layers
from mpcore.parallel import ParallelState
from mpcore.training.assembly import compiles
from mpcore.training.hardware import Peak, device_name
from mpcore.training.inputs import Inputs
from mpcore.training.memory import gibibytes, rank_memory

_SOURCES_SHOWN = 20


def summarize(
    config: Config, state: ParallelState, inputs: Inputs, data: Blend, step: int, peak: Peak
) -> dict[str, list[str]]:
    model, train, saves = config.model, config.train, config.checkpoint
    parameters = sum(math.prod(shard.global_shape) for shard in weight_shards(model).values())
    layout = [f"TP {state.tp.size} x PP {state.pp.size} x DP {state.dp.size} on {device_name(state.device)}"]
    if state.pp.size > 1:
        stages = split_layers(model, train.seq_length, state.pp.size, state.chunks)
        layout.append(f"layers in each stage: {' '.join(str(len(layers)) for layers in stages)}")
    memory = max((rank_memory(config, state.world.size, rank) for rank in range(state.pp.size)), key=sum)
    mode = "Triton kernels" if state.device.type == "cuda" else "torch operations"
    mode += ", compile on" if compiles(config, state.device) else ", compile off"
    return {
        "Model": [
            f"{_rounded(parameters)} parameters: {model.num_layers} layers, hidden {model.hidden_size}, "
            f"{model.num_attention_heads} heads, {model.num_query_groups} KV heads, vocabulary {model.vocab_size}"
        ],
        "Layout": layout,
        "Compute": [
            f"{train.precision}, recompute {train.recompute}, {mode}; "
            f"MFU is against {peak.flops / 1e12:.3g} TFLOP/s a rank ({peak.basis})"
        ],
        "Batch": [f"{train.global_batch_size} x {train.seq_length} tokens, for {train.steps} steps"],
        "Data": _data_lines(inputs, data, max(train.steps - step, 0) * train.global_batch_size),
        "Memory": [
            f"{gibibytes(memory.state)} of state and at least {gibibytes(memory.activations)} of activations "
            "on the fullest rank"
        ],
        "Output": [
            config.output_dir,
            f"a checkpoint every {saves.every} steps in {config.checkpoint_dir}, keeping {saves.keep}"
            if saves.every
            else "checkpoint.every is 0: nothing will be saved, not even on a signal",
        ],
    }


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
