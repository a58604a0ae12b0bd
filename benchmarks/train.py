"""Training steps beside the peers and the floor, with the same model, batch and optimizer.

    python benchmarks/train.py                 # 41M parameters on a CPU, the 1B config on a GPU
    python benchmarks/train.py --ranks 2       # sharded parameters beside FSDP2
    python benchmarks/train.py --shape moe --stacks mpcore-compiled transformers

Each stack has processes of its own. On a CPU they take their steps in turn, so that a machine's drift hits all alike.
The figure is the median step. A peer that is not installed (torchtitan, liger-kernel) gets a row that says so.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from stacks import DEVICE, STACKS

from mpcore import ModelConfig
from mpcore.parallel.state import backend_for
from mpcore.training.hardware import device_name, peak_memory_bytes

SIZES = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "vocab_size", "moe")
SHAPES = {  # the model's sizes; then sequence length, batch and micro batch
    "tiny": ((2, 64, 128, 4, 2, 256, None), (32, 4, 2)),
    "41m": ((8, 512, 1536, 8, 2, 16384, None), (512, 8, 4)),
    "wide": ((3, 1024, 2816, 8, 4, 8000, None), (256, 16, 8)),
    "long": ((6, 384, 1024, 6, 2, 32000, None), (2048, 2, 1)),
    "deep": ((12, 384, 1024, 6, 3, 12000, None), (384, 12, 6)),
    "square": ((4, 768, 2048, 12, 4, 24000, None), (1024, 4, 2)),
    "moe": ((4, 512, 1024, 8, 2, 16384, {"num_experts": 8, "top_k": 2}), (512, 8, 4)),
    "1b": ((16, 2048, 8192, 32, 8, 128256, None), (4096, 8, 2)),
}
WARM_UP_STEPS = 2


def model_config(shape):
    return ModelConfig(**dict(zip(SIZES, SHAPES[shape][0], strict=True)))


def serve(connection, stack, shape, rank, ranks, store):
    """Runs a step whenever asked, and answers with its time and the peak memory, or with what went wrong."""
    try:
        if ranks > 1:
            torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
            if DEVICE.type == "cuda":
                torch.cuda.set_device(rank)
            dist.init_process_group(backend_for(DEVICE.type), f"file://{store}", rank=rank, world_size=ranks)
        config, (length, batch, micro_batch_size) = model_config(shape), SHAPES[shape][1]
        connection.recv()
        tokens = torch.randint(config.vocab_size, (batch // ranks, length + 1), device=DEVICE)
        step = STACKS[stack](config, tokens, micro_batch_size)
        while True:
            start = time.perf_counter()
            step().item()
            connection.send((time.perf_counter() - start, peak_memory_bytes(DEVICE)))
            connection.recv()
    except Exception as error:
        connection.send(f"{type(error).__name__}: {str(error).splitlines()[0][:80]}")


class Runner:
    def __init__(self, stack, shape, ranks, folder):
        context = multiprocessing.get_context("spawn")
        self.stack, self.times, self.memory, self.failure = stack, [], 0, None
        self._connections, ends = zip(*(context.Pipe() for _ in range(ranks)), strict=True)
        self._processes = [
            context.Process(target=serve, args=(end, stack, shape, rank, ranks, f"{folder}/{stack}"))
            for rank, end in enumerate(ends)
        ]
        for process in self._processes:
            process.start()

    def step(self):
        if self.failure:
            return
        try:
            for connection in self._connections:
                connection.send(None)
            answers = [connection.recv() for connection in self._connections]
        except (EOFError, OSError):
            answers = ["its process died"]
        self.failure = next((answer for answer in answers if isinstance(answer, str)), None)
        if not self.failure:
            seconds, self.memory = map(max, zip(*answers, strict=True))
            self.times.append(seconds)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def default_stacks(shape):
    unfit = [] if model_config(shape).moe else ["transformers-expert-loop"]
    unfit += [] if DEVICE.type == "cuda" else ["transformers-liger", "mpcore-fp8"]
    return [stack for stack in STACKS if stack not in unfit]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1b" if DEVICE.type == "cuda" else "41m")
    parser.add_argument("--stacks", choices=STACKS, nargs="+")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    stacks, (length, batch, _) = options.stacks or default_stacks(options.shape), SHAPES[options.shape][1]
    flops = model_config(options.shape).flops_per_token(length)
    print(f"{options.shape} on {options.ranks} rank(s), {device_name(DEVICE)}, torch {torch.__version__}")
    print(f"{'stack':<26}{'tokens/s':>10}{'TFLOP/s':>10}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        for together in [[stack] for stack in stacks] if DEVICE.type == "cuda" else [stacks]:
            runners = [Runner(stack, options.shape, options.ranks, folder) for stack in together]
            try:
                for runner in runners * (WARM_UP_STEPS + options.steps):
                    runner.step()
            finally:
                for runner in runners:
                    runner.close()
            for runner in runners:
                if runner.failure:
                    print(f"{runner.stack:<26}not measured: {runner.failure}", flush=True)
                    continue
                rate = batch * length / statistics.median(runner.times[WARM_UP_STEPS:])
                figures = f"{rate:>10,.0f}{rate * flops / 1e12:>10.3g}{runner.memory / 2**20:>10,.0f}"
                print(f"{runner.stack:<26}{figures}", flush=True)


if __name__ == "__main__":
    main()
