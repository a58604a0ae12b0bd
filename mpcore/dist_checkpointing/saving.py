"""Saving: plan, snapshot where asked, write, and commit."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Self, TypedDict, Unpack
from weakref import WeakValueDictionary

from mpcore.dist_checkpointing import folder
from mpcore.dist_checkpointing.group import STALL_S, Group
from mpcore.dist_checkpointing.manifest import ATTACHMENTS, STORAGES, Manifest, StoredChunk, StoredTensor
from mpcore.dist_checkpointing.memory import synchronize
from mpcore.dist_checkpointing.plan import Plan, RankPlan, ShardInfo, make_plan
from mpcore.dist_checkpointing.snapshot import Snapshot, shortfall
from mpcore.dist_checkpointing.state import Globs, merge_values, shards_of, values_of
from mpcore.dist_checkpointing.storage import dtype_name
from mpcore.dist_checkpointing.stores import Location, Store, folders_of, is_inside, open_store
from mpcore.dist_checkpointing.tensors import ShardedTensor
from mpcore.dist_checkpointing.writer import Part, Writer, Written
from mpcore.errors import CheckpointError

logger = logging.getLogger(__name__)
Files = Mapping[str, bytes]
_writers: WeakValueDictionary[str, threading.Thread] = WeakValueDictionary()  # the last background save to each folder


class Options(TypedDict, total=False):
    files: Files | None  # attached and checksummed, as rank 0 gives them
    ignore: Globs  # keys and paths to leave out
    overwrite: bool  # replace a complete checkpoint, once the new one is complete too


@dataclass
class _Job:
    store: Store
    parts: list[Part]
    values: dict[str, Any]
    files: dict[str, bytes]
    overwrite: bool


class Saver:
    """Saves again and again, keeping its process group, its plan and its snapshot buffers. Methods are collective.

    `snapshot_limit` is the bytes of snapshot that a host may hold; by default, most of its free memory.
    After `stall_s` in which some rank has finished no file, that save and all later ones fail.
    With `alone`, this process saves by itself even where there is a process group.
    """

    def __init__(
        self, format: str = "zarr", *, snapshot_limit: int | None = None, stall_s: float = STALL_S, alone: bool = False
    ) -> None:
        if format not in STORAGES:
            raise CheckpointError(f"unknown checkpoint format {format!r}; choose from {', '.join(STORAGES)}")
        self.group = Group(alone, stall_s)
        self._storage, self._snapshot_limit = STORAGES[format], snapshot_limit
        self._shards: list[ShardInfo] | None = None  # what the plan was made for
        self._rank_plan = RankPlan()
        self._plan = Plan({}, [])  # rank 0's only
        self._snapshot: Snapshot | None = None
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, state: Any, path: Location, **options: Unpack[Options]) -> None:
        self._write(self._prepare(state, path, **options))

    def async_save(
        self, state: Any, path: Location, *, then: Callable[[bool], None] = lambda _: None, **options: Unpack[Options]
    ) -> Future[None]:
        """Returns once the tensors may be changed again. `then(saved)` runs after the write, before the future ends."""
        job = self._prepare(state, path, **options)
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()

        def finish() -> None:
            try:
                saved = False
                try:
                    self._write(job)
                    saved = True
                finally:
                    job.parts = []
                    then(saved)
                future.set_result(None)
            except Exception as error:
                if self.group.rank == 0:  # also where the program never asks for the result
                    logger.error("The save to %s failed: %s", job.store, error)
                future.set_exception(error)

        if self._take_snapshot(job):
            writer = threading.Thread(target=finish, name="checkpoint-save", daemon=False)
            writer.start()
            _writers[job.store.root] = writer
        else:
            finish()
        self._pending = future
        return future

    def wait(self) -> None:
        """Wait for the save in progress, and raise its failure."""
        if self._pending is not None:
            error = self._pending.exception()
            self._pending = None
            if error:
                raise error

    def check(self) -> None:
        """Raise the failure of a save that has ended. Does not wait, and is not collective."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self.release()

    def release(self) -> None:
        self._snapshot = None
        self.group.close()

    def measure(self, state: Any) -> int:
        """Check and plan a state, and return the bytes of its checkpoint's tensors."""
        self._prepare(state, ".")
        return self.group.on_first(lambda: sum(rank.written_bytes for rank in self._plan.ranks))

    def _prepare(
        self, state: Any, path: Location, files: Files | None = None, ignore: Globs = (), overwrite: bool = False
    ) -> _Job:
        self.wait()
        store = open_store(path)
        if earlier := _writers.get(store.root):  # its files would pass for those of a killed save, and be removed
            earlier.join()

        shards: list[ShardedTensor] = []
        described: list[ShardInfo] = []
        values: dict[str, Any] = {}

        def shards_changed() -> bool:
            for name, content in (files or {}).items():
                if not is_inside(name) or not isinstance(content, bytes):
                    raise CheckpointError(f"attached file {name!r} needs a relative name and bytes as its content")
            shards.extend(shards_of(state, self.group.rank, ignore))
            described.extend(map(ShardInfo.of, shards))
            values.update(values_of(state, ignore))
            synchronize(shards)
            return described != self._shards

        def plan(shards_by_rank: list[list[ShardInfo]]) -> list[RankPlan]:
            self._plan = make_plan(shards_by_rank, self._storage)
            return self._plan.ranks

        if self.group.any(shards_changed):
            self._shards = self._snapshot = None
            self._rank_plan, self._shards = self.group.scatter(described, plan), described
        parts = [(shards[index], box) for index, box in self._rank_plan.parts]
        return _Job(store, parts, values, {ATTACHMENTS + name: data for name, data in (files or {}).items()}, overwrite)

    def _take_snapshot(self, job: _Job) -> bool:
        if self._snapshot is None:
            if reason := shortfall(self.group, self._rank_plan.supplied_bytes, self._snapshot_limit):
                if self.group.rank == 0:
                    logger.warning("Saving %s synchronously, as a snapshot would not fit: %s", job.store, reason)
                return False
            self._snapshot = self.group.each(lambda: Snapshot(job.parts))
        self._snapshot.take(self.group, job.parts)
        job.parts = self._snapshot.parts
        return True

    def _write(self, job: _Job) -> None:
        group = self.group
        suffix, token = group.on_first(lambda: folder.begin(job.store, self._file_names(job), job.overwrite))
        staged = job.store.sibling(suffix) if suffix else job.store
        try:
            group.each_on_storage(lambda: folder.check_shared(staged, folder.JOURNAL, token, job.store))
            written = Writer(group, staged, self._storage, self._rank_plan, job.parts).write()
            group.decide((written, job.values), lambda offers: self._commit(job, staged, offers))
        except CheckpointError:
            with suppress(CheckpointError):
                # Rank 0 hears from every rank first, so none is still writing.
                group.on_first(lambda: folder.remove(staged) if folder.status(staged) == "unfinished" else None)
            raise

    def _file_names(self, job: _Job) -> list[str]:
        names = [*self._plan.file_names(), *self._storage.metadata_names(self._plan.layouts)]
        if clash := folders_of(names) & {*folder.RESERVED, ATTACHMENTS.rstrip("/")}:
            raise CheckpointError(f"{min(clash)!r} is a name of the checkpoint's own, and cannot name a zarr array")
        return [*names, *job.files]

    def _commit(self, job: _Job, staged: Store, offers: list[tuple[Written, dict[str, Any]]]) -> None:
        tensors = {
            key: StoredTensor(dtype_name(layout.dtype), layout.shape, layout.chunk_shape, [])
            for key, layout in self._plan.layouts.items()
        }
        manifest = Manifest(self._storage.name, {}, tensors, {}, {})  # type: ignore[arg-type]
        differing: set[str] = set()
        for written, values in offers:
            manifest.sizes |= written.sizes
            manifest.checksums |= written.checksums
            differing.update(merge_values(manifest.values, values))
        if differing:
            logger.warning("Ranks differ in %s; the lowest rank's value is saved", ", ".join(sorted(differing)))
        for key, _, record in sorted((chunk for written, _ in offers for chunk in written.chunks), key=itemgetter(1)):
            tensors[key].chunks.append(StoredChunk(*record))
        files = job.files | self._storage.root_metadata(manifest)
        for name, content in files.items():
            staged.write(name, [content])
            manifest.add_file(name, content)
        for name in folders_of(files):
            staged.sync(name)
        folder.commit(staged, job.store, manifest.encode())


def save(state: Any, path: Location, format: str = "zarr", *, alone: bool = False, **options: Unpack[Options]) -> None:
    """Save nested dicts and lists of shards, DTensors, tensors and JSON values, in bounded memory. Collective."""
    with Saver(format, alone=alone) as saver:
        saver.save(state, path, **options)


def async_save(
    state: Any, path: Location, format: str = "zarr", *, alone: bool = False, **options: Unpack[Options]
) -> Future[None]:
    """As `save`, but returns once the tensors may be changed again. For repeated saves, a `Saver` pauses less."""
    saver = Saver(format, alone=alone)
    saver.group.unregister()
    try:
        return saver.async_save(state, path, then=lambda _: saver.release(), **options)
    except Exception:
        saver.release()
        raise
