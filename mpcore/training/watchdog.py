"""Ends a job that has failed or stalled, with one message. Ranks confer through the store, not through collectives."""

import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from mpcore.dist_checkpointing.errors import LostContactError
from mpcore.errors import MpcoreError
from mpcore.terminal import inert

_COMPILERS = ("torch/_dynamo/convert_frame", "torch/_inductor/compile_fx", "triton/compiler/", "triton/runtime/build")
_PACKAGE = str(Path(__file__).parents[1])
_WAITING = "waiting in "
_COLLECTIVES = ("parallel/collectives.py", "dist_checkpointing/group.py")
_BROKEN_LINK = ("gloo", "NCCL", "Connection")
_OUT_OF_MEMORY = {"cuda": ("out of memory",), "cpu": ("MemoryError", "can't allocate memory")}


class Heartbeat:
    """What a rank tells its watchdog. Outside `watched`, as while it starts up, a rank is never stalled."""

    def __init__(self, collective_timeout_s: float | None = None) -> None:
        self.collective_timeout_s = collective_timeout_s
        self.beats = 0
        self.excuse: Callable[[], str | None] = lambda: "starting"

    def beat(self, *_: object) -> None:
        self.beats += 1

    def watched(self) -> AbstractContextManager[None]:
        return self.excused(None)

    @contextmanager
    def excused(self, excuse: str | None, pulse: Callable[[], int] | None = None) -> Iterator[None]:
        """Given a `pulse`, the excuse holds only while that rises."""
        last = None

        def while_rising() -> str | None:
            nonlocal last
            earlier, last = last, pulse and pulse()
            return excuse if pulse is None or last != earlier else None

        before, self.excuse = self.excuse, while_rising
        try:
            yield
        finally:
            self.excuse = before
            self.beat()


class Watchdog:
    """A stall is `timeout_s` in which this rank finishes no micro batch, and no rank starts up, compiles or saves.

    An excuse must not hide a dead or frozen rank, so each watchdog also checks that the next rank's still runs.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout_s: float) -> None:
        self._store, self._rank, self._world_size, self._timeout = store, rank, world_size, timeout_s
        self._tick = min(timeout_s / 20, 1.0)
        self._grace = min(timeout_s / 4, 5.0)  # for the others to answer
        # Collectives must outlast the excused work of another rank; this bounds even that.
        self.heartbeat = Heartbeat(collective_timeout_s=max(10 * timeout_s, 3600))
        self._excuses = self._neighbours_signs = 0
        store.add(f"alive/{rank}", 1)  # now, since a rank that has never signed counts as not yet started
        self._finished = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="mpcore-watchdog", daemon=True)
        self._watcher.start()

    def finish(self) -> None:
        self._finished.set()
        self._watcher.join()

    def fail(self, error: BaseException, advise_on_memory: Callable[[str], str]) -> NoReturn:
        """For an error on this rank. One from the network is only the echo of another rank's end."""
        self._finished.set()
        if isinstance(error, LostContactError):
            self._end(f"rank {self._rank} lost its connection", f"{_WAITING}a save or a load")
        if isinstance(error, MpcoreError):
            self._end(str(error))
        if isinstance(error, KeyboardInterrupt | BrokenPipeError):
            self._end("interrupted" if isinstance(error, KeyboardInterrupt) else "the output was closed")
        headline = f"{type(error).__name__}: {error}".partition("\n")[0]
        for device, signs in _OUT_OF_MEMORY.items():
            if any(sign in headline for sign in signs):
                self._end(f"rank {self._rank} ran out of memory. {advise_on_memory(device)}\n{headline}")
        if "InvalidCxxCompiler" in f"{type(error).__name__} {error}":
            self._end(f"rank {self._rank} found no C++ compiler. Install one, or set train.compile=false.\n{headline}")
        if isinstance(error, RuntimeError) and any(word in str(error) for word in _BROKEN_LINK):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            self._end(f"rank {self._rank} lost its connection", _place(frames[::-1]), f"\nIts error: {error}")
        self._end(f"rank {self._rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def _watch(self) -> None:
        beats, excuses, signs = -1, 0, 0
        now = moved = noticed = heard = 0.0
        woke, signed = time.monotonic(), -self._timeout
        while not self._finished.wait(self._tick):
            # A clock that stands still while the job is suspended, as by Ctrl-Z.
            slept, woke = time.monotonic() - woke, time.monotonic()
            now += min(slept, self._grace + 2 * self._tick)
            excuse = self.heartbeat.excuse() or _compiling()
            if self.heartbeat.beats != beats:
                beats, moved, noticed = self.heartbeat.beats, now, now
            if excuse and now - noticed > self._timeout and self._rank == 0:
                noticed = now
                _say(f"Still {excuse}, {_main_thread_place()}.")
            if signing := self._world_size > 1 and now - signed > self._timeout / 32:
                signed = now
            if signing or now > moved:
                # Seldom while this rank moves, and on a thread, since the store's host may be what has stalled.
                asking = threading.Thread(target=self._confer, args=(bool(excuse), signing), daemon=True)
                asking.start()
                asking.join(self._grace)
            if excuse or self._excuses != excuses:
                moved, excuses = now, self._excuses
            if self._neighbours_signs != signs or not signs:
                heard, signs = now, self._neighbours_signs
            if now - min(moved, heard) > self._timeout - self._grace - 2 * self._tick and not self._finished.is_set():
                self._end(f"no progress within train.timeout_s={self._timeout:g}", _main_thread_place())

    def _confer(self, excused: bool, signing: bool) -> None:
        try:
            if signing:
                self._store.add(f"alive/{self._rank}", 1)
                self._neighbours_signs = self._count(f"alive/{(self._rank + 1) % self._world_size}")
            self._excuses = self._store.add("excuses", 1) if excused else self._count("excuses")
            if self._store.check(["ending"]):
                self._store.set(f"place/{self._rank}", _main_thread_place())
                self._store.wait(["ended"])
                os._exit(1)
        except dist.DistError:
            pass  # its host has gone, which the next collective or the timeout will show

    def _count(self, key: str) -> int:
        return int(self._store.get(key)) if self._store.check([key]) else 0

    def _end(self, message: str, place: str | None = None, detail: str = "") -> NoReturn:
        """The first rank to get here speaks for the job. Given its `place`, it first asks the others for theirs."""
        spoken = threading.Event()

        def speak() -> None:
            if place:
                self._store.set(f"place/{self._rank}", place)
            if self._store.add("ending", 1) == 1:
                _report(message + (self._roll_call() if place else "") + detail)
                spoken.set()
                self._store.set("ended", "")
            self._store.wait(["ended"])
            spoken.set()

        threading.excepthook = lambda _: None  # the store's host may be gone
        speaker = threading.Thread(target=speak, daemon=True)
        speaker.start()
        speaker.join(self._grace + 10 * self._tick)
        if not spoken.is_set():
            _report(f"{message}{detail}" + ("\nThe job's store, on the first host, does not answer." if place else ""))
        os._exit(1)  # the main thread may be stuck in a collective

    def _roll_call(self) -> str:
        keys = [f"place/{rank}" for rank in range(self._world_size)]
        deadline = time.monotonic() + self._grace
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(self._tick / 4)
        ranks_at = defaultdict(list)
        for rank, key in enumerate(keys):
            ranks_at[self._store.get(key).decode() if self._store.check([key]) else "dead or frozen"].append(rank)
        culprits_first = sorted(ranks_at.items(), key=lambda item: (item[0].startswith(_WAITING), len(item[1])))
        return "".join(f"\n  {_name(ranks)}: {place}" for place, ranks in culprits_first)


def _report(message: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    _say(f"Error: {message}")


def _say(message: str) -> None:
    over_live_line = "\r\x1b[K" if sys.stderr.isatty() else ""
    with suppress(OSError):  # a closed log must not keep the job from ending
        print(over_live_line + inert(message), file=sys.stderr, flush=True)


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _stack(frame: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(frame)]


def _compiling() -> str | None:
    files = (frame.f_code.co_filename for top in sys._current_frames().values() for frame in _stack(top))
    return "compiling" if any(compiler in file for file in files for compiler in _COMPILERS) else None


def _main_thread_place() -> str:
    return _place(_stack(sys._current_frames()[threading.main_thread().ident or 0]))


def _place(innermost_first: list[FrameType]) -> str:
    """The toolkit's innermost function, other than a collective's own wait."""
    ours = [frame.f_code for frame in innermost_first if frame.f_code.co_filename.startswith(_PACKAGE)]
    waiting = ours[0].co_filename.endswith(_COLLECTIVES)
    code = next(code for code in ours if not code.co_filename.endswith(_COLLECTIVES))
    where = f"{code.co_qualname} ({Path(code.co_filename).relative_to(_PACKAGE)})"
    return f"{_WAITING}a collective, from {where}" if waiting else f"in {where}"
