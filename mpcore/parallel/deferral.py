"""Weight gradients that a backward pass leaves for later, so that a pipeline can fill its bubbles with them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Action = Callable[[], object]
Job = Callable[[], Action]
"""Starts a weight gradient's communication, and returns what computes it."""


def _nothing() -> None:
    pass


class DeferredWork:
    def __init__(self) -> None:
        self.jobs: deque[tuple[Job, list[Action]]] = deque()

    @torch.no_grad()
    def run(self) -> None:
        """Starts each job before it finishes the one before, so that communication runs beside a product."""
        due: list[Action] = []
        while self.jobs or due:
            started = []
            if self.jobs:
                job, followers = self.jobs.popleft()
                started = [job(), *followers]
            while due:
                due.pop(0)()
            due = started


class Deferral:
    """Not a context variable, since CUDA's backward pass runs on threads of its own."""

    def __init__(self) -> None:
        self._work: DeferredWork | None = None

    @contextmanager
    def collecting(self) -> Iterator[DeferredWork]:
        self._work = DeferredWork()
        try:
            yield self._work
        finally:
            self._work = None

    def begin(self, job: Job) -> Action:
        """Returns what the caller must still do, which is nothing if the job was deferred."""
        if self._work is None:
            return job()
        self._work.jobs.append((job, []))
        return _nothing

    def afterwards(self, action: Action) -> None:
        """Runs it once the jobs so far are done."""
        if self._work and self._work.jobs:
            self._work.jobs[-1][1].append(action)
        else:
            action()
