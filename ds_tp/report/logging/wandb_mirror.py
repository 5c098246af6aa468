"""Logging to W&B through a child process, `wandb_worker`, which follows the metrics file.

`wandb.log` waits without a timeout while W&B's service is stuck, and `wandb.init` waits for the server. In a separate
process, the client cannot delay or crash a step, capture the console, or take over a W&B run of the user's.
"""

import math
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ds_tp.report.files import METRICS_FILE, WANDB_DIR

PATIENCE_SECONDS = 60  # for any one call into the client, on top of the client's timeout
REPLAY_SECONDS_A_STEP = 0.01
FINISH_SECONDS = 60  # for the last upload; the client's default is to wait for ever
HURRIED_SECONDS = 15
FAILED_SECONDS = 7  # the other ranks hold their GPUs until this one has reported


def kill_descendants(pid: int) -> None:
    """Kill a process's descendants. W&B's service starts a new session, so a signal to the group would miss it."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def finish_seconds() -> float:
    with suppress(KeyError, ValueError):  # the client reports a value that is not a number
        if 0 < (seconds := float(os.environ["WANDB_FINISH_TIMEOUT"])) < math.inf:
            return seconds
    return FINISH_SECONDS


def sync_command(client_folder: Path) -> str:
    return shlex.join(["wandb", "sync", "--include-online", str(client_folder.resolve())])


class WandbMirror:
    """Copies a run's metrics to W&B as they are written. A failure only results in one notice, passed to `say`."""

    def __init__(self, run_dir: Path, run_id: str, first_step: int, say: Callable[[str], None]) -> None:
        self._say = say
        self._log = run_dir / WANDB_DIR / "client.log"
        # A backstop: the worker times its own calls, but may still be replaying the steps before a resume.
        self._close_seconds = 2 * PATIENCE_SECONDS + finish_seconds() + first_step * REPLAY_SECONDS_A_STEP
        env = {**os.environ, "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
        env.pop("WANDB_SERVICE", None)  # that service belongs to the user's own run
        arguments = [str(run_dir), run_id, str(first_step), str(PATIENCE_SECONDS)]
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("a") as log:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "ds_tp.report.logging.wandb_worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                bufsize=0,
            )
        self._listener = threading.Thread(target=self._relay_notices, daemon=True)
        self._listener.start()

    def hurry(self) -> None:
        """Shorten the wait in `close`. Any steps that W&B misses are sent on the next resume."""
        self._close_seconds = HURRIED_SECONDS

    def close(self, *, failed: bool) -> None:
        """Wait for W&B to catch up and finish the run, and kill the worker if that takes too long."""
        assert self._worker.stdin
        try:
            with suppress(BrokenPipeError), self._worker.stdin as stdin:
                stdin.write(b"failed\n" if failed else b"done\n")
            self._listener.join(FAILED_SECONDS if failed else self._close_seconds)
        finally:
            if self._worker.poll() is None:
                kill_descendants(self._worker.pid)
                self._worker.kill()
            self._listener.join()

    def _relay_notices(self) -> None:
        assert self._worker.stdout
        with self._worker.stdout as notices:
            for line in notices:
                self._say(line.decode(errors="replace").rstrip())
        if self._worker.wait() != 0:
            notice = f"W&B logging stopped; {self._log} may say why. {METRICS_FILE} still gets every step."
            if (latest := self._log.with_name("latest-run")).exists():
                notice += f" To upload what W&B had not sent, run `{sync_command(latest)}`."
            self._say(notice)


def logged_in() -> bool:
    """Whether W&B has credentials in the environment, netrc or its settings. It never prompts or sends a request."""
    import wandb

    # The public wandb.login() asks the server about the user and rewrites their settings file.
    from wandb.sdk.lib.wbauth import authenticate_session

    host = wandb.setup().settings.base_url
    try:
        return bool(authenticate_session(host=host, source="ds_tp", prompt=False, verify=False, update_session=False))
    except wandb.errors.AuthenticationError:  # a malformed key
        return False
