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

from mpcore.dist_checkpointing.errors import DamagedCheckpointError
from mpcore.errors import CheckpointError, MpcoreError

T = TypeVar("T")
THREADS = 8
TIMEOUT = timedelta(minutes=30)
STALL_S = 600.0
_HEARTBEAT_S = 1.0
_HEAD = struct.Struct("<QQ112s")  # the sender's longest message, this one's length, and its start: mostly, all of it
_Failure = tuple[bool, str] | None  # whether it is damage, and the message


def compute_threads() -> int:
    """For work that waits for no device."""
    return min(THREADS, torch.get_num_threads())


class Group:
    """All ranks, on a gloo group that nothing else uses; or this process alone. Every method is collective."""

    def __init__(self, alone: bool = False) -> None:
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
            raise CheckpointError(f"rank {self.rank} lost contact with another rank: {error}") from error

    def each(self, action: Callable[[], T]) -> T:
        """Call `action` on every rank."""
        result, error = _attempt(action)
        self._agree(error)
        return result

    def any(self, test: Callable[[], bool]) -> bool:
        """Whether `test` holds on any rank."""
        result, error = _attempt(test)
        return self._agree(error, result)

    def scatter(self, offer: Any, decide: Callable[[list[Any]], Sequence[T]]) -> T:
        """Rank 0 gets every rank's offer, and decides on one answer for each."""
        offers = self._exchange({0: offer})
        answers, error = _attempt(lambda: decide(offers) if self.rank == 0 else ())
        failure = _describe(error)
        messages = [(None, failure)] * self.size if error else [(answer, None) for answer in answers]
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
        pending = list(items)[::-1]
        errors: list[BaseException] = []
        inference, deadline = torch.is_inference_mode_enabled(), time.monotonic() + STALL_S

        def work() -> None:
            nonlocal deadline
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
                    deadline = time.monotonic() + STALL_S

        # Not an executor, which refuses work once the main thread has ended, and cannot leave a stuck thread behind.
        workers = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(pending)))]
        for worker in workers:
            worker.start()
        try:
            busy = True
            while busy:
                busy = _still_working(workers, time.monotonic() + _HEARTBEAT_S)
                if busy and time.monotonic() > deadline:
                    errors.append(CheckpointError(f"no read or write has finished for {STALL_S:g} s"))
                busy = self._agree(errors[0] if errors else None, busy)
        finally:
            pending.clear()
            _still_working(workers, deadline)

    def _exchange(self, messages: dict[int, Any]) -> list[Any]:
        """Send objects to some ranks; return those that were sent here, in rank order."""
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
    return isinstance(error, DamagedCheckpointError), message


def _raise_first(failures: Iterable[_Failure], cause: BaseException | None) -> None:
    # It is damage only where no rank met anything else.
    if first := min(filter(None, failures), key=lambda failure: failure[0], default=None):
        raise (DamagedCheckpointError if first[0] else CheckpointError)(first[1]) from cause


def _attempt(action: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def _still_working(workers: list[threading.Thread], deadline: float) -> bool:
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
    return any(worker.is_alive() for worker in workers)
