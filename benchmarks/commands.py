"""Time every command and the main library calls, on a small input and on one ten times larger.

    python benchmarks/commands.py

It runs on the CPU and downloads nothing. A command is timed from launch to exit, once, and a library call without its
imports and its set-up. CPU time includes all of a command's processes; peak memory is the largest one's.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VOCAB_SIZE = 2048
SIZES = {
    "small": {"layers": 2, "hidden": 384, "megabytes": 3, "gpus": 64},  # 4.3M parameters
    "large": {"layers": 6, "hidden": 768, "megabytes": 30, "gpus": 640},  # 41M
}
RUN = "--config run.yaml"
TASKS = {
    "`--help`": "--help",
    "A config error": f"train {RUN} train.init_from=run model.num_layres=2",
    "`preprocess`": "preprocess corpus.jsonl --output tokens --tokenizer tokenizer.json",
    "`Loader`, one epoch": "loader",
    "`train`, to the first step": f"train {RUN} checkpoint.every=0 output_dir=unsaved",
    "The same, and a save": f"train {RUN}",
    "A resume on 2 ranks, and a step": f"train {RUN} checkpoint.every=0 train.steps=2 parallel.tp=2",
    "`dc.save`": "save",
    "`dc.load`": "load",
    "`inspect`": "inspect run",
    "`verify`": "verify run",
    "`convert --tp 2`": "convert run split --tp 2",
    "`convert --format hf`": "convert run exported --format hf",
    "`evaluate`": f"evaluate {RUN}",
    "`generate`": "generate run --prompt def --max-tokens 32 --temperature 0",
    "`quantize`": f"quantize {RUN} --output fp8 --samples 4",
    "`check`": f"check {RUN} parallel.tp=2",
    "`plan`": "plan --config gpt_8b_gqa --gpus {gpus} train.global_batch_size=1280",
    "`train --dry-run`": f"train {RUN} --dry-run --nproc {{gpus}}",
}


def prepare(size: str) -> None:
    import tokenizers
    from data import documents

    sizes = SIZES[size]
    texts = documents(sizes["megabytes"])
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:200], VOCAB_SIZE, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save("tokenizer.json")
    model = {"num_layers": sizes["layers"], "hidden_size": sizes["hidden"], "vocab_size": VOCAB_SIZE}
    model |= {"num_attention_heads": 12, "num_query_groups": 4, "tie_embeddings": True}
    train = {"steps": 1, "seq_length": 128, "global_batch_size": 2, "eval_every": 0, "eval_samples": 4}
    data = {"train": "tokens", "valid": "tokens"}
    config = {"output_dir": "run", "model": model, "train": train | {"precision": "fp32"}, "data": data}
    Path("run.yaml").write_text(json.dumps(config))


def timed(action) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    print(time.perf_counter() - wall, time.process_time() - cpu)


def loader() -> None:
    from mpcore.data import Blend, Loader

    def one_epoch() -> None:
        blend = Blend("tokens", seq_length=128, seed=0, tokenizer=None, vocab_size=VOCAB_SIZE)
        for _ in Loader(blend, 64, dp_rank=0, dp_size=1, limit=blend.total_samples):
            pass

    timed(one_epoch)


def save() -> None:
    from mpcore import dist_checkpointing as dc

    state = dc.load_plain_tensors(dc.find_latest("run"))
    timed(lambda: dc.save(state, "saved"))


def load() -> None:
    from mpcore import dist_checkpointing as dc

    timed(lambda: dc.load_plain_tensors("saved"))


CALLS = {function.__name__: function for function in (prepare, loader, save, load)}


def measure(line: str, folder: str, fails: bool = False) -> tuple[float, float, float]:
    """Seconds, CPU seconds and MiB. A child's peak starts at this process's, which therefore imports nothing large."""
    arguments = shlex.split(line)
    program = [__file__] if arguments[0] in CALLS else ["-m", "mpcore"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *program, *arguments], cwd=folder, text=True, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    times = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    if bool(status) != fails:
        sys.exit(f"`{line}` ended with status {os.waitstatus_to_exitcode(status)}:\n{output}")
    wall, cpu = map(float, output.split()[-2:]) if arguments[0] in CALLS and output else times
    return wall, cpu, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    print("| Small / ten times larger | Seconds | CPU seconds | Peak MiB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        folders = {"small": small, "large": large}
        for size, folder in folders.items():
            measure(f"prepare {size}", folder)
        for name, line in TASKS.items():
            pair = [measure(line.format(**SIZES[size]), folders[size], "error" in name) for size in SIZES]
            cells = (f"{a:.{digits}f} / {b:.{digits}f}" for a, b, digits in zip(*pair, (2, 2, 0), strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    CALLS[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
