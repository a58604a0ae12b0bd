"""Fits the planner's time model to published Megatron runs, and predicts each run from a fit that left it out.

    python scripts/fit_planner.py FOLDER

FOLDER holds korthikanti_time.csv and megatron_readme_h100.csv. docs/planning.md says where they are from.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcore.config import Config
from mpcore.pipeline.simulator import Cost
from mpcore.planner.devices import describe
from mpcore.planner.layout import Candidate, Layout
from mpcore.planner.timing import FITTED, Calibration, Clock
from mpcore.planner.traffic import Collective


class Megatron(Clock):
    """Every stage has as many layers."""

    def stage_layers(self) -> tuple[int, ...]:
        stages = self.run.layout.pp * self.run.chunks
        return (self.run.model.num_layers // stages,) * stages


class Megatron2022(Megatron):
    """Its attention wrote all S x S scores to memory, and every run recomputed at least that."""

    def attention(self) -> Cost:
        run, length = self.run, self.run.config.train.seq_length
        scores = run.batching[1] * run.heads[0] * length**2
        product = 2 * scores * run.model.head_size / self.flops
        # Bytes for each score. Forward: two products (4), softmax (4), dropout (5). Backward: 8, 6 and 5.
        forward, backward = 2 * product + 13 * scores / self.bandwidth, 4 * product + 19 * scores / self.bandwidth
        return Cost(forward, backward + (forward if run.layout.recompute == "none" else 0), 0)


class Megatron2024(Megatron):
    """It ran with --tp-comm-overlap. In fp32, the 32B run's gradients could not have crossed the network in time."""

    gradient_width = 2

    def collectives(self) -> list[Collective]:
        return [collective._replace(overlapped=True) for collective in super().collectives()]


class Published(NamedTuple):
    name: str
    clock: type[Clock]
    run: Candidate
    seconds: float

    def error(self, calibration: Calibration) -> float:
        return self.clock(self.run, calibration).step() / self.seconds - 1


def gpt3(layers: int, hidden: int, heads: int, vocabulary: int, length: int, batch: int, tied: bool) -> Config:
    model = {"num_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocabulary}
    model |= {"activation": "gelu", "tie_embeddings": tied}
    train = {"seq_length": length, "global_batch_size": batch}
    return Config.parse({"output_dir": "unused", "model": model, "train": train, "data": {"train": "demo"}})


def rows(path: Path) -> Iterator[dict]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: int(value) if value.isdigit() else value for key, value in row.items()}


def a100_runs(folder: Path) -> Iterator[Published]:
    for row in rows(folder / "korthikanti_time.csv"):
        shape = (row["num_blocks"], row["hidden"], row["attn_heads"], 51200, row["seq_size"], row["batch_size"])
        layout = Layout(
            row["tensor_par"],
            row["pipeline_par"],
            virtual_stages=row["pipeline_interleaving"],
            sequence_parallel=row["tensor_par_comm_type"] == "rs_ag",
            micro_batch_size=row["microbatch_size"],
            recompute="full" if row["activation_recompute"] == "full" else "none",
        )
        run = Candidate(gpt3(*shape, tied=True), layout, row["num_procs"], describe("a100", row["num_procs"]))
        name = f"{row['model'].split('-')[1]}, {row['activation_recompute']}"
        yield Published(name, Megatron2022, run, float(row["iter_s"]))


def h100_runs(folder: Path, interleaved: bool) -> Iterator[Published]:
    for row in rows(folder / "megatron_readme_h100.csv"):
        config = gpt3(row["layers"], row["hidden"], row["heads"], row["vocab"], row["seq"], row["gbs"], tied=False)
        chunks = row["layers"] // row["pp"] if interleaved else 1
        layout = Layout(row["tp"], row["pp"], virtual_stages=chunks, recompute="none")
        run = Candidate(config, layout, row["gpus"], describe("h100", row["gpus"]))
        # Megatron counted full attention, which is causal attention at twice the length.
        flops = row["gbs"] * row["seq"] * config.model.flops_per_token(2 * row["seq"])
        yield Published(row["model"], Megatron2024, run, flops / row["gpus"] / float(row["tflops_per_gpu"]) / 1e12)


def fit(runs: list[Published], start: Calibration) -> Calibration:
    """Gauss-Newton on the logarithms of the times. Each constant is a share, so it stays within 0 and 1."""

    def residuals(values: np.ndarray) -> np.ndarray:
        return np.log1p([run.error(Calibration(*values)) for run in runs])

    values = np.array(start)
    for _ in range(20):
        base, before = residuals(values), values.copy()
        slopes = np.stack([(residuals(values + step) - base) / 1e-3 for step in 1e-3 * np.eye(len(values))], axis=1)
        change = np.linalg.lstsq(slopes, -base)[0]
        free = ~((values == 1) & (change > 0) | (values == 0.01) & (change < 0))
        values[free] += np.linalg.lstsq(slopes[:, free], -base)[0].clip(-0.2, 0.2)
        values = values.clip(0.01, 1)
        if np.abs(values - before).max() < 0.005:
            break
    return Calibration(*values.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-interleaving", action="store_true", help="assume that the H100 runs had none")
    arguments = parser.parse_args()
    runs = [*a100_runs(arguments.folder), *h100_runs(arguments.folder, not arguments.no_interleaving)]
    errors, overall = [], fit(runs, Calibration(*[0.5] * len(FITTED)))
    for left_out in runs:
        errors.append(left_out.error(fit([run for run in runs if run is not left_out], overall)))
        print(f"{left_out.run.device.name} {left_out.name:16}{left_out.seconds:7.2f} s {errors[-1]:+7.1%}")
    print(f"left out: mean error {np.abs(errors).mean():.1%}, worst {np.abs(errors).max():.1%}")
    print("fitted to all:", *(f"{name} {value:.2f}" for name, value in overall._asdict().items()))
    print(f"the planner's constants: mean error {np.abs([run.error(FITTED) for run in runs]).mean():.1%}")


if __name__ == "__main__":
    main()
