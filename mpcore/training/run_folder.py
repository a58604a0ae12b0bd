"""A run's `output_dir`: its lock, `config.yaml` and `metrics.jsonl`. Only the first rank opens it."""

import fcntl
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from mpcore.config import Config, write_config
from mpcore.errors import JobError

logger = logging.getLogger(__name__)

_METRICS = "metrics.jsonl"


def check_unused(path: str, timeout_s: float) -> None:
    """Refuses a second job before it takes any device memory from the first.

    A restarted job waits instead: its earlier self may still be ending, or hold a network file system's lease.
    """
    restarted = any(os.environ.get(f"{launcher}_RESTART_COUNT", "0") != "0" for launcher in ("TORCHELASTIC", "SLURM"))
    deadline = time.monotonic() + timeout_s * restarted
    while True:
        try:
            with Path(path, _METRICS).open("rb") as file:
                return fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise _in_use(path) from None
            time.sleep(0.2)
        except OSError:
            return None  # a new run, or a fault that RunFolder will name


class RunFolder:
    def __init__(self, path: str) -> None:
        """Takes the lock, which the system releases however this process ends. It changes no file yet."""
        self.path = Path(path)
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            self._metrics = (self.path / _METRICS).open("ab+")
        try:
            fcntl.flock(self._metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._metrics.close()
            raise _in_use(path) from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so a second job on it will not be noticed.", path, error.strerror)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(f"cannot write to output_dir {self.path}: {error.strerror}") from None

    def begin(self, config: Config, step: int) -> None:
        """Drops the lines after `step`, whose steps are about to run again."""
        with self.writing():
            if step == 0 and os.fstat(self._metrics.fileno()).st_size:
                # The cause may be a mistyped checkpoint.dir or a disk that is not mounted.
                copy = next(path for n in count(1) if not (path := self.path / f"metrics.{n}.jsonl").exists())
                self._metrics.seek(0)
                with copy.open("wb") as file:
                    shutil.copyfileobj(self._metrics, file)
                logger.warning(
                    "No checkpoint in %s: starting at step 1. Earlier metrics are in %s.", config.checkpoint_dir, copy
                )
            write_config(config, self.path / "config.yaml")
            self._metrics.seek(0)
            self._metrics.truncate(sum(len(line) for line in _lines_up_to(self._metrics, step)))

    def history(self) -> Iterator[dict[str, Any]]:
        self._metrics.seek(0)
        return filter(None, map(_parse, self._metrics))

    def append(self, metrics: dict[str, Any], durable: bool) -> None:
        """A step that is about to be saved must be `durable`, so that no crash leaves the metrics behind it."""
        with self.writing():
            self._metrics.write(json.dumps(_finite(metrics)).encode() + b"\n")
            self._metrics.flush()
            if durable:
                os.fsync(self._metrics.fileno())

    def close(self) -> None:
        with suppress(OSError):  # it would repeat the write whose failure is being reported
            self._metrics.close()


def _in_use(path: str) -> JobError:
    return JobError(f"another job is using output_dir {path}; stop it, or choose another")


def _lines_up_to(lines: Iterable[bytes], step: int) -> Iterator[bytes]:
    """A line cut by a crash is the last, and has no line end. Other strange lines are not ours to drop."""
    return takewhile(lambda line: line.endswith(b"\n") and _parse(line).get("step", 0) <= step, lines)


def _parse(line: bytes) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        if isinstance((metrics := json.loads(line))["step"], int):
            return metrics
    return {}


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
