"""Continues training a Hugging Face model under several layouts, and compares the first loss with transformers'.

    python scripts/check_pretrained.py [MODEL] [LAYOUT...]

It downloads the model. The run is in bf16 and compiled, so its loss must be as close to the fp32 one as the
rounding of bf16 allows.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from mpcore import load_config
from mpcore.data import Loader
from mpcore.training.inputs import Inputs

SETTINGS = """
train: {steps: 8, seq_length: 256, global_batch_size: 4, micro_batch_size: 2, precision: bf16, compile: true}
optimizer: {lr: 1e-4, warmup_steps: 2}
data: {train: demo, valid: demo}
checkpoint: {every: 0}
"""


@torch.no_grad()
def their_losses(name, config):
    batch = next(
        Loader(Inputs.open(config).training_data(config), config.train.global_batch_size, dp_rank=0, dp_size=1)
    )
    tokens, labels = torch.from_numpy(batch.tokens), torch.from_numpy(batch.labels)
    for dtype in (torch.float32, torch.bfloat16):
        logits = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(tokens).logits
        yield F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()).item()


def main(name="HuggingFaceTB/SmolLM2-135M", *layouts):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.yaml")
        path.write_text(SETTINGS)
        overrides = [f"train.init_from={name}", f"output_dir={folder}", "train.eval_every=1", "train.eval_samples=4"]
        exact, rounded = their_losses(name, load_config(path, overrides))
        print(f"transformers: {exact:.4f} in fp32, {rounded:.4f} in bf16")
        for layout in layouts or ("parallel.tp=3", "parallel.pp=2"):
            command = [sys.executable, "-m", "mpcore", "train", "--config", path, *overrides, layout]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            print(f"{layout}: {first['loss']:.4f}; validation {first['valid_loss']:.4f} to {last['valid_loss']:.4f}")
            if abs(first["loss"] / exact - 1) > 2**-8 or last["valid_loss"] >= first["valid_loss"]:
                sys.exit("The first loss is not transformers', or training did not lower the validation loss.")


if __name__ == "__main__":
    main(*sys.argv[1:])
