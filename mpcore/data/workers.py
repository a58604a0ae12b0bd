"""An ordered map over worker processes, each of which is sent its function once and ends when its parent does."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from mpcore.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")
QUEUED_PER_WORKER = 4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result], items: Iterator[Item], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, reading only a few items ahead. A worker starts when it is first needed."""
    first = list(itertools.islice(items, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    idle: deque[Connection] = deque()
    pending: deque[Future[Result]] = deque()
    with ExitStack() as cleanup:

        def call(item: Item) -> Result:
            try:
                worker = idle.pop()
            except IndexError:
                worker = _start_worker(cleanup)
                worker.send(function)
            worker.send(item)
            result = worker.recv()
            idle.append(worker)
            if isinstance(result, Exception):
                raise result
            return result

        def finished() -> Result:
            try:
                return pending.popleft().result()
            except (EOFError, ConnectionError) as error:
                raise DataError("A worker process died. If memory ran out, use fewer --workers.") from error

        threads = ThreadPoolExecutor(workers)
        try:
            for item in itertools.chain(first, items):
                pending.append(threads.submit(call, item))
                if len(pending) >= QUEUED_PER_WORKER * workers:
                    yield finished()
            while pending:
                yield finished()
        finally:
            threads.shutdown(cancel_futures=True)


def _start_worker(cleanup: ExitStack) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True)
    with theirs:
        process.start()
    cleanup.callback(process.join)
    cleanup.callback(process.kill)  # it is idle by then, and freeing a tokenizer takes time
    return cleanup.enter_context(ours)


def _serve(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # one core for each worker
    with suppress(EOFError, ConnectionError):
        function = parent.recv()
        while True:
            item = parent.recv()
            try:
                result = function(item)
            except Exception as error:
                result = error
            parent.send(result)
