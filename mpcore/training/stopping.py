"""Requests to save and stop at the next step boundary: a signal, the time limit, or the end of torchrun."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequests:
    def __init__(self, time_limit_s: float | None) -> None:
        self.reason = ""
        self._deadline = psutil.Process().create_time() + time_limit_s if time_limit_s else None
        self._previous: dict[signal.Signals, Any] = {}
        self._interrupted = False
        # SIGUSR1 and SIGKILL end torchrun without a word to its ranks, which would train on as orphans.
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def requested(self) -> bool:
        if self._deadline and time.time() >= self._deadline:
            self.reason = self.reason or "reaching train.time_limit_s"
        if self._torchrun not in (None, os.getppid()):
            self.reason = self.reason or "the end of torchrun"
        return bool(self.reason)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self._interrupted |= number == signal.SIGINT
        self.reason = self.reason or signal.Signals(number).name
