"""This host's memory, within the limits of a container or a Slurm job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_FILES = {  # by controller, for cgroups v2 and v1: the limit, the use, and the counters of reclaimable cache
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _limits())])


def available_memory() -> int:
    """Offloaded state is already taken off it."""
    room = [psutil.virtual_memory().available]
    for limit, folder, controller in _limits():
        _, used, cache = _CGROUP_FILES[controller]
        with suppress(OSError, ValueError, KeyError):
            counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            room.append(limit - int((folder / used).read_text()) + sum(int(counters[name]) for name in cache))
    return min(room)


def _limits() -> Iterator[tuple[int, Path, str]]:
    """Each limit on this process's cgroup or on one above it, with that group's folder and its controller."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            for level in (Path(path), *Path(path).parents) if controller in _CGROUP_FILES else ():
                folder = Path(f"/sys/fs/cgroup/{controller}/{level}")
                with suppress(OSError, ValueError):  # no limit at this level
                    yield int((folder / _CGROUP_FILES[controller][0]).read_text()), folder, controller
