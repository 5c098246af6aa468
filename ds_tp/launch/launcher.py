"""Starting this node's ranks, and ending them all as soon as one fails.

DeepSpeed's launcher does not say which rank failed, and gives each of the others 30 s in turn to answer SIGTERM.
torch's elastic also waits 30 s after a failure, for ranks that are blocked in a collective and cannot answer, and its
ranks outlive a launcher that is killed.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ds_tp.config import Config
from ds_tp.conventions import STOP_SIGNALS
from ds_tp.engine.devices import check_ranks_fit
from ds_tp.environment import LOOPBACK
from ds_tp.errors import RunError, UserError
from ds_tp.launch import rank_status
from ds_tp.launch.failures import Failure, leave_progress_bar
from ds_tp.launch.rank import signal_when_parent_dies

_POLL_SECONDS = 0.1
_KEPT_STDERR_BYTES = 1 << 16


class Job(NamedTuple):
    arguments: Sequence[str]
    ranks: int
    name: str = ""  # shown in the message if it fails


def launch_with_config(module: str, config: Config, ranks: int, arguments: Sequence[str] = ()) -> None:
    """Run `module --config-file FILE` on `ranks` ranks."""
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as folder:
        file = Path(folder) / "config.json"
        file.write_text(json.dumps(config.to_dict()))
        launch(module, ["--config-file", str(file), *arguments], ranks)


def launch(module: str, arguments: Sequence[str], ranks: int) -> None:
    """Run a module, whose work is inside `run_rank`, on `ranks` ranks. If they fail, raise the first cause."""
    launch_together(module, [Job(arguments, ranks)])


def launch_together(module: str, jobs: Sequence[Job]) -> bool:
    """Run several jobs at once, and end all if one fails. Return whether a signal asked them to stop."""
    check_ranks_fit(max(job.ranks for job in jobs))
    started: list[_Rank] = []
    with _passing_signals_to(started) as signals, ExitStack() as stack:
        for (arguments, ranks, _), port in zip(jobs, _free_ports(len(jobs)), strict=True):
            command = [sys.executable, "-u", "-m", module, *arguments]
            shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ds_tp-")))
            for rank in range(ranks):
                started.append(stack.enter_context(closing(_Rank(rank, command, shared, folder))))
        if signals:  # some ranks were not there to get it
            raise RunError("stopped by a signal before it could finish.")
        if not (failed := _wait_for_failure(started)):
            return bool(signals)
        names = [job.name for job in jobs for _ in range(job.ranks)]
        failure, name = min((rank.failure(), names[started.index(rank)]) for rank in failed)
    leave_progress_bar()
    if any(signals.explain(rank.process.returncode) for rank in failed if rank.number == failure.rank):
        raise RunError("stopped by a signal before it could finish.")
    if failure.details:
        print(failure.details, file=sys.stderr)
    raise (UserError if failure.status == 2 else RunError)(f"{name}: {failure.summary}" if name else failure.summary)


@contextmanager
def folder_for_logs() -> Iterator[Path]:
    """Yield a temporary folder for a job that has no output folder. It is kept if the job fails and has logs."""
    folder, keep = Path(tempfile.mkdtemp(prefix="ds_tp-")), False
    try:
        yield folder
    except RunError:
        keep = any(log.stat().st_size for log in folder.glob("*.log"))
        raise
    finally:
        if not keep:
            shutil.rmtree(folder)


class _Rank:
    """A rank's process. Its standard error goes through a file, which keeps its last output apart from the others'."""

    def __init__(self, number: int, command: list[str], variables: dict[str, str], folder: Path) -> None:
        self.number, self._status_file, self._stderr_tail = number, folder / f"{number}.status", b""
        stderr_path = folder / f"{number}.stderr"
        with self._status_file.open("ab") as channel, stderr_path.open("ab") as stderr:
            of_rank = {
                "RANK": str(number),
                "LOCAL_RANK": str(number),
                rank_status.DESCRIPTOR_VARIABLE: str(channel.fileno()),
            }
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **variables, **of_rank},
                stderr=stderr,
                pass_fds=[channel.fileno()],
                start_new_session=True,  # Ctrl-C must reach a rank once, from us
                preexec_fn=lambda: signal_when_parent_dies(signal.SIGKILL),
            )
        self._stderr = stderr_path.open("rb")

    def relay_stderr(self) -> None:
        if data := self._stderr.read():
            self._stderr_tail = (self._stderr_tail + data)[-_KEPT_STDERR_BYTES:]
            with suppress(OSError):
                print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def failure(self) -> Failure:
        status = rank_status.parse(self._status_file.read_bytes())
        if "failure" in status:
            return Failure(*status["failure"])
        self.relay_stderr()
        stderr = self._stderr_tail.decode(errors="replace")
        return Failure.of_exit(self.process.returncode, self.number, stderr).with_log(*status.get("log", ()))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.relay_stderr()
        self._stderr.close()


def _wait_for_failure(ranks: list[_Rank]) -> list[_Rank]:
    """Wait until all ranks finish or one fails, kill the rest, and return those that failed by themselves."""
    while True:
        codes = [rank.process.poll() for rank in ranks]
        if None not in codes:
            break
        time.sleep(_POLL_SECONDS)  # after a failure too: the rank that died first may not be the first to be seen
        if any(codes):
            break
        for rank in ranks:
            rank.relay_stderr()
    failed = [rank for rank in ranks if rank.process.poll()]
    for rank in ranks:
        rank.process.kill()  # a rank that waits for the GPU never gets to its SIGTERM handler
    return failed


class _Signals(list[int]):
    """The signals that the command has received."""

    @property
    def for_ranks(self) -> signal.Signals:
        return signal.SIGKILL if self.count(signal.SIGINT) > 1 else signal.SIGTERM

    def explain(self, returncode: int) -> bool:
        """Whether a rank's exit code comes from a signal that the command passed on."""
        return bool(self) and -returncode in (self.for_ranks, *STOP_SIGNALS)


@contextmanager
def _passing_signals_to(ranks: list[_Rank]) -> Iterator[_Signals]:
    received = _Signals()

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        for rank in ranks:
            rank.process.send_signal(received.for_ranks)
        if received == [signal.SIGINT]:
            with suppress(OSError):  # Ctrl-C has also ended a `tee` behind us
                os.write(2, b"\nStopping: training first finishes its step and saves. Ctrl-C again stops at once.\n")

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    previous = {number: signal.signal(number, pass_on) for number in (*STOP_SIGNALS, *hang_up)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
