"""What a person sees: a live line on a terminal, and plain lines in a log."""

import logging
import math
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mpcore.terminal import inert

_SECONDS_BETWEEN_LINES = 5
_MOST_SOURCES_SHOWN = 20


class Display(logging.Handler):
    """Also shows what the toolkit logs. Users' text is never read as markup. A failing output raises nothing."""

    def __init__(self, quiet: bool) -> None:
        super().__init__()
        self.reader_gone = False
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False, redirect_stderr=False)
        self._step_times: deque[float] = deque(maxlen=50)
        self._last_line = -math.inf
        self._logger = logging.getLogger("mpcore")
        self._logger.setLevel(self._logger.level or logging.INFO)
        self._logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        with self._output():
            style = "yellow" if record.levelno >= logging.WARNING else None
            self._console.print(inert(record.getMessage()), style=style)

    def summary(self, rows: Mapping[str, list[str]]) -> None:
        with self._output():
            for title, lines in rows.items():
                for index, line in enumerate(lines):
                    self._console.print(Text.assemble((f"{'' if index else title:<12}", "bold"), inert(line)))

    def step(self, metrics: Mapping[str, Any], total: int, last: bool) -> None:
        with self._output():
            self._show_step(metrics, total, last)

    def _show_step(self, metrics: Mapping[str, Any], total: int, last: bool) -> None:
        step = metrics["step"]
        self._step_times.append(metrics["step_time_s"])
        seconds = round(statistics.median(self._step_times) * (total - step))
        left = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        line = (
            f"step {step:>{len(str(total))}}/{total}  loss {metrics['loss']:.4f}  "
            f"{metrics['tokens_per_s']:,.0f} tokens/s  MFU {metrics['mfu']:.0%}  {left} left"
        )
        if last or "valid_loss" in metrics or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._console.print(line + _validation(metrics))
        if self._console.is_terminal and not self._console.quiet:
            row = Table.grid(padding=(0, 2))
            row.add_row(ProgressBar(total, step, width=16), Text(line, no_wrap=True, overflow="ellipsis"))
            if not self._live.is_started:
                self._live.start()
                self._console.show_cursor()  # a job that is killed could not bring it back
            self._live.update(row, refresh=True)

    def close(self) -> None:
        with self._output():
            self._live.stop()
        self._logger.removeHandler(self)
        super().close()

    @contextmanager
    def _output(self) -> Iterator[None]:
        """Ctrl-C also ends the `tee` of `train | tee log`, and that must not cost the last save."""
        try:
            yield
        except (OSError, SystemExit) as error:  # rich turns a broken pipe into SystemExit
            self.reader_gone |= isinstance(error, SystemExit | BrokenPipeError)
            self._console.quiet = True
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())  # or Python's last flush would fail the job


def _validation(metrics: Mapping[str, Any]) -> str:
    if "valid_loss" not in metrics:
        return ""
    sources = metrics["valid_losses"]
    shown = sources if 1 < len(sources) <= _MOST_SOURCES_SHOWN else {}
    lines = [f"  valid {metrics['valid_loss']:.4f}", *(f"  valid {loss:.4f} on {name}" for name, loss in shown.items())]
    return inert("\n".join(lines))
