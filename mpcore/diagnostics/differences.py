"""Tells a bug from rounding, given what a layout and one process computed from the same batches."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

FP32_TOLERANCE = 2e-5
ROUNDING_FACTOR = 3
_FAINT = 0.03  # of a typical element of the whole gradient


class Box(NamedTuple):
    offset: tuple[int, ...]
    values: Tensor


Step = dict[str, list[Box]]
"""Every rank's boxes of the loss, of each gradient in the order of the backward pass, and of the gradient's norm."""


class Difference(NamedTuple):
    step: int
    name: str
    error: float
    allowed: float
    ratio: float
    """Of the layout's norm to that of one process: 2 or 0.5 points to a sum that ran twice, or not at all."""

    @property
    def excess(self) -> float:
        return math.inf if math.isnan(self.error) else self.error / self.allowed


def differences(actual: list[Step], exact: list[Step], rounded: list[Step] | None = None) -> list[Difference]:
    """`exact` is one process in fp32. In a lower precision, one process's `rounded` results set the error allowed.

    That is a multiple of its largest error over all tensors of a kind, since any one of them may be lucky.
    """
    rounding: dict[str, float] = defaultdict(float)
    for _, name, error, _ in _errors(rounded, exact) if rounded else ():
        rounding[_kind(name)] = max(rounding[_kind(name)], error)
    # A single number's error can cancel to nothing, so no kind is held to less than the median one's.
    usual = median(rounding.values()) if rounded else 0
    return [
        Difference(step, name, error, max(ROUNDING_FACTOR * max(rounding[_kind(name)], usual), FP32_TOLERANCE), ratio)
        for step, name, error, ratio in _errors(actual, exact)
    ]


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _errors(actual: list[Step], exact: list[Step]) -> Iterator[tuple[int, str, float, float]]:
    for step, (ours, theirs) in enumerate(zip(actual, exact, strict=True), 1):
        wanted = {name: _worst(boxes, _zeros_around(boxes)) for name, boxes in theirs.items()}
        gradients = torch.cat([x.flatten() for x in wanted.values() if x.dim()])
        typical = gradients.square().mean().sqrt()
        for name, expected in wanted.items():
            found = _worst(ours.get(name, []), expected)
            # A gradient that should be zero is all rounding. A key bias's sums the same terms as its weight's.
            weight = wanted[re.sub(r"\bk\.bias$", "k.weight", name)]
            floor = max(_FAINT * typical, weight.square().mean().sqrt())
            scale = max(expected.norm(), floor * expected.numel() ** 0.5)
            yield step, name, float((found - expected).norm() / scale), float(found.norm() / expected.norm())


def _zeros_around(boxes: list[Box]) -> Tensor:
    ends = [[start + size for start, size in zip(offset, values.shape, strict=True)] for offset, values in boxes]
    return torch.zeros([max(column) for column in zip(*ends, strict=True)], dtype=torch.float64)


def _worst(boxes: list[Box], expected: Tensor) -> Tensor:
    """The whole tensor: of each element the replica that is furthest off, or a NaN where no rank has it."""
    whole, distance = torch.full_like(expected, torch.nan), torch.full_like(expected, -1)
    for offset, values in boxes:
        at = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
        off = (values - expected[at]).abs().nan_to_num(torch.inf, torch.inf)
        whole[at], distance[at] = torch.where(off > distance[at], values, whole[at]), off.maximum(distance[at])
    return whole
