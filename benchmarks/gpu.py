"""Checks and times everything that one GPU can, in under 8 minutes.

    python benchmarks/gpu.py [--parts tests 8b 1b operations]

It needs an 80 GB GPU and 90 GiB of host memory. Each part has a process and a time limit of its own, so one that fails
or stalls costs no other, and the exit status says so. On a CPU all parts run at a tiny size, to show that they work.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from mpcore import ParallelState, forward_backward, load_config
from mpcore.parallel.sharding import ShardedModule
from mpcore.training.assembly import create_model, create_optimizer, select_kernels
from mpcore.training.hardware import device_name, peak_memory_bytes

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
MICRO_BATCHES = 4

# Tests of several ranks would use the CPU here, and compiling for sm_90 needs no GPU.
TESTS = ["tests/kernels", "tests/test_precision.py", "tests/test_axes.py::test_one_process_matches_transformers"]
ON_ONE_DEVICE = "not (hopper or ranks or own_scales or emulation) or dense-1 or experts-1" if GPU else "any_size"
STACKS = ["mpcore-compiled", "mpcore-fp8", "transformers", "transformers-liger", "torchtitan-compiled"]
STACKS = [*STACKS, "mpcore-no-recompute", "products-and-attention"] if GPU else ["mpcore", "transformers"]
PARTS = {  # seconds, and arguments. A part passes on the time that it does not use.
    "tests": (80, ["-m", "pytest", "-q", "--tb=short", *TESTS, "-k", ON_ONE_DEVICE]),
    "8b": (120, [__file__, "--worker"]),
    "1b": (190, ["benchmarks/train.py", "--shape", "1b" if GPU else "tiny", "--steps", "3", "--stacks", *STACKS]),
    "operations": (80, ["benchmarks/operations.py"]),
}


def seconds(call, *arguments):
    """Until the device has finished."""
    start = time.perf_counter()
    call(*arguments).item()
    return time.perf_counter() - start


@contextmanager
def no_host_sync():
    if GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if GPU:
            torch.cuda.set_sync_debug_mode("default")


def large_config(precision):
    path = ROOT / "configs" / ("gpt_8b_gqa.yaml" if GPU else "gpt_tiny.yaml")
    return load_config(path, ["optimizer.offload=true", f"train.precision={precision}"])


def time_step(name, config, model, optimizer):
    """A whole step takes over a minute, so its parts are timed."""
    length, batch, device = config.train.seq_length, config.train.global_batch_size, model.state.device
    tokens = torch.randint(config.model.vocab_size, (MICRO_BATCHES, length + 1), device=device)

    def micro_batches(count):
        return forward_backward(model, tokens[:count, :-1], tokens[:count, 1:], micro_batch_size=1)

    micro_batches(1)  # compiles
    optimizer.step(lr=1e-6).item()
    with no_host_sync():
        loss, norm = micro_batches(1), optimizer.step(lr=1e-6)
    if not (loss + norm).isfinite():
        sys.exit(f"{name}: the loss is {loss.item()} and the gradient's norm {norm.item()}")
    first = seconds(micro_batches, 1)  # in FP8 it casts the weights
    later = seconds(micro_batches, MICRO_BATCHES) / MICRO_BATCHES
    update = seconds(optimizer.step, 1e-6)
    rate = batch * length / (first + (batch - 1) * later + update)
    print(
        f"{name}: loss {loss.item():.3f}, {'no host sync' if GPU else 'host syncs not checked'}, "
        f"peak so far {peak_memory_bytes(device) / 2**30:.1f} GiB\n"
        f"  measured: first micro batch {first:.3f} s, later ones {later:.3f} s, optimizer {update:.3f} s\n"
        f"  derived, for {batch} x {length} tokens: {rate:,.0f} tokens/s, "
        f"{rate * config.model.flops_per_token(length) / 1e12:.3g} TFLOP/s"
    )


def time_large_model():
    """All settings share one model, since pinning its optimizer's state is slow."""
    config, state = large_config("bf16"), ParallelState.create()
    model = create_model(config, state, select_kernels(config, state.device), initialize=True)
    optimizer = create_optimizer(config, model)
    print(f"{device_name(state.device)}, micro batch 1, offloaded optimizer")
    # FP8's cached weights leave little of 80 GB, so the last is there in case the second does not fit.
    for precision, recompute in (("bf16", "selective"), ("fp8", "selective"), ("fp8", "full")):
        name, kernels = f"{precision}, {recompute} recomputation", select_kernels(large_config(precision), state.device)
        for module in model.modules():
            if isinstance(module, ShardedModule):
                module.kernels = kernels
        for block in model.layers.values():
            block.recompute = recompute
        try:
            time_step(name, config, model, optimizer)
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory")
            optimizer.zero_grad()


def run(arguments, deadline):
    process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, start_new_session=True)
    try:
        return "failed" if process.wait(deadline and deadline - time.monotonic()) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its children hold GPU memory too
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", choices=PARTS, nargs="+", help="run only these, with no time limit")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        time_large_model()
        return
    start, allowed, outcomes = time.monotonic(), 0, {}
    for name in options.parts or PARTS:
        limit, arguments = PARTS[name]
        allowed += limit
        print(f"\n== {name}, at {time.monotonic() - start:.0f} s", flush=True)
        outcomes[name] = run(arguments, None if options.parts else start + allowed)
    print(f"\n== {time.monotonic() - start:.0f} s: {', '.join(f'{name} {state}' for name, state in outcomes.items())}")
    sys.exit(any(state != "ok" for state in outcomes.values()))


if __name__ == "__main__":
    main()
