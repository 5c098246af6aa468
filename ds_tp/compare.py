"""Running the variants of `ds-tp compare` in alternating rounds, so that the machine's drift affects all equally.

This module is also the entry point of each variant's ranks.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ds_tp.config import Config
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.errors import RunError
from ds_tp.launch import launcher
from ds_tp.launch.rank import redirect_output, run_rank
from ds_tp.report import Run, read_run
from ds_tp.training.callbacks import Callback

if TYPE_CHECKING:
    from ds_tp.training.trainer import Trainer

_POLL_SECONDS = 0.005
_PROGRESS_SECONDS = 5.0


def take_turns(configs: Sequence[Config]) -> list[Run]:
    """Run all variants at once, and return their runs. They take turns, one step at a time."""
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as folder:
        write_jobs(Path(folder), configs)
        jobs = [
            launcher.Job([folder, str(number)], config.parallelism.world_size, config.train.output_dir)
            for number, config in enumerate(configs)
        ]
        is_stopped = launcher.launch_together(__name__, jobs)
    runs = [read_run(config.train.output_dir) for config in configs]
    # A signal during the last step counts too, because more rounds may follow.
    if is_stopped or any(len(run.rows) < config.steps for run, config in zip(runs, configs, strict=True)):
        raise RunError("stopped by a signal before the comparison was complete.")
    return runs


def take_turns_by_restarting(configs: Sequence[Config], rounds: int) -> tuple[list[Run], list[list[float]]]:
    """Run one variant at a time, `rounds` times each.

    Return the runs of the first round, and each variant's median step time in each round.
    """
    runs: list[list[Run]] = [[] for _ in configs]
    for number in range(1, rounds + 1):
        print(f"round {number}/{rounds}", flush=True)
        for config, repeats in list(zip(configs, runs, strict=True))[:: 1 if number % 2 else -1]:
            again = {"train.output_dir": Path(config.train.output_dir, f"round-{number}"), "wandb.mode": "disabled"}
            repeats += take_turns([config.updated(again) if repeats else config])
    return [repeats[0] for repeats in runs], [[run.median("step_seconds") for run in repeats] for repeats in runs]


class Turns(Callback):
    """Makes a job wait for its turn. Each job creates a file in `folder` for every step that it has taken."""

    def __init__(self, folder: Path, job: int, jobs: int) -> None:
        self._folder, self._job, self._jobs = folder, job, range(jobs)
        self._shown_at = time.monotonic()

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        if trainer.parallel_context.rank:  # the trainer makes the other ranks wait for the first
            return
        step, steps = trainer.step, trainer.config.steps
        (self._folder / f"{self._job}-{step}").touch()
        self._wait_for(self._jobs, step)  # after the last step too, or this job's ending would slow the others
        if self._job == 0 and time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            print(f"step {step}/{steps}", file=sys.stderr, flush=True)
        if step < steps:  # the order is reversed in each step, so that no job is always first
            self._wait_for(self._jobs[: self._job] if step % 2 else self._jobs[self._job + 1 :], step + 1)

    def leave(self) -> None:
        """Tell the other jobs not to wait for this one any more."""
        (self._folder / f"{self._job}-left").touch()

    def _wait_for(self, jobs: range, step: int) -> None:
        while not all(any((self._folder / f"{job}-{mark}").exists() for mark in (step, "left")) for job in jobs):
            time.sleep(_POLL_SECONDS)


def write_jobs(folder: Path, configs: Sequence[Config]) -> None:
    """Write each job's config to `folder`, where its ranks will read it."""
    for job, config in enumerate(configs):
        (folder / f"{job}.json").write_text(json.dumps(config.to_dict()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from write_jobs")
    parser.add_argument("job", type=int)
    args = parser.parse_args()
    config = Config.from_file(args.folder / f"{args.job}.json")
    turns = Turns(args.folder, args.job, len(list(args.folder.glob("*.json"))))
    prefer_cpu_without_gpu()
    from ds_tp.training.trainer import Trainer

    with redirect_output(Path(config.train.output_dir, "logs", "terminal.log")):
        Trainer(config, callbacks=[turns]).train(save=False)
    turns.leave()


if __name__ == "__main__":
    run_rank(main)
