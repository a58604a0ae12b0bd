"""A folder of files, on a file system or in an object store."""

import errno
import io
import logging
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.group import THREADS, compute_threads, note_progress
from mpcore.errors import CheckpointError

logger = logging.getLogger(__name__)
T = TypeVar("T")
Location = str | os.PathLike[str]
Reader = io.RawIOBase | io.BufferedIOBase

RETRY_DELAYS_S = (0.1, 0.5, 2.0)
PAGE = 4096
_DIRECT_BYTES = 256 << 10  # smaller files go through the page cache
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def is_inside(name: str) -> bool:
    """Whether a relative file name stays within its folder."""
    return name.isprintable() and "\\" not in name and {"", ".", ".."}.isdisjoint(name.split("/"))


def open_store(location: Location) -> "Store":
    text = os.fspath(location).removeprefix("file://")
    if "://" in text:
        from mpcore.dist_checkpointing.object_store import ObjectStore

        return ObjectStore(text)
    if text.startswith(("s3:/", "gs:/", "az:/")):
        raise CheckpointError(f"{text} looks like a URL that went through pathlib; pass URLs as strings")
    return LocalStore(text)


class Store(ABC):
    """Public methods retry I/O errors and then raise CheckpointError. A file that a read cannot find is damage."""

    root: str
    threads = THREADS
    direct = False  # whether `write_bulk` is faster when given one page-aligned buffer

    def __str__(self) -> str:
        return self.root

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def child(self, name: str) -> "Store":
        return open_store(self.locate(name))

    def sibling(self, suffix: str) -> "Store":
        return open_store(self.root + suffix)

    def stream(self, name: str, start: int, size: int, consume: Callable[[Reader, int], T]) -> T:
        """Call `consume` with a reader of `size` bytes from `start` on, and the size of the whole file."""

        def attempt() -> T:
            try:
                reader, file_size = self._open(name, start, size)
            except _ABSENT:
                raise DamagedCheckpointError(f"{self.locate(name)} is missing") from None
            with reader:
                return consume(reader, file_size)

        return self._retry("read", name, attempt)

    def read(self, name: str, limit: int) -> bytes:
        """A whole file, which is refused unread where it is larger than `limit`."""
        size = self.size(name)
        if size is None:
            raise DamagedCheckpointError(f"{self.locate(name)} is missing")
        if size > limit:
            raise DamagedCheckpointError(f"{self.locate(name)} has {size:,} bytes, over its limit of {limit:,}")
        content = bytearray(size)
        self.read_into(name, 0, memoryview(content))
        return bytes(content)

    def read_into(self, name: str, start: int, out: memoryview) -> None:
        if len(out) and not self.stream(name, start, len(out), lambda reader, _: fill(reader, out)):
            raise DamagedCheckpointError(f"{self.locate(name)} is cut short")

    def size(self, name: str) -> int | None:
        """None where there is no such file."""
        return self._retry("read", name, lambda: self._size(name))

    def entries(self) -> list[str]:
        """The files and folders directly inside."""
        return self._retry("list", "", self._entries)

    def write(self, name: str, parts: Sequence[Any]) -> None:
        """Write buffers as one file, durably."""
        self._retry("write", name, lambda: self._write(name, parts))

    def write_bulk(self, name: str, parts: Sequence[Any], aligned: np.ndarray | None = None) -> bool:
        """Write one of many files. Returns False where it is not durable until `sync(name)`.

        `aligned` is the same bytes at the start of a larger page-aligned buffer.
        """
        self.write(name, parts)
        return True

    def publish(self, name: str, content: bytes) -> None:
        """Write a file that appears whole or not at all, and durably."""
        self.write(name, [content])

    def sync(self, name: str) -> None:  # noqa: B027
        """Make a file, or the names in a folder, durable."""

    def free_bytes(self) -> int | None:
        return None

    def is_link(self) -> bool:
        return False

    def delete(self, names: Iterable[str]) -> None:
        """Delete these files, where they exist, and the folders that this leaves empty."""
        listed = list(names)
        self._retry("delete files in", "", lambda: self._delete(listed))

    def move(self, target: "Store", marker: str) -> None:
        """Move the folder. Where that takes several steps, the file `marker` arrives last and leaves first."""
        self._retry("move", "", lambda: self._move(target, marker))

    def _retry(self, verb: str, name: str, action: Callable[[], T], again: bool = True) -> T:
        delays = iter(RETRY_DELAYS_S if again else ())
        while True:
            note_progress(f"{verb} {self.locate(name)}")
            try:
                return action()
            except OSError as error:
                message = f"cannot {verb} {self.locate(name)}: {error.strerror or error}"
                lasting = error.errno in _LASTING or isinstance(error, (PermissionError, FileExistsError, *_ABSENT))
                if lasting or (delay := next(delays, None)) is None:
                    raise CheckpointError(message) from error
                logger.warning("%s; trying again", message)
                time.sleep(delay)

    @abstractmethod
    def _open(self, name: str, start: int, size: int) -> tuple[Reader, int]: ...

    @abstractmethod
    def _size(self, name: str) -> int | None: ...

    @abstractmethod
    def _entries(self) -> list[str]: ...

    @abstractmethod
    def _write(self, name: str, parts: Sequence[Any]) -> None: ...

    @abstractmethod
    def _delete(self, names: list[str]) -> None: ...

    @abstractmethod
    def _move(self, target: Any, marker: str) -> None: ...


def fill(reader: Reader, out: memoryview) -> bool:
    """Read until `out` is full; False where the file ends first."""
    while len(out):
        count = reader.readinto(out)
        if not count:
            return False
        out = out[count:]
    return True


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self._path = Path(root).absolute()  # a save in the background outlives a change of directory
        self.root = str(self._path)

    @cached_property
    def direct(self) -> bool:  # type: ignore[override]
        """Local disks take direct writes: faster than the page cache, and they evict no training data from it."""
        return self._file_system in ("ext4", "xfs")

    @cached_property
    def threads(self) -> int:  # type: ignore[override]
        """In memory there is no latency to hide, and more threads than cores only share the caches."""
        return compute_threads() if self._file_system == "tmpfs" else THREADS

    @cached_property
    def _file_system(self) -> str | None:
        with suppress(OSError):
            device = self._nearest_folder().stat().st_dev
            number = f"{os.major(device)}:{os.minor(device)}"
            for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
                if line.split()[2] == number:
                    return line.partition(" - ")[2].split()[0]
        return None

    def write_bulk(self, name: str, parts: Sequence[Any], aligned: np.ndarray | None = None) -> bool:
        size = sum(map(len, parts))
        if self.direct and size < _DIRECT_BYTES:  # syncing small files afterwards, all together, is 3 times as fast
            self._retry("write", name, lambda: self._write(name, parts, sync=False))
            return False
        if self.direct and aligned is not None:
            self._retry("write", name, lambda: self._write_direct(name, aligned, size))
        else:
            self.write(name, parts)
        return True

    def publish(self, name: str, content: bytes) -> None:
        self.write(f"{name}.tmp", [content])
        self._retry("write", name, lambda: (self._path / f"{name}.tmp").replace(self._path / name))
        self.sync("")
        self.sync("..")

    def sync(self, name: str) -> None:
        def attempt() -> None:
            descriptor = os.open(self.locate(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
                    raise
            finally:
                os.close(descriptor)

        # Linux reports a failed write-back once and drops the data, so a second try would succeed falsely.
        self._retry("sync", name, attempt, again=False)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_folder()).free

    def is_link(self) -> bool:
        return self._path.is_symlink()

    def _nearest_folder(self) -> Path:
        return next(path for path in (self._path, *self._path.parents) if path.exists())

    def _open(self, name: str, start: int, size: int) -> tuple[Reader, int]:
        reader = io.FileIO(self.locate(name))
        file_size = os.fstat(reader.fileno()).st_size
        if start:
            reader.seek(min(start, file_size))
        return reader, file_size

    def _size(self, name: str) -> int | None:
        with suppress(*_ABSENT):
            return (self._path / name).stat().st_size
        return None

    def _entries(self) -> list[str]:
        with suppress(*_ABSENT):
            return [path.name for path in self._path.iterdir()]
        return []

    def _write_direct(self, name: str, aligned: np.ndarray, size: int) -> None:
        try:
            self._write(name, [aligned[: size + -size % PAGE]], direct_size=size)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.direct = False
            self._write(name, [aligned[:size]])

    def _write(self, name: str, parts: Sequence[Any], sync: bool = True, direct_size: int = 0) -> None:
        path, flags = self.locate(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | (os.O_DIRECT if direct_size else 0)
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
        try:
            for part in parts:
                view = memoryview(part)
                while len(view):
                    view = view[os.write(descriptor, view) :]
            if direct_size % PAGE:
                os.ftruncate(descriptor, direct_size)
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with suppress(*_ABSENT):
                (self._path / name).unlink()
            note_progress()
        for folder in sorted(folders_of(names), key=len, reverse=True):
            with suppress(OSError):
                (self._path / folder).rmdir()
            note_progress()

    def _move(self, target: "LocalStore", marker: str) -> None:
        self._path.rename(target.root)
        target.sync("..")


def folders_of(names: Iterable[str]) -> set[str]:
    """Every folder on the way to these files, with "" for the root."""
    folders = {""}
    for name in names:
        while (name := name.rpartition("/")[0]) not in folders:
            folders.add(name)
    return folders
