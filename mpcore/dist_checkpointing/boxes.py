"""Arithmetic on boxes. A box is one half-open range `(start, stop)` for each axis."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from math import prod

Box = tuple[tuple[int, int], ...]
Shape = tuple[int, ...]


def box_at(offset: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple([(start, start + size) for start, size in zip(offset, shape, strict=True)])


def whole(shape: Sequence[int]) -> Box:
    return tuple([(0, size) for size in shape])


def corner(box: Box) -> Shape:
    return tuple([start for start, _ in box])


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    return prod([stop - start for start, stop in box])


def slices(box: Box, origin: Sequence[int]) -> tuple[slice, ...]:
    """The index of `box` in an array whose first element is at `origin`."""
    return tuple([slice(start - base, stop - base) for (start, stop), base in zip(box, origin, strict=True)])


def intersect(first: Box, second: Box) -> Box | None:
    common = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def cut(box: Box, cell: Shape) -> Iterator[tuple[Shape, Box]]:
    """The position of each cell of a regular grid that `box` meets, with the part of `box` inside it, in C order."""
    if not volume(box):
        return iter(())
    positions, ranges = [], []
    for (start, stop), size in zip(box, cell, strict=True):
        indices = range(start // size, -(-stop // size))
        positions.append(indices)
        ranges.append([(max(start, i * size), min(stop, (i + 1) * size)) for i in indices])
    return zip(product(*positions), product(*ranges), strict=True)


def cell_box(position: Shape, cell: Shape, shape: Shape) -> Box:
    return tuple([(i * size, min((i + 1) * size, end)) for i, size, end in zip(position, cell, shape, strict=True)])


def grid(shape: Shape, cell: Shape) -> Shape:
    """The number of cells along each axis."""
    return tuple([-(-size // step) for size, step in zip(shape, cell, strict=True)])


def flat_index(position: Sequence[int], shape: Sequence[int]) -> int:
    index = 0
    for i, size in zip(position, shape, strict=True):
        index = index * size + i
    return index


def slab_shape(shape: Shape, limit: int) -> Shape:
    """A contiguous part of `shape` with at most `limit` elements, which divides it where a near size does."""
    slab = [max(size, 1) for size in shape]
    for axis, size in enumerate(slab):
        if prod(slab) <= limit:
            break
        parts = -(-size // max(limit // prod(slab[axis + 1 :]), 1))
        parts = next((count for count in range(parts, 2 * parts) if size % count == 0), parts)
        slab[axis] = -(-size // parts)
    return tuple(slab)


def slabs(box: Box, limit: int) -> Iterator[Box]:
    """`box` in pieces of at most `limit` elements."""
    shape, origin = extent(box), corner(box)
    for _, piece in cut(whole(shape), slab_shape(shape, limit)):
        yield tuple([(start + base, stop + base) for (start, stop), base in zip(piece, origin, strict=True)])


def tiling_flaw(shape: Shape, boxes: Collection[Box]) -> str | None:
    """Where `boxes` fail to cover `shape` exactly once, or None.

    A box's indicator function is the prefix sum of its signed corners, so the boxes tile the shape exactly when their
    corners cancel the shape's own. This takes linear time.
    """
    axes = [axis for axis, size in enumerate(shape) if any(box[axis] != (0, size) for box in boxes)]
    signs = [prod(choice) for choice in product((1, -1), repeat=len(axes))]
    corners: Counter[Shape] = Counter()
    for weight, group in ((1, boxes), (-1, [whole(shape)])):
        for box in group:
            for point, sign in zip(product(*[box[axis] for axis in axes]), signs, strict=True):
                corners[point] += weight * sign
    first = min((point for point, count in corners.items() if count), default=None)
    if first is None:
        return None
    where = dict(zip(axes, first, strict=True))
    element = tuple(where.get(axis, 0) for axis in range(len(shape)))
    return f"{'shards overlap' if corners[first] > 0 else 'shards leave a gap'} at element {element}"
