"""Measures what a rank holds and sends. Both meters work alike on real and on fake tensors."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mpcore.parallel import ParallelState


class MemoryMeter(TorchDispatchMode):
    """The bytes of the tensors that are made inside `with`, until they are freed.

    It does not see what an operation uses inside itself, nor what an allocator rounds up or keeps. Run uncompiled.
    """

    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__()
        self.held = self.peak = 0
        self._device_type = device_type
        self._storages: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace not in ("prim", "c10d") and not func.is_view and not func._schema.is_mutable:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor) and tensor.device.type == self._device_type:
                    self._add(tensor)
        return result

    def _add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()

        def free(_: object) -> None:
            del self._storages[key]
            self.held -= size

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, free)
            self.held += size
            self.peak = max(self.peak, self.held)


class Volume(NamedTuple):
    calls: int
    bytes: int
    """Of the whole tensor: an all-gather's result, a reduce-scatter's input."""


Traffic = dict[tuple[str, str], Volume]
"""By the kind of collective and the name of its axis."""


@contextmanager
def recorded_traffic(state: ParallelState) -> Iterator[Traffic]:
    """This rank's collectives inside `with`. The result is filled at its end."""
    before, traffic = state.world.traffic.copy(), Traffic()
    yield traffic
    traffic.update(traffic_of(state.world.traffic - before))


def traffic_of(counts: Counter[tuple[str, str, str]]) -> Traffic:
    keys = sorted({(kind, axis) for kind, axis, _ in counts})
    return {key: Volume(counts[*key, "calls"], counts[*key, "bytes"]) for key in keys}
