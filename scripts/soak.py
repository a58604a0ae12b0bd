"""Trains for long with frequent saves and evaluations, and checks that memory, open files and step time stay flat.

    python scripts/soak.py [STEPS] [key=value ...]

The run is cut into fifths. The first warms up, and the last must be no worse than the second. Other work on the machine
only adds time to a step, so step time is judged by its first decile, and by the ranks' CPU time for each step.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

CONFIG = Path(__file__).parents[1] / "configs/gpt_tiny.yaml"
SETTINGS = ["model.num_layers=2", "model.hidden_size=32", "model.ffn_hidden_size=64", "model.dropout=0.1"]
SETTINGS += ["train.seq_length=32", "train.global_batch_size=4", "train.eval_every=10", "train.eval_samples=8"]
SETTINGS += ["checkpoint.every=10", "monitor.tensorboard=true"]
PARTS = 5
# The factor by which each may grow. A leak of one file or thread in each save would multiply those two.
GROWTH = {"resident MiB": 1.01, "open files": 1.1, "threads": 1.1, "step ms": 1.25, "CPU ms a step": 1.25}


def watch(run, log):
    """Until the run ends: the steps done, and the ranks' memory, files, threads and CPU seconds, all summed."""
    while run.poll() is None:
        time.sleep(0.1)
        with suppress(psutil.Error, FileNotFoundError):
            ranks = [child for child in run.children() if "spawn_main" in " ".join(child.cmdline())]
            usage = [(p.memory_info().rss / 2**20, p.num_fds(), p.num_threads(), sum(p.cpu_times()[:2])) for p in ranks]
            yield log.read_bytes().count(b"\n"), *map(sum, zip(*usage, strict=True))


def summarize(samples, step_times):
    steps, memory, files, threads, cpu = zip(*samples, strict=True)
    fast = statistics.quantiles(step_times, n=10)[0]
    cpu_a_step = (cpu[-1] - cpu[0]) / (steps[-1] - steps[0])
    # A save in progress holds files and threads of its own, so those two are taken at their least.
    values = statistics.median(memory), min(files), min(threads), 1000 * fast, 1000 * cpu_a_step
    return dict(zip(GROWTH, values, strict=True))


def main(steps="2000", *overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mpcore", "train", "--config", CONFIG, "--nproc", "2", *SETTINGS]
        command += [f"output_dir={folder}", f"train.steps={steps}", *overrides]
        run = psutil.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.DEVNULL)
        log = Path(folder, "metrics.jsonl")
        samples = list(watch(run, log))
        assert run.wait() == 0, "the run failed"
        step_times = [json.loads(line)["step_time_s"] for line in log.read_text().splitlines()]
    size, parts = int(steps) // PARTS, []
    print(f"{'steps':>14}", *(f"{name:>14}" for name in GROWTH))
    for start in range(0, PARTS * size, size):
        parts.append(summarize([s for s in samples if start < s[0] < start + size], step_times[start : start + size]))
        print(f"{f'{start + 1}-{start + size}':>14}", *(f"{value:14.1f}" for value in parts[-1].values()))
    grown = [name for name, factor in GROWTH.items() if parts[-1][name] > factor * parts[1][name]]
    if grown:
        sys.exit(f"Not flat: {', '.join(grown)}")
    print("All are flat.")


if __name__ == "__main__":
    main(*sys.argv[1:])
