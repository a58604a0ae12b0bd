"""Optimizer state in host memory, streamed through the device for each update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle

import torch
from torch import Tensor

from mpcore.dist_checkpointing.memory import allocate, pin

PIECE_ELEMENTS = 1 << 24
STREAMS = 3  # one uploads, one updates and one downloads, each with a piece of its own


class HostMemory:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._streams = [self._module.Stream() for _ in range(STREAMS)]

    def zeros_like(self, shard: Tensor, dtype: torch.dtype) -> Tensor:
        if not shard.is_cuda or shard.untyped_storage().device.type == "meta":
            return torch.zeros(len(shard), dtype=dtype, device="cpu")
        buffer = allocate(len(shard) * dtype.itemsize)
        pin(buffer, self._device, self)
        return torch.from_numpy(buffer).view(dtype)

    @contextmanager
    def streaming(self, adamw_: Callable[..., None]) -> Iterator[Callable[..., None]]:
        """Gives `adamw_` for state that is on the host. Its results may be used once the block has ended."""
        current, turns = self._module.current_stream(), cycle(self._streams)

        def streamed_(
            weight: Tensor, remainder: Tensor | None, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
        ) -> None:
            for start in range(0, len(weight), PIECE_ELEMENTS):
                piece = slice(start, start + PIECE_ELEMENTS)
                homes = [x[piece] for x in (exp_avg, exp_avg_sq, remainder) if x is not None]
                # The allocator hands a stream's freed memory only to that stream, so the copies need no events.
                with self._module.stream(next(turns)):
                    first, second, *low = staged = [x.to(self._device, non_blocking=True, copy=True) for x in homes]
                    adamw_(weight[piece], low[0] if low else None, grad[piece], first, second, scalars)
                    for home, updated in zip(homes, staged, strict=True):
                        home.copy_(updated, non_blocking=True)

        for stream in self._streams:
            stream.wait_stream(current)
        yield streamed_
        for stream in self._streams:
            current.wait_stream(stream)

    def synchronize(self) -> None:
        """After this the host may read and write the state."""
        self._module.synchronize()
