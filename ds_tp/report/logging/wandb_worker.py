"""The process that follows a metrics file and logs each step to W&B once. `WandbMirror` starts it.

It finishes when it reads a line from stdin, or when stdin closes because the trainer was killed. Each line that it
writes to stdout is a notice for the user. After a resume, W&B is sent the steps that it lacks:

- Offline, the client cannot append to a run's file, so it writes a complete new one under the same id.
- Online, the run is resumed. If it holds steps that are about to be run again, it is rewound. A server that
  refuses to rewind keeps their first values, and the user is told.
"""

import math
import os
import select
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn

from ds_tp.conventions import STOP_SIGNALS
from ds_tp.report.files import METRICS_FILE, WANDB_DIR, Row, decode_row, read_config
from ds_tp.report.logging.wandb_mirror import finish_seconds, kill_descendants, logged_in, sync_command
from ds_tp.report.settings import layout

if TYPE_CHECKING:  # It is imported only once the alarm is set, because even the import can hang.
    import wandb
POLL_SECONDS = 0.5


def open_run(
    run_dir: Path, run_id: str, first_step: int, say: Callable[[str], None], allow: Callable[[float], None]
) -> tuple["wandb.Run", int]:
    """Start or resume the W&B run. Return it, and the first step that it lacks.

    Before each call to `wandb.init`, `allow` is given the client's timeout for that call, in seconds.
    """
    import wandb

    config = read_config(run_dir)
    options, parallelism = config["wandb"], config["parallelism"]
    grouping = {"layout": layout(parallelism), "tp_mode": parallelism["tp_mode"], "cp_mode": parallelism["cp_mode"]}

    def init(**arguments: Any) -> "wandb.Run":
        allow(wandb.setup().settings.init_timeout)
        try:
            return wandb.init(
                id=run_id,
                dir=run_dir,
                config=config | grouping,
                name=options.get("name") or run_dir.resolve().name,
                **{key: options.get(key) or None for key in ("project", "entity", "group", "tags")} | arguments,
            )
        except wandb.Error:
            wandb.teardown()  # or the client's service would hold on to the id, and refuse the next try
            raise

    # The client's own setting comes from WANDB_MODE or `wandb offline`, and is online by default.
    mode = options.get("mode") or wandb.setup().settings.mode
    if mode == "disabled":
        return init(mode=mode), 0
    if mode in ("online", "run") and logged_in():  # "run" is the client's older name for it
        try:
            init_online = partial(init, mode="online", settings=_settings(online=True))
            run, next_step = _open_online(init_online, run_id, first_step, say)
        except wandb.Error as error:
            cause = " ".join(str(error).split())
            say(f"W&B cannot log online ({cause}), so it logs offline. `wandb sync` can upload that later.")
        else:
            say(f"W&B run: {run.url}")
            return run, next_step
    elif options.get("mode") == "online":
        say("W&B logs offline, because you are not logged in. Run `wandb login`, then `wandb sync` to upload.")
    elif mode == "shared":  # from W&B's settings file: the config refuses the variable
        say("W&B logs offline, because a shared run has no step to resume from. Set wandb.mode to online.")
    return init(mode="offline", settings=_settings(online=False)), 0


def finish_run(run: "wandb.Run", exit_code: int, say: Callable[[str], None]) -> None:
    seconds, command = run.settings.finish_timeout, sync_command(Path(run.settings.sync_dir))
    try:
        run.finish(exit_code)
    except TimeoutError:
        say(f"W&B did not finish uploading the run within {seconds:g} s. To upload the rest, run `{command}`.")


def drop_superseded(run_dir: Path, run: "wandb.Run") -> None:
    """Delete the run's earlier offline copies once `run` has their steps, or `wandb sync` would upload them all."""
    for file in (run_dir / WANDB_DIR).glob(f"offline-run-*/run-{run.id}.wandb"):
        if not run.disabled and not file.parent.samefile(Path(run.dir).parent):
            shutil.rmtree(file.parent, ignore_errors=True)


def _open_online(
    init: Callable[..., "wandb.Run"], run_id: str, first_step: int, say: Callable[[str], None]
) -> tuple["wandb.Run", int]:
    import wandb

    run = init(resume="allow")
    # `run.step` would say 0 until the resumed run has logged something.
    if (next_step := int(run.summary.get("_step", -1)) + 1) <= first_step:
        return run, next_step
    with suppress(TimeoutError):  # it has no new steps to lose
        run.finish()  # only a run that has ended can be rewound
    try:
        return init(resume_from=f"{run_id}?_step={first_step - 1}"), first_step
    except wandb.Error:
        run = init(resume="allow")
        say(
            f"W&B would not rewind the run, so it keeps the earlier values of steps {first_step} to {next_step - 1}. "
            f"{METRICS_FILE} has the new ones."
        )
        return run, next_step


def _settings(*, online: bool) -> "wandb.Settings":
    import wandb

    settings = wandb.Settings(
        console="off",
        silent=True,
        # The program, code and packages would describe this helper process, not the user's job.
        x_disable_meta=True,
        x_save_requirements=False,
        disable_git=True,
        save_code=False,
        finish_timeout_raises=True,
    )
    if online:
        settings.finish_timeout = finish_seconds()
    else:
        # The machine monitor may probe a cloud's metadata address, and offline means no network at all.
        settings.x_disable_stats = settings.x_disable_machine_info = True
    return settings


def _new_rows(file: BinaryIO) -> Iterator[Row]:
    for line in file:
        if not line.endswith(b"\n"):  # still being written
            file.seek(-len(line), os.SEEK_CUR)
            return
        yield decode_row(line)


def _mirror(run_dir: Path, run_id: str, first_step: int, patience: int, say: Callable[[str], None]) -> None:
    signal.alarm(patience)  # set afresh before each call, so that it rings only if one hangs
    import wandb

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
    """Exit without the client's exit hooks, which would wait for a service that is dead or stuck."""
    kill_descendants(os.getpid())
    os._exit(1)


def main(run_dir: str, run_id: str, first_step: str, patience: str) -> None:
    # On these signals the trainer finishes its step, so this process must stay alive to log it.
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
