"""One table of shared boxes maps another format's tensors to ours, and read backwards it maps ours to theirs."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpcore.dist_checkpointing import Source, TensorInfo
from mpcore.dist_checkpointing.boxes import Shape
from mpcore.errors import CheckpointError


class Region(NamedTuple):
    key: str
    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, key: str, shape: Shape) -> "Region":
        return cls(key, (0,) * len(shape), shape)

    def narrow(self, axis: int, start: int, size: int) -> "Region":
        offset, shape = list(self.offset), list(self.shape)
        offset[axis] += start
        shape[axis] = size
        return Region(self.key, tuple(offset), tuple(shape))


class Link(NamedTuple):
    """Two regions that hold the same numbers. One may have more axes, in front and of size 1."""

    target: Region
    origin: Region
    transposed: bool = False

    def reverse(self) -> "Link":
        return Link(self.origin, self.target, self.transposed)


class Linked(Source):
    """Tensors put together from regions of `origin`'s. Those given in `padded` have that shape, and end in zeros.

    `copies` lead to a second stored copy of a tensor. Whatever is read must be equal in both.
    """

    def __init__(
        self, origin: Source, links: Iterable[Link], copies: Iterable[Link] = (), padded: Mapping[str, Shape] = {}
    ) -> None:
        self._origin = origin
        self._links, self._copies = _by_target(links), _by_target(copies)
        self.tensors = {
            key: TensorInfo(padded.get(key) or extent(link.target for link in own), self._dtype_of(own))
            for key, own in self._links.items()
        }
        self._padded = set(padded)

    def read(self, key: str, offset: Sequence[int], out: Tensor) -> None:
        if key in self._padded:
            out.zero_()
        self._gather(self._links[key], offset, out)
        if key in self._copies:
            copy = torch.empty_like(out)
            self._gather(self._copies[key], offset, copy)
            if not torch.equal(copy, out):
                raise CheckpointError(
                    f"the embeddings are said to be tied, but the stored {self._copies[key][0].origin.key} differs "
                    f"from {self._links[key][0].origin.key}"
                )

    def _dtype_of(self, links: Sequence[Link]) -> torch.dtype:
        first, *others = {self._origin.tensors[link.origin.key].dtype for link in links}
        return torch.float32 if others else first

    def _gather(self, links: Sequence[Link], offset: Sequence[int], out: Tensor) -> None:
        for target, origin, transposed in _across_rows(links, offset, out):
            part, skipped = out, []
            for axis, (at, start, size) in enumerate(zip(offset, target.offset, target.shape, strict=True)):
                low, high = max(at, start), min(at + out.shape[axis], start + size)
                if low >= high:
                    break
                part = part.narrow(axis, low - at, high - low)
                skipped.append(low - start)
            else:
                if transposed:
                    part, skipped = part.T, skipped[::-1]
                self._read_region(origin, skipped, part)

    def _read_region(self, origin: Region, skipped: list[int], part: Tensor) -> None:
        axes = len(origin.shape)
        start = [at + n for at, n in zip(origin.offset, ([0] * axes + skipped)[len(skipped) :], strict=True)]
        part = part.view(((1,) * axes + part.shape)[part.dim() :])
        dtype = self._origin.tensors[origin.key].dtype
        buffer = part if part.dtype == dtype and part.is_contiguous() else torch.empty(part.shape, dtype=dtype)
        self._origin.read(origin.key, start, buffer)
        if buffer is not part:
            part.copy_(buffer)


def extent(regions: Iterable[Region]) -> Shape:
    """The smallest shape that holds all the regions."""
    ends = [[at + n for at, n in zip(region.offset, region.shape, strict=True)] for region in regions]
    return tuple(map(max, zip(*ends, strict=True)))


def _by_target(links: Iterable[Link]) -> dict[str, list[Link]]:
    groups = defaultdict(list)
    for link in links:
        groups[link.target.key].append(link)
    return {key: sorted(own, key=_end_row) for key, own in groups.items()}


def _end_row(link: Link) -> int:
    return sum(link.target.offset[:1] + link.target.shape[:1])


def _across_rows(links: Sequence[Link], offset: Sequence[int], out: Tensor) -> Sequence[Link]:
    """Those that a box meets along the first axis, where they form a grid. A stack of experts has thousands."""
    if len(links) == 1:
        return links
    stop = bisect_left(links, offset[0] + len(out), key=lambda link: link.target.offset[0])
    return links[bisect_right(links, offset[0], key=_end_row) : stop]


def check_shapes(name: str, stored: Mapping[str, TensorInfo], expected: Mapping[str, Shape]) -> None:
    """`stored` must hold the expected tensors and no others, as plain floating-point numbers."""
    if missing := [key for key in expected if key not in stored]:
        raise CheckpointError(f"{name} lacks {_some(missing)}")
    if unused := [key for key in stored if key not in expected]:
        raise CheckpointError(f"{name} holds {_some(unused)}, which this architecture would not use")
    for key, (shape, dtype) in stored.items():
        if tuple(shape) != expected[key]:
            raise CheckpointError(f"{name}: {key} has shape {tuple(shape)}, and the architecture needs {expected[key]}")
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise CheckpointError(f"{name}: {key} is {dtype}; mpcore reads fp32, bf16 and fp16 weights")


def check_links(
    name: str, stored: Mapping[str, TensorInfo], links: Iterable[Link], padded: Mapping[str, Shape] = {}
) -> None:
    """The links must use all of `stored`. `padded` gives the shapes of tensors that end in padding."""
    needed = {key: extent(link.target for link in own) for key, own in _by_target(map(Link.reverse, links)).items()}
    check_shapes(name, stored, needed | dict(padded))


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more tensors" if len(keys) > 3 else "")
