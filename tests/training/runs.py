"""Small runs through the `Trainer`."""

import json
from pathlib import Path

from mpcore import Trainer, load_config

CONFIG = Path(__file__).parents[2] / "configs/gpt_tiny.yaml"
SMALL = [
    *("model.hidden_size=32", "model.ffn_hidden_size=48", "model.num_layers=3"),
    *("train.steps=6", "train.seq_length=15", "train.global_batch_size=5", "train.micro_batch_size=2"),
    *("train.eval_every=3", "train.eval_samples=7", "train.compile=false", "train.deterministic=true"),
    *("optimizer.warmup_steps=4", "optimizer.decay_steps=6", "optimizer.eps=1e-4", "checkpoint.every=3"),
]


def config_for(folder, *overrides):
    return load_config(CONFIG, [*SMALL, f"output_dir={folder}", *overrides])


def train(folder, *overrides):
    trainer = Trainer(config_for(folder, *overrides))
    trainer.train()
    return trainer.step


def metrics(folder, *names):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [{name: line[name] for name in names if name in line} for line in lines] if names else lines
