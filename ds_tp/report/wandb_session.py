"""Opens the W&B run of a run folder, so that it holds each step once, also after a resume.

W&B's own step is ours. The metrics file is the record, and W&B is sent whatever it lacks of it:

- Offline, the client cannot append to a run's file, so a resume writes a new, whole one under the same id.
- Online, the run is resumed. If it holds steps that are about to be run again, it is rewound. A server that
  refuses to rewind keeps their first values, and the user is told.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from ds_tp.report.files import METRICS_FILE, WANDB_DIR, read_config
from ds_tp.report.settings import layout
from ds_tp.report.wandb_login import logged_in
from ds_tp.report.wandb_mirror import finish_seconds, sync_command


def open_run(
    run_dir: Path, run_id: str, first_step: int, say: Callable[[str], None], allow: Callable[[float], None]
) -> tuple[wandb.Run, int]:
    """The run, and the first step that it lacks.

    Before each start of a run, `allow` is told for how many seconds the client itself will try.
    """
    config = read_config(run_dir)
    options, parallelism = config["wandb"], config["parallelism"]
    grouping = {"layout": layout(parallelism), "tp_mode": parallelism["tp_mode"], "cp_mode": parallelism["cp_mode"]}

    def init(**arguments: Any) -> wandb.Run:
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


def finish_run(run: wandb.Run, exit_code: int, say: Callable[[str], None]) -> None:
    seconds, command = run.settings.finish_timeout, sync_command(Path(run.settings.sync_dir))
    try:
        run.finish(exit_code)
    except TimeoutError:
        say(f"W&B did not take the end of the run within {seconds:g} s. To upload the rest, run `{command}`.")


def drop_superseded(run_dir: Path, run: wandb.Run) -> None:
    """Removes the run's earlier offline copies, once `run` has their steps: `wandb sync` would upload them all."""
    for file in (run_dir / WANDB_DIR).glob(f"offline-run-*/run-{run.id}.wandb"):
        if not run.disabled and not file.parent.samefile(Path(run.dir).parent):
            shutil.rmtree(file.parent, ignore_errors=True)


def _open_online(
    init: Callable[..., wandb.Run], run_id: str, first_step: int, say: Callable[[str], None]
) -> tuple[wandb.Run, int]:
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


def _settings(*, online: bool) -> wandb.Settings:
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
