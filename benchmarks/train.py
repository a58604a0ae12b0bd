"""Training steps beside transformers and beside the matrix products alone, with the same model, batch and optimizer.

    python benchmarks/train.py                 # 41M parameters on a CPU, the 1B config on a GPU
    python benchmarks/train.py --shape wide --stacks mpcore-compiled transformers-compiled

Each stack runs in a process of its own, in bf16 with fp32 AdamW and clipping. The figure is the median step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

from mpcore import GPT, DistributedOptimizer, ModelConfig, ParallelState, forward_backward
from mpcore.kernels import Kernels
from mpcore.training.hardware import device_name, peak_memory_bytes

SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "vocab_size")
SHAPES = {  # the model's sizes; then sequence length, batch and micro batch
    "41m": ((8, 512, 1536, 8, 2, 16384), (512, 8, 4)),
    "wide": ((3, 1024, 2816, 8, 4, 8000), (256, 16, 8)),
    "long": ((6, 384, 1024, 6, 2, 32000), (2048, 2, 1)),
    "1b": ((16, 2048, 8192, 32, 8, 128256), (4096, 8, 2)),
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mpcore_step(config, tokens, micro_batch_size, compile):
    state = ParallelState.create()
    kernels = Kernels.select(state.device, compile)
    model = GPT(config, state, dtype=torch.bfloat16, kernels=kernels)
    optimizer = DistributedOptimizer(model, state, kernels=kernels)

    def step():
        forward_backward(model, tokens[:, :-1], tokens[:, 1:], optimizer, micro_batch_size=micro_batch_size)
        return optimizer.step()

    return step


def transformers_step(config, tokens, micro_batch_size, compile):
    import transformers

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = {theirs: getattr(config, ours) for ours, theirs in zip(SIZES, (*names, "vocab_size"), strict=True)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), labels.flatten())

    if compile:
        loss_of = torch.compile(loss_of)
        for layer in model.model.layers:
            layer.compile()

    def step():
        for rows in tokens.split(micro_batch_size):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = loss_of(model.model(rows[:, :-1]).last_hidden_state, rows[:, 1:])
            (loss * len(rows) / len(tokens)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def products_step(config, tokens, micro_batch_size, compile):
    """The linear layers' three products each, and nothing else: not even attention."""
    hidden, ffn = config.hidden_size, config.ffn_hidden_size
    qkv = (config.num_attention_heads + 2 * config.num_query_groups) * config.head_size
    shapes = [(qkv, hidden), (hidden, hidden), (2 * ffn, hidden), (hidden, ffn)] * config.num_layers
    shapes.append((config.vocab_size, hidden))
    count, options = micro_batch_size * (tokens.shape[1] - 1), {"dtype": torch.bfloat16, "device": DEVICE}
    operands = {
        shape: (torch.randn(shape, **options), torch.randn(count, shape[1], **options)) for shape in set(shapes)
    }

    def step():
        for shape in shapes * (len(tokens) // micro_batch_size):
            weight, x = operands[shape]
            out = x @ weight.T
            out @ weight
            gradient = out.T @ x
        return gradient[0, 0]

    return step


STACKS = {
    "transformers": (transformers_step, False),
    "transformers-compiled": (transformers_step, True),
    "mpcore": (mpcore_step, False),
    "mpcore-compiled": (mpcore_step, True),
    "products-only": (products_step, False),
}


def measure(stack, shape, steps):
    sizes, (length, batch, micro_batch_size) = SHAPES[shape]
    config = ModelConfig(**dict(zip(SIZES, sizes, strict=True)))
    make, compile = STACKS[stack]
    step = make(config, torch.randint(config.vocab_size, (batch, length + 1), device=DEVICE), micro_batch_size, compile)
    times = []
    for _ in range(2 + steps):
        start = time.perf_counter()
        step().item()
        times.append(time.perf_counter() - start)
    rate = batch * length / statistics.median(times[2:])
    return rate, rate * config.flops_per_token(length) / 1e12, peak_memory_bytes(DEVICE) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1b" if DEVICE.type == "cuda" else "41m")
    parser.add_argument("--stacks", choices=STACKS, nargs="+", default=list(STACKS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options.stacks[0], options.shape, options.steps)))
        return
    print(f"{options.shape} on {device_name(DEVICE)}, torch {torch.__version__}")
    print(f"{'stack':<24}{'tokens/s':>10}{'TFLOP/s':>10}{'peak MiB':>10}")
    for stack in options.stacks:
        command = [sys.executable, __file__, "--worker", "--stacks", stack, "--shape", options.shape]
        output = subprocess.run([*command, f"--steps={options.steps}"], stdout=subprocess.PIPE, text=True, check=True)
        rate, teraflops, memory = json.loads(output.stdout.splitlines()[-1])
        print(f"{stack:<24}{rate:>10,.0f}{teraflops:>10.3g}{memory:>10,.0f}", flush=True)


if __name__ == "__main__":
    main()
