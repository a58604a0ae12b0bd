"""Quantises a Hugging Face model in each scheme, and measures its perplexity here and in transformers.

    python scripts/check_quantization.py [--model MODEL] [--text FILE]

It downloads the model. The default text is Python's language reference, with a paragraph on each line. Of the distinct
lines, the first fifth calibrates and the rest is held out. It fails if any export loses 3% or more in
transformers, or the default scheme does in the simulation.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

from mpcore import load_config
from mpcore.config import Config
from mpcore.data import Loader
from mpcore.quantization import Scheme, quantize
from mpcore.training.inputs import Inputs

SETTINGS = "train: {seq_length: 512, eval_samples: 16, global_batch_size: 16, micro_batch_size: 2, compile: false}"


def prepare(name: str, text: str, folder: Path) -> Config:
    documents = list(dict.fromkeys(filter(None, text.splitlines())))
    cut = len(documents) // 5
    overrides = [f"train.init_from={name}", f"output_dir={folder}"]
    for split, part in (("train", documents[:cut]), ("valid", documents[cut:])):
        (source := folder / f"{split}.txt").write_text("\n".join(part))
        command = ["preprocess", source, "--output", folder / split, "--tokenizer", name, "--workers", "1"]
        subprocess.run([sys.executable, "-m", "mpcore", *command], check=True, stdout=subprocess.DEVNULL)
        overrides.append(f"data.{split}={folder / split}")
    (folder / "run.yaml").write_text(SETTINGS)
    return load_config(folder / "run.yaml", overrides)


@torch.no_grad()
def their_perplexity(name: str, config: Config) -> float:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not any(report.values()), report
    ((_, held_out),) = Inputs.open(config).valid.values()
    losses = []
    for batch in Loader(
        held_out, 1, dp_rank=0, dp_size=1, limit=min(config.train.eval_samples, held_out.total_samples)
    ):
        logits = model(torch.from_numpy(batch.tokens)).logits[0]
        losses.append(F.cross_entropy(logits.float(), torch.from_numpy(batch.labels[0])))
    return math.exp(torch.stack(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path)
    arguments = parser.parse_args()
    reference = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = arguments.text.read_text() if arguments.text else "\n".join(reference)
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        config = prepare(arguments.model, text, Path(folder))
        original = their_perplexity(arguments.model, config)
        for weights, inputs in product(("channel", "tensor"), ("dynamic", "static")):
            scheme, output = Scheme(weights=weights, inputs=inputs), f"{folder}/{weights}-{inputs}"
            report = quantize(config, output, scheme)
            pairs = (report.perplexity_before, report.perplexity_after), (original, their_perplexity(output, config))
            ours, theirs = (f"{before:.3f} to {after:.3f} ({after / before - 1:+.2%})" for before, after in pairs)
            tokens = report.calibration_tokens
            print(f"{weights}, {inputs}, on {tokens:,} tokens: {ours}; in transformers {theirs}", flush=True)
            if not all(after < 1.03 * before for before, after in (pairs if scheme == Scheme() else pairs[1:])):
                failures.append(f"{weights}, {inputs}")
    if failures:
        sys.exit(f"Perplexity rose by 3% or more with {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
