"""Ranks and threads working together, so that a failure anywhere is raised everywhere."""

import pickle
import threading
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
_HEARTBEAT_S = 1.0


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

    def close(self) -> None:
        if self._gloo is not None:
            with suppress(ValueError, AssertionError):  # the program has destroyed all groups already
                dist.destroy_process_group(self._gloo)
            self._gloo = None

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

    def any(self, flag: bool) -> bool:
        return self._agree(None, flag)

    def scatter(self, offer: Any, decide: Callable[[list[Any]], Sequence[T]]) -> T:
        """Rank 0 gets every rank's offer, and decides on one answer for each."""
        offers = self._exchange({0: offer})
        answers, error = _attempt(lambda: dict(enumerate(decide(offers))) if self.rank == 0 else {})
        self._agree(error, name_rank=False)
        return self._exchange(answers)[0]

    def decide(self, offer: Any, decide: Callable[[list[Any]], T]) -> T:
        """As `scatter`, with one answer for all."""
        return self.scatter(offer, lambda offers: [decide(offers)] * self.size)

    def on_first(self, action: Callable[[], T]) -> T:
        return self.decide(None, lambda _: action())

    def run(self, action: Callable[[T], object], items: Iterable[T], threads: int = THREADS) -> None:
        """Call `action` on this rank's items, on threads. Within a second of a failure, all ranks drop the rest."""
        pending, errors = list(items)[::-1], []
        inference = torch.is_inference_mode_enabled()

        def work() -> None:
            with torch.inference_mode(inference), torch.no_grad():
                while not errors:
                    try:
                        item = pending.pop()
                    except IndexError:
                        return
                    if error := _attempt(action, item)[1]:
                        errors.append(error)

        # Not an executor, which refuses work once the main thread has ended.
        workers = [threading.Thread(target=work, name="checkpoint-io") for _ in range(min(threads, len(pending)))]
        for worker in workers:
            worker.start()
        try:
            while self._agree(*_poll(workers, errors)):
                pass
        finally:
            pending.clear()
            for worker in workers:
                worker.join()

    def _exchange(self, messages: dict[int, Any]) -> list[Any]:
        """Send objects to some ranks; return those that were sent here, in rank order."""
        if self.size == 1:
            return list(messages.values())
        encoded = [pickle.dumps(messages[rank], -1) if rank in messages else b"" for rank in range(self.size)]
        sent_sizes, sizes = np.array([len(message) for message in encoded]), np.empty(self.size, np.int64)
        self.all_to_all(sizes, sent_sizes, [], [])
        received = np.empty(sizes.sum(), np.uint8)
        sent = np.frombuffer(bytearray().join(encoded), np.uint8)
        self.all_to_all(received, sent, sizes.tolist(), sent_sizes.tolist())
        ends = accumulate(sizes.tolist())
        return [pickle.loads(received[end - size : end].data) for size, end in zip(sizes, ends, strict=True) if size]

    def _agree(self, error: Exception | None, flag: bool = False, name_rank: bool = True) -> bool:
        """Raise on all ranks if any has an error; otherwise return whether any has set the flag."""
        states = np.full(self.size, 2 if error else int(flag), np.uint8)
        if self.size > 1:
            self.all_to_all(states, states.copy(), [], [])
        if states.max() < 2:
            return bool(states.max())
        report = {}
        if error:
            message = str(error) if isinstance(error, MpcoreError) else f"{type(error).__name__}: {error}"
            if self.size > 1 and name_rank and not message.startswith("rank "):
                message = f"rank {self.rank}: {message}"
            report = dict.fromkeys(range(self.size), (isinstance(error, DamagedCheckpointError), message))
        # It is damage only where no rank met anything else.
        damaged, message = min(self._exchange(report), key=lambda failure: failure[0])
        raise (DamagedCheckpointError if damaged else CheckpointError)(message) from error


def _attempt(action: Callable[..., Any], *args: Any) -> tuple[Any, Exception | None]:
    try:
        return action(*args), None
    except Exception as error:
        return None, error


def _poll(workers: list[threading.Thread], errors: list[Exception]) -> tuple[Exception | None, bool]:
    """Wait for the workers, up to a heartbeat. Returns the first error, and whether any still works."""
    busy = False
    for worker in workers:
        worker.join(_HEARTBEAT_S)
        if busy := worker.is_alive():
            break
    return (errors[0] if errors else None), busy
