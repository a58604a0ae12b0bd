"""Ranks and threads working together, so that a failure anywhere is raised everywhere."""

import pickle
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from mpcore.dist_checkpointing.errors import DamagedCheckpointError, LostContactError, StalledError
from mpcore.errors import CheckpointError, MpcoreError

T = TypeVar("T")
THREADS = 8
TIMEOUT = timedelta(minutes=30)
STALL_S = 600.0
_HEARTBEAT_S = 1.0
_HEAD = struct.Struct("<QQ112s")  # the sender's longest message, this one's length, and its start: mostly, all of it
_KINDS = (StalledError, CheckpointError, DamagedCheckpointError)  # it is damage only where no rank met anything else
_Failure = tuple[int, str] | None  # the index of its kind, and the message


def compute_threads() -> int:
    """For work that waits for no device."""
    return min(THREADS, torch.get_num_threads())


class _Worker(threading.Thread):
    progress = 0
    task = ""


def note_progress(task: str = "") -> None:
    """Tells the `Group` that runs this thread, if one does, that it has gone on to another file."""
    if isinstance(worker := threading.current_thread(), _Worker):
        worker.progress += 1
        worker.task = task or worker.task


class Group:
    """All ranks, on a gloo group that nothing else uses; or this process alone. Every method is collective.

    Work on storage runs on threads, while the ranks confer each second. It fails everywhere, and for good, once some
    rank has finished no file for `stall_s`.
    """

    def __init__(self, alone: bool = False, stall_s: float = STALL_S) -> None:
        self.pulse = 0  # rises while all ranks answer
        self._stall_s, self._stall = stall_s, ""
        alone = alone or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self._gloo: Any = None if alone else dist.new_group(backend="gloo", timeout=TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def unregister(self) -> None:
        """Leave torch's table of groups, and go on working.

        torch names some new groups by that table's length, so a background thread must not be the one to change it.
        """
        if self._gloo is not None:
            with suppress(ValueError, AssertionError):  # it has left already
                dist.destroy_process_group(self._gloo)

    def close(self) -> None:
        self.unregister()
        if self._gloo is not None:
            last_reference, self._gloo = [self._gloo], None
            threading.Thread(target=last_reference.clear, daemon=False).start()  # gloo takes 10 to 20 ms to stop

    def all_to_all(self, out: np.ndarray, sent: np.ndarray, out_sizes: list[int], sent_sizes: list[int]) -> None:
        try:
            self._gloo.alltoall_base(torch.from_numpy(out), torch.from_numpy(sent), out_sizes, sent_sizes).wait()
        except RuntimeError as error:
            raise LostContactError(f"rank {self.rank} lost contact with another rank: {error}") from error

    def each(self, action: Callable[[], T]) -> T:
        """Call `action` on every rank."""
        result, error = _attempt(action)
        self._agree(error)
        return result

    def each_on_storage(self, action: Callable[[], T]) -> T:
        """As `each`, for an action that may block on storage and uses no device."""
        result, error = self._attempt_on_thread(action, here=True)
        self._agree(error)
        return result

    def any(self, test: Callable[[], bool]) -> bool:
        """Whether `test` holds on any rank."""
        result, error = _attempt(test)
        return self._agree(error, result)

    def scatter(self, offer: Any, decide: Callable[[list[Any]], Sequence[T]]) -> T:
        """Rank 0 gets every rank's offer, and decides on one answer for each."""
        offers = self._exchange({0: offer})
        answers, error = self._attempt_on_thread(lambda: decide(offers), here=self.rank == 0)
        failure = _describe(error)
        messages = [(None, failure)] * self.size if error else [(answer, None) for answer in answers or ()]
        ((answer, failure),) = self._exchange(dict(enumerate(messages)))
        _raise_first([failure], error)
        return answer

    def decide(self, offer: Any, decide: Callable[[list[Any]], T]) -> T:
        """As `scatter`, with one answer for all."""
        return self.scatter(offer, lambda offers: [decide(offers)] * self.size)

    def on_first(self, action: Callable[[], T]) -> T:
        return self.decide(None, lambda _: action())

    def run(self, action: Callable[[T], object], items: Iterable[T], threads: int = THREADS) -> None:
        """Call `action` on this rank's items, on threads. Within a second of a failure, all ranks drop the rest."""
        if self._stall:
            raise StalledError(self._stall)
        pending = list(items)[::-1]
        errors: list[BaseException] = []
        inference = torch.is_inference_mode_enabled()

        def work() -> None:
            with torch.inference_mode(inference), torch.no_grad():
                while not errors:
                    try:
                        item = pending.pop()
                    except IndexError:
                        return
                    try:
                        action(item)
                    except BaseException as error:  # even SystemExit, which would otherwise pass for success
                        errors.append(error)
                    note_progress()

        # Not an executor, which refuses work once the main thread has ended, and cannot leave a stuck thread behind.
        workers = [_Worker(target=work, daemon=True) for _ in range(min(threads, len(pending)))]
        for worker in workers:
            worker.start()
        # Idle time is counted in beats, so a job that was suspended does not wake to a stall.
        busy, beat, idle_s, progress = True, min(_HEARTBEAT_S, self._stall_s / 10), 0.0, 0
        try:
            while busy:
                busy = _still_working(workers, time.monotonic() + beat)
                before, progress = progress, sum(worker.progress for worker in workers)
                idle_s = idle_s + beat if progress == before else 0.0
                if busy and idle_s >= self._stall_s:
                    task = next((f", trying to {each.task}" for each in workers if each.is_alive() and each.task), "")
                    errors.insert(0, StalledError(f"no read or write has finished for {self._stall_s:g} s{task}"))
                busy = self._agree(errors[0] if errors else None, busy)
        except StalledError as error:
            self._stall, idle_s = str(error), self._stall_s
            raise
        finally:
            pending.clear()
            _still_working(workers, time.monotonic() + self._stall_s - idle_s)

    def _attempt_on_thread(self, action: Callable[[], Any], here: bool) -> tuple[Any, BaseException | None]:
        outcomes: list[tuple[Any, BaseException | None]] = []
        self.run(lambda _: outcomes.append(_attempt(action)), [None] * here)
        return outcomes.pop() if here else (None, None)

    def _exchange(self, messages: dict[int, Any]) -> list[Any]:
        """Send objects to some ranks; return those that were sent here, in rank order."""
        self.pulse += 1
        if self.size == 1:
            return list(messages.values())
        encoded = [pickle.dumps(messages[rank], -1) if rank in messages else b"" for rank in range(self.size)]
        longest = max(map(len, encoded))
        heads = bytearray().join(_HEAD.pack(longest, len(message), message) for message in encoded)
        seen = np.empty(len(heads), np.uint8)
        self.all_to_all(seen, np.frombuffer(heads, np.uint8), [], [])
        longests, sizes, contents = zip(*_HEAD.iter_unpack(seen.data), strict=True)
        if max(longests) > len(contents[0]):
            received, sent = np.empty(sum(sizes), np.uint8), np.frombuffer(bytearray().join(encoded), np.uint8)
            self.all_to_all(received, sent, list(sizes), list(map(len, encoded)))
            contents = tuple(
                received[end - size : end].data for size, end in zip(sizes, accumulate(sizes), strict=True)
            )
        return [pickle.loads(content) for size, content in zip(sizes, contents, strict=True) if size]

    def _agree(self, error: BaseException | None, flag: bool = False) -> bool:
        """Raise on all ranks if any has an error; otherwise return whether any has set the flag."""
        failure = _describe(error, self.rank if self.size > 1 else None)
        flags, failures = zip(*self._exchange(dict.fromkeys(range(self.size), (flag, failure))), strict=True)
        _raise_first(failures, error)
        return any(flags)


def _describe(error: BaseException | None, rank: int | None = None) -> _Failure:
    if error is None:
        return None
    message = str(error) if isinstance(error, MpcoreError) else f"{type(error).__name__}: {error}"
    if rank is not None and not message.startswith("rank "):
        message = f"rank {rank}: {message}"
    return _KINDS.index(type(error) if type(error) in _KINDS else CheckpointError), message


def _raise_first(failures: Iterable[_Failure], cause: BaseException | None) -> None:
    if first := min(filter(None, failures), key=lambda failure: failure[0], default=None):
        raise _KINDS[first[0]](first[1]) from cause


def _attempt(action: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def _still_working(workers: list[_Worker], deadline: float) -> bool:
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
    return any(worker.is_alive() for worker in workers)
