"""The checkpoints of one run: `step_00000500/` folders, with retention, and resuming past damage."""

import logging
import re
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from mpcore.dist_checkpointing import folder
from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.dist_checkpointing.group import STALL_S
from mpcore.dist_checkpointing.loading import open_checkpoint
from mpcore.dist_checkpointing.saving import Files, Saver
from mpcore.dist_checkpointing.source import StoredSource
from mpcore.dist_checkpointing.stores import Location, Store, open_store
from mpcore.errors import CheckpointError

logger = logging.getLogger(__name__)
T = TypeVar("T")


def find_latest(path: Location) -> str | None:
    """The newest complete checkpoint, given a checkpoint, a series' folder or a run's folder. Not collective."""
    store = folder.current(open_store(path))
    if folder.status(store) in ("complete", "dcp"):
        return store.root
    for root in (store, store.child("checkpoints")):
        for step in _steps(root):
            if folder.status(candidate := root.child(_name(step))) in ("complete", "dcp"):
                return candidate.root
    return None


class CheckpointSeries:
    """Keeps the newest `keep` checkpoints (None: all), and every multiple of `keep_every`.

    Making one, and each method, is collective.
    """

    def __init__(
        self,
        root: Location,
        keep: int | None = 3,
        keep_every: int | None = None,
        format: str = "zarr",
        *,
        snapshot_limit: int | None = None,
        stall_s: float = STALL_S,
    ) -> None:
        if any(count is not None and count < 1 for count in (keep, keep_every)):
            raise CheckpointError(f"keep and keep_every are at least 1, not {keep} and {keep_every}")
        self._root, self._keep, self._keep_every = open_store(root), keep, keep_every
        self._saver = Saver(format, snapshot_limit=snapshot_limit, stall_s=stall_s)
        self._group = self._saver.group

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def pulse(self) -> int:
        """Rises while a save goes on and every rank takes part in it. Not collective."""
        return self._group.pulse

    def path(self, step: int) -> str:
        return self._root.locate(_name(step))

    def check_destination(self, state: Any, steps: range | list[int] | None = None) -> int:
        """Refuse a bad state, and a root that is not shared, writable or large enough. Returns a checkpoint's bytes.

        `steps` are those at which the run will save; without them, room is needed for `keep` and one more.
        """
        size = self._saver.measure(state)
        self._check_shared()
        self._group.on_first(lambda: self._check_room(size, steps))
        return size

    def save(self, step: int, state: Any, files: Files | None = None) -> None:
        """Wait for the previous save, take a snapshot, and write it and apply retention in the background."""
        self._saver.async_save(state, self.path(step), files=files, then=partial(self._after_save, step))

    def wait(self) -> None:
        """Wait for the save in progress, and raise its failure."""
        self._saver.wait()

    def check(self) -> None:
        """Raise the failure of a save that has ended. Cheap enough for every step, and not collective."""
        self._saver.check()

    def close(self) -> None:
        """Wait, then free the buffers and the process group."""
        self._saver.close()

    def load_latest(self, restore: Callable[[StoredSource], T]) -> T | None:
        """`restore(source)` on the newest checkpoint that is not damaged; None where the run has none at all."""
        self.wait()
        damaged: dict[int, DamagedCheckpointError] = {}
        for step in self._group.on_first(self._candidates):
            try:
                source = self._open(step)
                result = self._restore(restore, source)
            except DamagedCheckpointError as error:
                damaged[step] = error
                continue
            # Only now: were all set aside and none good, the next start would find no checkpoint and begin afresh.
            self._group.on_first(partial(self._set_aside, damaged, step))
            return result
        if damaged:
            causes = "".join(f"\n  {_name(step)}: {error}" for step, error in damaged.items())
            raise DamagedCheckpointError(f"every checkpoint in {self._root} is damaged:{causes}")
        return None

    def _candidates(self) -> list[int]:
        states = {step: folder.status(self._store(step)) for step in _steps(self._root)}
        for step in (step for step, state in states.items() if state == "unfinished"):
            logger.warning("Skipping %s, which is incomplete: its save or its removal did not finish", self.path(step))
        return [step for step, state in states.items() if state not in ("unfinished", "absent")]

    def _open(self, step: int) -> StoredSource:
        opened = []

        def open_first() -> None:
            opened.append(open_checkpoint(self.path(step)))
            list(opened[0].files.values())  # so that all ranks learn of damage in a file that only some will read

        def open_others() -> StoredSource:
            try:
                return opened[0] if opened else open_checkpoint(self.path(step))
            except CheckpointError as error:  # not damage, since rank 0 could open it
                raise CheckpointError(f"{error}; checkpoints need storage that all ranks share") from error

        self._group.on_first(open_first)
        return self._group.each_on_storage(open_others)

    def _restore(self, restore: Callable[[StoredSource], T], source: StoredSource) -> T:
        damage = None
        try:
            result = restore(source)
        except DamagedCheckpointError as error:  # any other error leaves at once, as peers may be in any collective
            damage = error

        def outcome() -> T:
            if damage:
                raise damage
            return result

        return self._group.each(outcome)

    def _set_aside(self, damaged: dict[int, DamagedCheckpointError], resumed: int) -> None:
        for step, error in damaged.items():
            target = folder.set_aside(self._store(step))
            logger.warning(
                "Set the damaged %s aside as %s and resumed from step %d: %s", _name(step), target, resumed, error
            )

    def _check_shared(self) -> None:
        token = self._group.on_first(lambda: uuid.uuid4().hex)
        probe, name = self._root.child(f".probe-{token}"), str(self._group.rank)
        try:
            self._group.each_on_storage(lambda: probe.write(name, [token.encode()]))
            self._group.each_on_storage(lambda: folder.check_shared(probe, "0", token, self._root))
        finally:
            self._group.each_on_storage(lambda: probe.delete([name]))

    def _check_room(self, size: int, steps: range | list[int] | None) -> None:
        present = [step for step in _steps(self._root) if folder.status(self._store(step)) == "complete"]
        if steps is None:
            count = max((self._keep or 0) + 1 - sum(not self._is_milestone(step) for step in present), 1)
        else:  # the most are held just before the last save's retention
            count = max(len(self._kept([*present, *sorted(steps)[:-1]])) + 1 - len(present), 1) if steps else 0
        free = self._root.free_bytes()
        if free is not None and count * size > free:
            raise CheckpointError(
                f"{self._root} has {free / 2**30:.2f} GiB free, but {count} more checkpoints of {size / 2**30:.2f} GiB "
                "must fit; free some space, or keep fewer"
            )

    def _after_save(self, step: int, saved: bool) -> None:
        if saved:
            if self._group.rank == 0:
                logger.info("Saved %s", self.path(step))
            self._group.on_first(partial(self._apply_retention, step))

    def _apply_retention(self, newest: int) -> None:
        try:
            states = {step: folder.status(self._store(step)) for step in _steps(self._root) if step <= newest}
        except CheckpointError as error:
            logger.warning("Could not look for old checkpoints: %s", error)
            return
        kept = self._kept([step for step, state in states.items() if state == "complete"])
        for step, state in states.items():
            if step not in kept and state in ("complete", "unfinished") and not self._store(step).is_link():
                try:
                    folder.remove(self._store(step))
                except CheckpointError as error:  # no reason to stop a run whose save succeeded
                    logger.warning("Could not remove %s: %s", self.path(step), error)

    def _kept(self, steps: list[int]) -> set[int]:
        return {*sorted(steps, reverse=True)[: self._keep], *filter(self._is_milestone, steps)}

    def _is_milestone(self, step: int) -> bool:
        return self._keep_every is not None and step % self._keep_every == 0

    def _store(self, step: int) -> Store:
        return self._root.child(_name(step))


def _name(step: int) -> str:
    return f"step_{step:08d}"


def _steps(root: Store) -> list[int]:
    """Newest first."""
    names = [name for name in root.entries() if re.fullmatch(r"step_([0-9]{8}|[1-9][0-9]{8,})", name)]
    return sorted((int(name.removeprefix("step_")) for name in names), reverse=True)
