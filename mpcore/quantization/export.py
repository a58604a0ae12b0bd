"""Streams a stored model and its calibration into a Hugging Face folder in FP8. No weight is ever whole in memory."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing import Source, TensorInfo
from mpcore.dist_checkpointing.group import Group
from mpcore.dist_checkpointing.stores import LocalStore
from mpcore.errors import ConfigError
from mpcore.interop import StoredModel
from mpcore.interop.architecture import weight_shapes
from mpcore.interop.conversion import check_destination, serial_operators, staged_folder
from mpcore.interop.hf_config import family_of
from mpcore.interop.huggingface import exported_settings, write_side_files
from mpcore.interop.links import Link, Linked
from mpcore.interop.safetensors import write_safetensors
from mpcore.interop.stream import Stream, in_cached_blocks
from mpcore.kernels import fp8
from mpcore.quantization.layer import row_amax
from mpcore.quantization.quantizer import CalibrationError, Quantizer
from mpcore.quantization.scheme import INPUT_AMAX, WEIGHT_AMAX, Scheme

CALIBRATION = "calibration"


class Fp8Weights(Source):
    """`weights`, with FP8 codes and scales in place of each matrix that `calibration` has an amax for."""

    def __init__(self, weights: Source, calibration: Source, scheme: Scheme) -> None:
        self._weights, self._calibration = weights, calibration
        self.tensors = tensors = {}
        for key, info in weights.tensors.items():
            name = key.removesuffix(".weight")
            if name + WEIGHT_AMAX not in calibration.tensors:
                tensors[key] = info
                continue
            tensors[key] = TensorInfo(info.shape, fp8.E4M3)
            shape = (info.shape[0], 1) if scheme.weights == "channel" else (1,)
            tensors[f"{name}.weight_scale"] = TensorInfo(shape, torch.float32)
            if scheme.inputs == "static":
                tensors[f"{name}.input_scale"] = TensorInfo((1,), torch.float32)

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        name, _, kind = key.rpartition(".")
        if kind.endswith("_scale"):
            stored = name + (INPUT_AMAX if kind == "input_scale" else WEIGHT_AMAX)
            out.copy_(fp8.scale_of(self._amax(stored, offset[0], len(out))).view_as(out))
        elif out.dtype == fp8.E4M3:
            weight = torch.empty(out.shape, dtype=self._weights.tensors[key].dtype)
            self._weights.read(key, offset, weight)
            amax = self._amax(name + WEIGHT_AMAX, offset[0], len(out))
            if (row_amax(weight) > amax).any():
                raise CalibrationError(f"{key} exceeds its amax, so these are not the weights that were calibrated")
            scales = fp8.scale_of(amax)[:, None].expand_as(out)
            for index in in_cached_blocks(out.shape):
                out[index] = fp8.cast(weight[index], scales[index])
        else:
            self._weights.read(key, offset, out)

    def _amax(self, key: str, first_row: int, rows: int) -> Tensor:
        first_row, rows = (0, 1) if self._calibration.tensors[key].shape == (1,) else (first_row, rows)
        amax = torch.empty(rows)
        self._calibration.read(key, [first_row], amax)
        return amax


def fp8_settings(model: StoredModel, dtype: torch.dtype, scheme: Scheme) -> dict[str, Any]:
    """The export's config.json. It refuses a model that has none."""
    settings = exported_settings(model, dtype)
    if (family := family_of(settings)).transposed:
        raise ConfigError(
            f"in transformers this model is a {family.architecture}, whose layers are not Linear modules, "
            "so it could not load them in FP8"
        )
    return settings | {"quantization_config": scheme.quantization_config()}


def export_fp8(
    model: StoredModel, quantizer: Quantizer, destination: str, files: Mapping[str, bytes] = {}
) -> list[str]:
    """Writes `destination`, whole or not at all, and returns what the user should be told. Every rank calls this.

    `model` holds the weights that `quantizer` was calibrated on. Each rank streams its share of the files from there.
    """
    dtype, destination = quantizer.model.dtype, os.path.expanduser(destination)  # noqa: PTH111
    settings = fp8_settings(model, dtype, quantizer.scheme)
    family = family_of(settings)
    # Cast as a load casts them, so these are the calibrated weights bit for bit.
    weights = Stream(model.weights_for(dtype), dict.fromkeys(weight_shapes(model.config), dtype), lambda *_: None)

    def stage() -> Path:
        check_destination(destination, export=True)
        return staging.enter_context(staged_folder(destination, model, weights.size // dtype.itemsize))

    @serial_operators()
    def write_weights() -> None:
        ours = Fp8Weights(weights, dc.open_checkpoint(folder / CALIBRATION), quantizer.scheme)
        links = family.links({key: info.shape for key, info in ours.tensors.items()}, family.prefix)
        write_safetensors(Linked(ours, map(Link.reverse, links)), folder, ranks.rank, ranks.size)

    def publish() -> list[str]:
        for name, content in files.items():
            LocalStore(str(folder)).write(name, [content])
        notes = write_side_files(model, settings, folder)
        staging.close()
        return notes + (quantizer.scheme.notes_on_experts() if model.config.moe else [])

    with Group() as ranks, ExitStack() as staging:
        folder = ranks.on_first(stage)
        dc.save(quantizer.sharded_state_dict(), folder / CALIBRATION, "torch")
        ranks.each(write_weights)
        return ranks.on_first(publish)
