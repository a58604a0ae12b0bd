"""What `mpcore quantize` does: calibrate, measure, and export."""

import math
import os
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from mpcore.config import Config
from mpcore.errors import ConfigError
from mpcore.interop import StoredModel
from mpcore.interop.conversion import check_destination, outside_source
from mpcore.models import DTYPES
from mpcore.quantization.export import export_fp8, fp8_settings
from mpcore.quantization.quantizer import CalibrationError, Quantizer
from mpcore.quantization.report import Report
from mpcore.quantization.scheme import Scheme
from mpcore.terminal import inert
from mpcore.training import commands
from mpcore.training.evaluation import validate
from mpcore.training.inputs import Inputs
from mpcore.training.watchdog import Heartbeat


def quantize(
    config: Config, output: str, scheme: Scheme | None = None, samples: int = 128, heartbeat: Heartbeat | None = None
) -> Report:
    """Exports the run's newest checkpoint, or else `train.init_from`. Every rank calls this, and gets the report."""
    scheme, heartbeat = scheme or Scheme(), heartbeat or Heartbeat()
    config, inputs, model = commands.load_for_inference(_checked(config, output, scheme, samples), heartbeat)
    data = replace(inputs, resuming=False).training_data(config)
    on_samples = {"data.train": (1.0, data)}, config.train.model_copy(update={"eval_samples": samples})
    measured_on = (inputs.valid, config.train) if inputs.valid else on_samples

    quantizer = Quantizer(model, scheme)
    with heartbeat.watched():
        with quantizer.calibrating():
            before = validate(model, *on_samples).loss
        if inputs.valid:
            before = validate(model, *measured_on).loss
        quantizer.round_weights()
        with quantizer.rounding_inputs():
            after = validate(model, *measured_on).loss
    if not math.isfinite(before + after):
        raise CalibrationError(f"the model's loss is not finite: {before} before, and {after} in FP8")

    stored = _as_configured(inputs, config)
    tokens = min(samples, data.total_samples) * config.train.seq_length
    perplexities = math.exp(min(before, 700)), math.exp(min(after, 700))
    report = Report(tokens, *perplexities, bool(inputs.valid), quantizer.expert_tokens())
    with heartbeat.excused("exporting"):
        notes = export_fp8(stored, quantizer, output, {"quantization_report.json": report.to_json()})
    return replace(report, notes=[*stored.notes, f"Weights: {stored.name}", *notes])


def start(config: Config, output: str, scheme: Scheme, samples: int, nproc: int | None) -> int:
    """Checks all that needs no ranks, and starts them."""
    config = _checked(config, output, scheme, samples)
    return commands.check_and_launch(partial(_quantize_rank, output, scheme, samples), config, nproc, training=False)


def _quantize_rank(output: str, scheme: Scheme, samples: int, config: Config, heartbeat: Heartbeat) -> None:
    if first_rank := not dist.is_initialized() or dist.get_rank() == 0:
        print(f"Calibrating on up to {samples} samples of {config.train.seq_length:,} tokens.", flush=True)
    report = quantize(config, output, scheme, samples, heartbeat)
    if first_rank:
        print(inert(f"{report}\nWrote {output}"))


def _checked(config: Config, output: str, scheme: Scheme, samples: int) -> Config:
    """The config to calibrate with. An FP8 run's own scales are made anew in each step, so it runs in bf16 here."""
    if samples < 1:
        raise ConfigError(f"calibration needs at least one sample, not {samples}")
    output = os.path.expanduser(output)  # noqa: PTH111 (pathlib would change a URL)
    check_destination(output, export=True)
    commands.require_weights(config)
    stored = _as_configured(Inputs.open(config), config)
    outside_source(output, stored)
    fp8_settings(stored, DTYPES[config.train.precision], scheme)
    if config.train.precision != "fp8":
        return config
    return config.model_copy(update={"train": config.train.model_copy(update={"precision": "bf16"})})


def _as_configured(inputs: Inputs, config: Config) -> StoredModel:
    """The export must compute what was calibrated, and a config may, say, rescale RoPE."""
    assert inputs.origin is not None
    return replace(inputs.origin, config=config.model)
