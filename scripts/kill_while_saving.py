"""Kills a run that saves at every step, again and again at random moments, and checks that nothing is lost.

    python scripts/kill_while_saving.py [KILLS] [key=value ...]

After each kill, the newest checkpoint must load whole and be no older than the last one that the run reported.
In the end, every loss and all the state must equal an unbroken run's, bit for bit.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from mpcore import dist_checkpointing as dc

CONFIG = Path(__file__).parents[1] / "configs/gpt_tiny.yaml"
# Steps are short, so that most of the time goes to saving.
SETTINGS = ["train.seq_length=8", "train.global_batch_size=2", "train.eval_every=0", "model.num_layers=2"]
SETTINGS += ["model.dropout=0.1", "optimizer.schedule=constant", "checkpoint.keep=1"]


def start(folder, *overrides):
    command = [sys.executable, "-m", "mpcore", "train", "--config", CONFIG, "--nproc", "2", f"output_dir={folder}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return psutil.Popen([*command, *SETTINGS, *overrides], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **options)


def kill_once(folder, generator, overrides):
    """Returns the last step reported as saved, and whether the kill cut a save or a removal short."""
    run = start(folder, "train.steps=1000000", "checkpoint.every=1", *overrides)
    output = ""
    while "Saved" not in output:
        output += (line := run.stdout.readline())
        assert line, f"the run ended by itself:\n{output}"
    time.sleep(generator.uniform(0, 0.3))
    ranks = [child for child in run.children() if "spawn_main" in " ".join(child.cmdline())]
    if victim := generator.choice([*ranks, None]):
        victim.kill()
        time.sleep(generator.uniform(0, 0.3))
    os.killpg(run.pid, signal.SIGKILL)  # the group that `start` made for this run
    output += run.stdout.read()
    run.wait()
    return int(re.findall(r"Saved .*step_(\d+)", output)[-1]), len(list(folder.glob("checkpoints/step_*"))) > 1


def finish(folder, steps, overrides):
    run = start(folder, f"train.steps={steps}", f"checkpoint.every={steps}", *overrides)
    output, _ = run.communicate()
    assert run.returncode == 0, output
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return losses, dc.load_plain_tensors(dc.find_latest(folder))


def main(kills=50, *overrides):
    generator, interrupted = random.Random(0), 0
    with tempfile.TemporaryDirectory() as root:
        broken = Path(root, "broken")
        for _ in range(int(kills)):
            reported, cut_short = kill_once(broken, generator, overrides)
            interrupted += cut_short
            newest = dc.find_latest(broken)
            dc.load_plain_tensors(newest)
            step = dc.open_checkpoint(newest).values["step"]
            assert step >= reported, f"step {reported} was reported as saved, and the newest is {step}"
        results = [finish(folder, step + 2, overrides) for folder in (broken, Path(root, "unbroken"))]
        torch.testing.assert_close(*results, rtol=0, atol=0)
    print(f"{kills} kills, {interrupted} of them during a save: after {step + 2} steps the run equals an unbroken one.")


if __name__ == "__main__":
    main(*sys.argv[1:])
