"""A rank's side of ending a failed job: it reports to `ds-tp`'s launcher, or under any other to its own monitor."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import TracebackType

from ds_tp.environment import LOOPBACK, Launch, read_launch
from ds_tp.errors import CollectiveError, RunError, UserError
from ds_tp.launch import rank_status
from ds_tp.launch.failures import Failure

_DEFERENCE_SECONDS = 5  # longer than the monitors wait before they kill
_log: tuple[str, int] = ("", 0)


def is_under_deepspeed_or_torchrun() -> bool:
    return "CROSS_RANK" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def note_log(path: str, size: int) -> None:
    """Name the file whose end is shown if this rank fails."""
    global _log
    if path != _log[0]:
        _log = path, size
    rank_status.tell(log=_log)


def own_failure(error: BaseException) -> Failure:
    """If the error may be another rank's too, or the echo of one, it first waits to be ended for that."""
    launch = read_launch() or Launch(0, 1, 0, 1)
    if isinstance(error, CollectiveError):
        defers = "timed out" not in str(error)
    else:
        defers = isinstance(error, UserError | RunError) and launch.rank % launch.local_size > 0
    if defers:
        time.sleep(_DEFERENCE_SECONDS)
    return Failure.of_error(error, launch.rank).with_log(*_log)


def report(failure: Failure, *, aloud: bool) -> None:
    if aloud:
        with suppress(OSError):
            print(f"{failure}\n", end="", file=sys.stderr, flush=True)  # one write, as other ranks may print too
    rank_status.tell(failure=failure)


@cache
def start_monitor() -> tuple[int, str] | None:
    """Start this rank's monitor, if another's launcher started it. Returns the monitor's port and token."""
    launch = read_launch()
    outlives_ranks = is_under_deepspeed_or_torchrun()
    if rank_status.is_watched() or not launch or not (outlives_ranks or "SLURM_STEP_NUM_TASKS" in os.environ):
        return None
    theirs, ours = os.pipe()
    with _listener(launch) as listener:
        numbers = (launch.rank, launch.local_size, os.getpid(), os.getppid() * outlives_ranks, listener.fileno())
        subprocess.run(  # it returns once the monitor has left our process tree
            [sys.executable, "-m", "ds_tp.launch.monitor", *map(str, numbers)],
            cwd=Path(__file__).parents[2],  # where `-m` finds this package, installed or not
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        port = listener.getsockname()[1]
    os.close(theirs)
    rank_status.send_to(ours)
    rank_status.tell(log=_log)
    _report_uncaught_errors()
    return port, secrets.token_hex(16)


@contextmanager
def failing_together() -> Iterator[None]:
    """From here on, one rank's failure ends all the others, on every node. All ranks must enter it."""
    import torch.distributed as dist

    from ds_tp.comm.control import on_first_rank

    monitor, launch = start_monitor(), read_launch()
    host = LOOPBACK if launch and launch.local_size == launch.world_size else os.environ.get("MASTER_ADDR")
    if monitor and host and dist.is_initialized():
        rank_status.tell(hub=(host, *on_first_rank("Connecting the monitors", lambda: monitor)))
    rank_status.tell(training=True)
    try:
        yield
    finally:
        rank_status.tell(training=False)


def _listener(launch: Launch) -> socket.socket:
    """Only rank 0 of a job on several nodes can be reached from outside."""
    if launch.rank > 0 or launch.local_size == launch.world_size:
        return socket.create_server((LOOPBACK, 0))
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=dual, backlog=launch.world_size)


def _report_uncaught_errors() -> None:
    """For a user's script, which `run_rank` does not frame."""
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        failure = own_failure(error) if isinstance(error, Exception) else None
        print_traceback(kind, error, traceback)
        if failure:
            report(failure._replace(details=""), aloud=True)

    sys.excepthook = hook
