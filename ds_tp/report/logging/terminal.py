"""Progress and notices: a live bar on a terminal, plain lines in a log."""

import math
import statistics
import time
from collections import deque
from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ds_tp.report import units
from ds_tp.report.files import Row

PLAIN_LINE_SECONDS = 5.0
BAR_SECONDS = 0.1


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit here, but a closed pipe must not end a training run."""
        self.quiet = True


class Terminal:
    def __init__(self, stream: TextIO, total_steps: int) -> None:
        self._console = _Console(file=stream, force_terminal=stream.isatty(), force_jupyter=False, soft_wrap=True)
        self._total_steps = total_steps
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._shown_at = -math.inf
        self._bar: Live | None = None
        if self._console.is_interactive:
            self._bar = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def say(self, text: str) -> None:
        with suppress(OSError):  # the terminal can vanish under a long run
            self._console.print(Text(text))

    def show_step(self, row: Row) -> None:
        self._recent_seconds.append(row["step_seconds"])
        step = f"step {row['step']:>{len(str(self._total_steps))}}/{self._total_steps}"
        interval = BAR_SECONDS if self._bar else PLAIN_LINE_SECONDS
        if row["step"] == self._total_steps or time.monotonic() - self._shown_at >= interval:
            self._shown_at = time.monotonic()
            self._show_progress(step, row)
        if "eval/loss" in row:
            self.say(f"{step}  eval loss {row['eval/loss']:.4f}  perplexity {units.number(row['eval/perplexity'])}")

    def close(self) -> None:
        """End the bar, leaving its last state on the screen."""
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def _show_progress(self, step: str, row: Row) -> None:
        left = (self._total_steps - row["step"]) * statistics.median(self._recent_seconds)
        speed = f"{units.count(row['tokens_per_second'])} tokens/s"
        if (real := row.get("real_tokens_per_second", math.inf)) < 0.9 * row["tokens_per_second"]:
            speed += f" ({units.count(real)} without padding)"
        figures = f"loss {row['loss']:.4f}  {speed}  {units.clock(left)} left"
        if not self._bar:
            self.say(f"{step}  {figures}")
            return
        line = Table.grid(padding=(0, 2))
        line.add_row(step, ProgressBar(self._total_steps, row["step"], width=18), figures)
        with suppress(OSError):
            self._bar.start()
            self._console.show_cursor()  # if the rank were killed, a hidden cursor would stay hidden
            self._bar.update(line, refresh=True)
