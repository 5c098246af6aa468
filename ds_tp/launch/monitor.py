"""The small process beside each rank that DeepSpeed's launcher, torchrun or srun started.

NCCL does not tell a rank that its peer has died: the rank waits for the GPU, where no Python signal handler runs.
So a monitor watches its rank from outside. When that rank fails, it tells the other monitors through rank 0's, and
each kills its own rank. The cause is printed again when the launcher has ended, so that it is the job's last line.
"""

import fcntl
import json
import os
import resource
import socket
import struct
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from ds_tp.conventions import STOP_SIGNALS
from ds_tp.launch import rank_status
from ds_tp.launch.failures import Failure, leave_progress_bar

# From linux/pidfd.h: the request, the flag that asks for the exit status, and `struct pidfd_info`'s mask and exit_code.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")
_EXIT_CODE_FIELD = 52 - 3  # of /proc/PID/stat, counted from the first field after the name; see proc(5)
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3  # for the launcher to see the failed rank end first, and take its exit code for the job's
_LAUNCHER_SECONDS = 10
_SOCKET_SECONDS = 2
_MESSAGE_BYTES = 1 << 16
_STDIN = 0


class ExitStatus:
    """Reads how a process ended without being its parent. It works only on Linux. Create it before the process ends."""

    def __init__(self, pid: int) -> None:
        self._pid, self._pidfd = pid, -1
        with suppress(AttributeError, OSError):
            self._pidfd = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Return the ended process's code as `Popen.returncode` gives it. Before Linux 6.15, it is None once reaped."""
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))
        with suppress(OSError, ValueError):
            answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            mask, status = _PIDFD_INFO.unpack(answer)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None


class Links:
    """This monitor's connections: rank 0's has one to every other. A message counts only with the job's token."""

    def __init__(self, listener: socket.socket) -> None:
        self.sockets, self._listener, self._token = [listener], listener, ""

    def join(self, rank: int, host: str, port: int, token: str) -> None:
        if self._token:
            return
        self._token = token
        if rank > 0:
            self.sockets.remove(self._listener)
            self._listener.close()
            with suppress(OSError):  # behind a firewall, this rank is left to its launcher
                self.sockets.append(socket.create_connection((host, port), _SOCKET_SECONDS))

    def receive(self, link: socket.socket) -> Failure | None:
        if link is self._listener:
            self.sockets.append(link.accept()[0])
            self.sockets[-1].settimeout(_SOCKET_SECONDS)
            return None
        self.sockets.remove(link)  # a link carries one message at most
        with suppress(OSError), link, link.makefile("rb") as stream:
            token, _, message = stream.readline(_MESSAGE_BYTES).partition(b" ")
            if self._token and token == self._token.encode() and message.endswith(b"\n"):
                return Failure(*json.loads(message))
        return None

    def send(self, failure: Failure) -> None:
        """Send the failure to every monitor that has connected and has not been told yet."""
        while self._listener in self.sockets and wait([self._listener], 0):
            self.receive(self._listener)
        message = f"{self._token} {json.dumps(failure._replace(details=''))}\n".encode()
        for link in [link for link in self.sockets if link is not self._listener]:
            self.sockets.remove(link)
            with suppress(OSError), link:
                link.sendall(message)


def main(rank: int, local_size: int, pid: int, launcher_pid: int, listener: int) -> None:
    process, status, links = psutil.Process(pid), ExitStatus(pid), Links(socket.socket(fileno=listener))
    launcher = psutil.Process(launcher_pid) if launcher_pid else None
    if os.fork():  # a launcher ends a rank's whole process tree
        os._exit(0)
    with suppress(ValueError, OSError):  # rank 0's monitor has a socket per rank
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if not (failure := _wait_for_failure(rank, process, status, links)):
        return
    if not _spread_until_end(failure, links, process, _GRACE_SECONDS):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    prints_for_node = rank % local_size == 0 and failure.rank // local_size != rank // local_size
    if launcher and (failure.rank == rank or prints_for_node):
        _spread_until_end(failure, links, launcher, _LAUNCHER_SECONDS)
        leave_progress_bar()
        _say(failure.last_line)


def _wait_for_failure(rank: int, process: psutil.Process, status: ExitStatus, links: Links) -> Failure | None:
    """Return the first failure that this monitor learns of, or None if its rank ends normally."""
    told = b""
    while True:
        has_ended = _has_ended(process)  # a child of the rank may hold the pipe open
        ready = wait([_STDIN, *links.sockets], 0 if has_ended else _POLL_SECONDS)
        if _STDIN in ready:
            told += (data := os.read(_STDIN, _MESSAGE_BYTES))
            has_ended = not data
        returncode = status.read() if has_ended else None  # at once, before the launcher reaps it
        facts = rank_status.parse(told)
        if "hub" in facts:
            links.join(rank, *facts["hub"])
        for link in ready:
            if link in links.sockets and isinstance(link, socket.socket) and (failure := links.receive(link)):
                return failure
        if "failure" in facts:
            return Failure(*facts["failure"])
        if has_ended:
            # A stop signal is the launcher's or the user's doing, and an end outside training may be a good one.
            if returncode in (0, *(-number for number in STOP_SIGNALS)) or not (returncode or facts.get("training")):
                return None
            failure = Failure.of_exit(returncode, rank).with_log(*facts.get("log", ()))
            _say(str(failure))
            return failure


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _spread_until_end(failure: Failure, links: Links, process: psutil.Process, seconds: float) -> bool:
    """Keep sending the failure, as monitors may still connect, until `process` ends. Return whether it did in time."""
    deadline = time.monotonic() + seconds
    while True:
        links.send(failure)
        if (has_ended := _has_ended(process)) or time.monotonic() > deadline:
            return has_ended
        time.sleep(0.02)


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
