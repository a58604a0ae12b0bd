import itertools
import json
import random
from math import prod

import torch
import torch.distributed as dist

from mpcore import dist_checkpointing as dc
from mpcore.dist_checkpointing.manifest import crc32c

FORMATS = ("zarr", "torch")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, so NaNs with payloads too."""
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype == torch.bool else 256
    raw = torch.randint(high, (prod(shape) * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).reshape(shape) if raw.numel() else torch.empty(shape, dtype=dtype)


def same_bits(first, second):
    def raw(tensor):
        return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)

    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(raw(first), raw(second))


def random_boxes(shape, rng: random.Random):
    """Slices that tile the shape: a regular grid or an irregular cut, with some empty."""
    if rng.random() < 0.4:
        steps = [max(-(-size // rng.randint(1, 3)), 1) for size in shape]
        axes = [
            [slice(i, min(i + step, size)) for i in range(0, max(size, 1), step)]
            for size, step in zip(shape, steps, strict=True)
        ]
        return list(itertools.product(*axes))
    boxes = [tuple(slice(0, size) for size in shape)]
    for _ in range(rng.randint(0, 6) if shape else 0):
        box, axis = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        middle = rng.randint(box[axis].start, box[axis].stop)
        for half in (slice(box[axis].start, middle), slice(middle, box[axis].stop)):
            boxes.append((*box[:axis], half, *box[axis + 1 :]))
    return boxes


def shard_of(key, tensor, box, replica_id=0):
    return dc.ShardedTensor(key, tensor[box], tensor.shape, [part.start for part in box], replica_id)


def rows_of(key, tensor):
    """This rank's even share of the rows."""
    parts = dist.get_world_size() if dist.is_initialized() else 1
    return dc.ShardedTensor.from_rank_offsets(key, tensor.chunk(parts)[rank()].clone(), (0, rank(), parts))


def step_state(step):
    return {"w": rows_of("w", torch.full((512, 256), float(step))), "step": step}


def restore_step(source):
    loaded = dc.load(step_state(-1), source)
    assert (loaded["w"] == loaded["step"]).all()
    return loaded["step"]


def resume(root):
    with dc.CheckpointSeries(root) as series:
        return series.load_latest(restore_step)


def save_steps(root, steps, **options):
    with dc.CheckpointSeries(root, **options) as series:
        for step in steps:
            series.save(step, step_state(step))


def failure_of(action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except dc.CheckpointError as error:
        return error
    raise AssertionError("no error was raised")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


def rewrite_manifest(folder, change):
    """Edit the manifest and give it a right checksum, as the format's page describes."""
    fields = json.loads((folder / "manifest.json").read_bytes())
    del fields["crc32c"]
    change(fields)
    rest = json.dumps(fields).encode()[1:]
    (folder / "manifest.json").write_bytes(b'{"crc32c":"%08x",' % crc32c(rest) + rest)


class Lazy:
    """Lazy data over a tensor, which records the largest piece that was asked for."""

    def __init__(self, tensor):
        self.tensor, self.shape, self.dtype, self.device = tensor, tensor.shape, tensor.dtype, tensor.device
        self.largest = 0

    def __getitem__(self, index):
        piece = self.tensor[index].clone()
        self.largest = max(self.largest, piece.nbytes)
        return piece

    def __setitem__(self, index, value):
        assert (value.dtype, value.device) == (self.dtype, self.device)
        self.largest = max(self.largest, value.nbytes)
        self.tensor[index] = value
