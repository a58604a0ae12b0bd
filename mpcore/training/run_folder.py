"""A run's `output_dir`: its lock, `config.yaml` and `metrics.jsonl`. Only the first rank opens it."""

import fcntl
import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from mpcore.config import Config, write_config
from mpcore.errors import JobError

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str) -> None:
        """Takes the lock, which the system releases however this process ends. It changes no file yet."""
        self.path = Path(path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._metrics = (self.path / "metrics.jsonl").open("ab+")
        except OSError as error:
            raise JobError(f"cannot write to output_dir {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._metrics.close()
            raise JobError(f"another job is using output_dir {path}; stop it, or choose another") from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so a second job on it will not be noticed.", path, error.strerror)

    def begin(self, config: Config, step: int) -> None:
        """Drops the lines after `step`, whose steps are about to run again."""
        if step == 0 and os.fstat(self._metrics.fileno()).st_size:
            # The cause may be a mistyped checkpoint.dir or a disk that is not mounted.
            copy = next(path for n in count(1) if not (path := self.path / f"metrics.{n}.jsonl").exists())
            shutil.copyfile(self._metrics.name, copy)
            logger.warning(
                "No checkpoint in %s: starting at step 1. Earlier metrics are in %s.", config.checkpoint_dir, copy
            )
        write_config(config, self.path / "config.yaml")
        self._metrics.seek(0)
        self._metrics.truncate(sum(len(line) for line in _lines_up_to(self._metrics, step)))

    def append(self, metrics: dict[str, Any], durable: bool) -> None:
        """A step that is about to be saved must be `durable`, so that no crash leaves the metrics behind it."""
        self._metrics.write(json.dumps(_finite(metrics)).encode() + b"\n")
        self._metrics.flush()
        if durable:
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        self._metrics.close()


def _lines_up_to(lines: Iterable[bytes], step: int) -> Iterator[bytes]:
    for line in lines:
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                return
        except (ValueError, KeyError, TypeError):
            pass  # not ours to judge; a line cut by a crash is the last, and has no line end
        yield line


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
