"""Starting this node's ranks through DeepSpeed's launcher, and watching over them."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ds_tp.config import Config
from ds_tp.conventions import STOP_SIGNALS
from ds_tp.errors import RunError, UserError
from ds_tp.processes.failures import FAILURES_VARIABLE, first_cause
from ds_tp.processes.lifetime import signal_when_parent_dies
from ds_tp.processes.rank import SUPERVISOR_VARIABLE, prefer_cpu_without_gpu


def launch_with_config(module: str, config: Config, arguments: Sequence[str] = ()) -> None:
    """Run `module --config-file FILE` on as many ranks as the config's layout has."""
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as folder:
        file = Path(folder) / "config.json"
        file.write_text(json.dumps(config.to_dict()))
        launch(module, ["--config-file", str(file), *arguments], config.parallelism.world_size)


def launch(module: str, arguments: Sequence[str], ranks: int) -> None:
    """Run a module, whose work is inside `run_rank`, on `ranks` ranks. If they fail, raise the first cause."""
    prefer_cpu_without_gpu()
    world = base64.urlsafe_b64encode(json.dumps({"localhost": _devices(ranks)}).encode()).decode()
    # The `deepspeed` command starts this very module; going straight to it spares one more import of torch.
    command = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={world}", "--log_level=critical"]
    command += ["--master_addr=127.0.0.1", f"--master_port={_free_port()}", "--no_local_rank", "--module", module]
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as failures:
        launcher = subprocess.Popen(
            [*command, *arguments],
            env={**os.environ, FAILURES_VARIABLE: failures, SUPERVISOR_VARIABLE: str(os.getpid())},
            start_new_session=True,  # the launcher would answer Ctrl-C by killing ranks that are still saving
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGKILL),
        )
        signals = _supervise(launcher)
        if launcher.returncode and signals and not any(Path(failures).glob("*.json")):
            raise RunError("stopped by a signal before it could finish.")
        if launcher.returncode:
            raise first_cause(Path(failures), ranks)


def _supervise(launcher: subprocess.Popen[bytes]) -> list[int]:
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(launcher.pid)
            impatient = received.count(signal.SIGINT) > 1
            for target in [process] if impatient else process.children() or [process]:
                target.send_signal(signal.SIGKILL if impatient else signal.SIGTERM)
        if received == [signal.SIGINT]:
            with suppress(OSError):  # Ctrl-C has also ended a `tee` behind us
                os.write(2, b"\nStopping: training first finishes its step and saves. Ctrl-C again stops at once.\n")

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
    previous = {number: signal.signal(number, pass_on) for number in (*STOP_SIGNALS, *hang_up)}
    try:
        launcher.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return received


def _devices(ranks: int) -> list[int | str]:
    import torch

    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return list(range(ranks))
    count = torch.accelerator.device_count()
    if ranks > count:
        raise UserError(
            f"The layout has {ranks} ranks, and this node has {count} GPUs. See docs/clusters.md for several "
            "nodes, or set DS_ACCELERATOR=cpu to try the layout on the CPU."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [*(visible.split(",") if visible else range(count))][:ranks]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
