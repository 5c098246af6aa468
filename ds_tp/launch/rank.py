"""A rank's side of running a job: its log file, its stop signals, and how it reports a failure.

A rank reports to the launcher of `ds-tp`. Under any other launcher it starts a monitor process, and reports to that.
"""

import ctypes
import faulthandler
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, TextIO

from ds_tp.conventions import STOP_SIGNALS
from ds_tp.environment import LOOPBACK, Launch, read_launch
from ds_tp.errors import CollectiveError, RunError, UserError
from ds_tp.launch import rank_status
from ds_tp.launch.failures import Failure

_DEFERENCE_SECONDS = 5  # longer than the monitors wait before they kill
_log: tuple[str, int] = ("", 0)
_PR_SET_PDEATHSIG = 1


def run_rank(work: Callable[[], None]) -> None:
    """Run `work`, and end the process with one message if it fails."""
    faulthandler.enable(2)  # a crash in native code shows where Python was
    if descriptor := os.environ.pop(rank_status.DESCRIPTOR_VARIABLE, None):
        rank_status.send_to(int(descriptor))
    elif is_under_deepspeed_or_torchrun():
        signal_when_parent_dies(signal.SIGTERM)
    start_monitor()
    try:
        work()
    except Exception as error:
        _fail(error, aloud=not descriptor)
    except SystemExit as error:
        if error.code and _has_joined():
            _fail(error, aloud=not descriptor)
        raise
    if _has_joined():
        sys.modules["torch.distributed"].destroy_process_group()


def _has_joined() -> bool:
    return (dist := sys.modules.get("torch.distributed")) is not None and dist.is_initialized()


def _fail(error: BaseException, *, aloud: bool) -> NoReturn:
    failure = failure_to_report(error)
    with suppress(OSError):
        sys.stdout.flush()
    report(failure, aloud=aloud)
    os._exit(failure.status)  # a normal exit would wait for collectives that can never finish


def is_under_deepspeed_or_torchrun() -> bool:
    return "CROSS_RANK" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def note_log(path: str, size: int) -> None:
    """Name the file whose end is shown if this rank fails."""
    global _log
    if path != _log[0]:
        _log = path, size
    rank_status.tell(log=_log)


def failure_to_report(error: BaseException) -> Failure:
    """Describe this rank's error.

    If other ranks probably have the same error, or caused this one, wait first. The job is then usually ended for their
    failure, and prints only that.
    """
    launch = read_launch() or Launch(0, 1, 0, 1)
    if isinstance(error, CollectiveError):
        defers = "timed out" not in str(error)
    else:
        defers = isinstance(error, UserError | RunError) and launch.rank % launch.local_size > 0
    if defers:
        time.sleep(_DEFERENCE_SECONDS)
    return Failure.of_error(error, launch.rank).with_log(*_log)


def report(failure: Failure, *, aloud: bool) -> None:
    """Tell the launcher or the monitor about a failure. With `aloud`, also print it."""
    if aloud:
        with suppress(OSError):
            print(f"{failure}\n", end="", file=sys.stderr, flush=True)  # one write, as other ranks may print too
    rank_status.tell(failure=failure)


@cache
def start_monitor() -> tuple[int, str] | None:
    """Start this rank's monitor, unless `ds-tp` launched it. Return the monitor's port and the job's token."""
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
    """Inside this block, one rank's failure ends all the others, on every node. All ranks must enter it."""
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
    """Open the monitor's socket. It is reachable from other nodes only on rank 0 of a job that has several."""
    if launch.rank > 0 or launch.local_size == launch.world_size:
        return socket.create_server((LOOPBACK, 0))
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=dual, backlog=launch.world_size)


def _report_uncaught_errors() -> None:
    """Report the errors of a user's script too, which does not run inside `run_rank`."""
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        failure = failure_to_report(error) if isinstance(error, Exception) else None
        print_traceback(kind, error, traceback)
        if failure:
            report(failure._replace(details=""), aloud=True)

    sys.excepthook = hook


def signal_when_parent_dies(number: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


@contextmanager
def catching_stop_signals(requested: threading.Event) -> Iterator[None]:
    """Set `requested` on a stop signal, instead of ending. All ranks of a job must enter this block.

    A launcher's SIGTERM can then no longer end the ranks after a failure, so `failing_together` does.
    """
    names = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {name: signal.signal(name, lambda *_: requested.set()) for name in names}
    try:
        with failing_together():
            yield
    finally:
        for name, handler in previous.items():
            signal.signal(name, handler)


def rank_log(folder: Path) -> Path:
    """Return the path of this rank's log file in `folder`."""
    launch = read_launch()
    return folder / f"rank-{launch.rank if launch else 0}.log"


@contextmanager
def redirect_output(path: Path) -> Iterator[TextIO]:
    """Send standard output, native libraries' too, and warnings to a file. Yields the real standard output."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("a", buffering=1, encoding="utf-8")
    except OSError as error:
        raise UserError(f"The output folder cannot be written: {error}") from error
    note_log(str(path.absolute()), log.tell())

    def show(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        log.write(warnings.formatwarning(message, category, filename, lineno, line))

    sys.stdout.flush()
    original, terminal = sys.stdout, os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    os.dup2(log.fileno(), 1)
    try:
        with warnings.catch_warnings(), redirect_stdout(log):
            warnings.showwarning = show
            yield terminal if original is sys.__stdout__ else original  # a notebook has its own
    finally:
        with suppress(OSError):  # neither a full disk nor a closed pipe may hide how the run ended
            original.flush()
        os.dup2(terminal.fileno(), 1)
        for stream in (log, terminal):
            with suppress(OSError):
                stream.close()
