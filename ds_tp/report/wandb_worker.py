"""The process that follows a metrics file and logs its rows to W&B. `WandbMirror` starts it.

A line on stdin, or its end if the trainer was killed, tells it to finish. Each line on stdout is a notice.
"""

import math
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn

from ds_tp.conventions import STOP_SIGNALS
from ds_tp.report.files import METRICS_FILE, Row, decode_row
from ds_tp.report.wandb_mirror import kill_descendants

POLL_SECONDS = 0.5


def _new_rows(file: BinaryIO) -> Iterator[Row]:
    for line in file:
        if not line.endswith(b"\n"):  # still being written
            file.seek(-len(line), os.SEEK_CUR)
            return
        yield decode_row(line)


def _mirror(run_dir: Path, run_id: str, first_step: int, patience: int, say: Callable[[str], None]) -> None:
    signal.alarm(patience)  # set afresh before each call, so that it rings only if one hangs
    import wandb

    from ds_tp.report.wandb_session import drop_superseded, finish_run, open_run

    def allow(seconds: float) -> None:
        signal.alarm(math.ceil(seconds) + patience)

    def log_new_rows() -> None:
        for row in _new_rows(file):
            signal.alarm(patience)
            if row["step"] >= next_step:
                run.log(dict(row), step=int(row["step"]), commit=True)
        signal.alarm(0)  # the job may be suspended for any time while we idle

    with (run_dir / METRICS_FILE).open("rb") as file:
        signal.alarm(patience)
        run, next_step = open_run(run_dir, run_id, first_step, say, allow)
        log_new_rows()
        drop_superseded(run_dir, run)
        while not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            log_new_rows()
        log_new_rows()
    allow(run.settings.finish_timeout)
    finish_run(run, 0 if sys.stdin.readline() == "done\n" else 1, say)
    wandb.teardown()


def _abandon(*_: object) -> NoReturn:
    """Leaves without the client's exit hooks, which would wait for a service that is dead or stuck."""
    kill_descendants(os.getpid())
    os._exit(1)


def main(run_dir: str, run_id: str, first_step: str, patience: str) -> None:
    # The trainer answers these by finishing its step, which we must live to log.
    for stop in (*STOP_SIGNALS, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, _abandon)
    say = partial(print, file=os.fdopen(os.dup(1), "w", encoding="utf-8"), flush=True)
    os.dup2(2, 1)  # the client's chatter goes to the log

    try:
        _mirror(Path(run_dir), run_id, int(first_step), int(patience), say)
    except Exception:
        traceback.print_exc()
        _abandon()


if __name__ == "__main__":
    main(*sys.argv[1:])
