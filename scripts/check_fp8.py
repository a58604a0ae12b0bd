"""Trains the same model on the same text in bf16 and in FP8, and fails if their losses are more than 1% apart.

    python scripts/check_fp8.py [key=value ...]

It runs configs/gpt_tiny.yaml for a few minutes on a CPU. An fp32 run shows how far any change of rounding moves the
loss. At the demo's own learning rate that is over 1%, so the rate here is a third of it.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = Path(__file__).parents[1] / "configs/gpt_tiny.yaml"
WINDOW = 50


def losses(precision, overrides):
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            "optimizer.lr=1e-3",
            *overrides,
            f"train.precision={precision}",
            f"output_dir={folder}",
            "checkpoint.every=0",
        ]
        command = [sys.executable, "-m", "mpcore", "train", "--config", CONFIG, *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    windows = [steps[start : start + WINDOW] for start in range(0, len(steps), WINDOW)]
    means = {f"steps {w[0]['step']} to {w[-1]['step']}": statistics.mean(step["loss"] for step in w) for w in windows}
    return means | {f"validation at {step['step']}": step["valid_loss"] for step in steps if "valid_loss" in step}


def main(*overrides):
    bf16, fp8, fp32 = (losses(precision, overrides) for precision in ("bf16", "fp8", "fp32"))
    gaps = {name: fp8[name] / loss - 1 for name, loss in bf16.items()}
    print(f"{'loss':<24}{'bf16':>8}{'FP8':>9}{'fp32':>9}")
    for name, gap in gaps.items():
        print(f"{name:<24}{bf16[name]:>8.4f}{gap:>+9.2%}{fp32[name] / bf16[name] - 1:>+9.2%}")
    if not any(gaps.values()):
        sys.exit("The runs are the same, so FP8 was not used.")
    if not all(abs(gap) <= 0.01 for gap in gaps.values()):
        sys.exit("FP8's loss is more than 1% from bf16's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
