"""Describing why a rank failed: one line that names the rank and the cause, and separate details."""

import os
import re
import signal
import textwrap
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from ds_tp.errors import CollectiveError, RunError, UserError

_SUMMARY_CHARACTERS = 600
_TAIL_LINES, _TAIL_BYTES = 20, 1 << 14
_NCCL_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout.*")  # from torch's ProcessGroupNCCL.cpp


class Failure(NamedTuple):
    """One rank's failure. Failures sort by time, so that the least is the likeliest cause of the others."""

    time: float
    rank: int
    summary: str
    details: str = ""
    status: int = 1

    @classmethod
    def of_error(cls, error: BaseException, rank: int) -> "Failure":
        now = time.time()
        if isinstance(error, UserError):  # name the rank only if rank 0 did not meet the mistake too
            return cls(now, rank, f"rank {rank}: {error}" if rank else str(error), status=2)
        if isinstance(error, RunError):
            backend = error.__cause__ if isinstance(error, CollectiveError) else None
            return cls(now, rank, f"rank {rank}: {_one_line(str(error))}", str(backend or ""))
        summary = _one_line(f"{type(error).__name__}: {error}".removesuffix(": "))
        summary = " ".join([summary, *map(_one_line, getattr(error, "__notes__", ()))])
        return cls(now, rank, f"rank {rank} failed: {summary}", "".join(traceback.format_exception(error)).rstrip())

    @classmethod
    def of_exit(cls, returncode: int | None, rank: int, stderr: str = "") -> "Failure":
        """Describe a rank that left no message. It sorts first, because the others' errors may only follow from it."""
        if returncode is None:
            how = "ended without a message; its launcher has its exit code or signal."
        elif returncode >= 0:
            how = f"exited with code {returncode}, without a message."
        elif returncode != -signal.SIGABRT:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-returncode, f'signal {-returncode}')}."
        elif timeout := _NCCL_TIMEOUT.search(stderr):
            how = f"was killed by SIGABRT from NCCL's watchdog: {_one_line(timeout[0])}"
        else:
            how = "was killed by SIGABRT. Native code, such as NCCL's watchdog on a timeout, prints its reason above."
        return cls(0, rank, f"rank {rank} {how}")

    def with_log(self, path: str = "", start: int = 0) -> "Failure":
        """Put the end of the rank's log before the details. The log's first `start` bytes are an earlier run's."""
        if self.status == 2 or not (lines := _tail(Path(path), start)):
            return self
        tail = "\n  ".join([f"The end of {path}:", *lines])
        return self._replace(details=f"{tail}\n{self.details}".rstrip())

    @property
    def last_line(self) -> str:
        return f"ds-tp: error: {self.summary}"

    def __str__(self) -> str:
        return f"{self.details}\n{self.last_line}".lstrip()


def leave_progress_bar() -> None:
    """Show the terminal's cursor again. Rank 0's progress bar hides it, and cannot restore it when killed."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")


def _one_line(text: str) -> str:
    return textwrap.shorten(text, _SUMMARY_CHARACTERS, placeholder=" ...")


def _tail(path: Path, start: int) -> list[str]:
    try:
        with path.open("rb") as log:
            log.seek(max(start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return log.read().decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]
    except OSError:
        return []
