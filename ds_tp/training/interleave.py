"""One rank of a job that takes steps in turn with other jobs, so that the machine's drift falls on all alike."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ds_tp.config import Config
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.launch.rank import run_rank
from ds_tp.training.callbacks import Callback
from ds_tp.training.output import redirect_output

if TYPE_CHECKING:
    from ds_tp.training.trainer import Trainer

_POLL_SECONDS = 0.005
_PROGRESS_SECONDS = 5.0


class Turns(Callback):
    """Each job leaves a file in `folder` for every step that it has taken."""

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
        if step < steps:  # the order turns round in each step, so that no job is always first
            self._wait_for(self._jobs[: self._job] if step % 2 else self._jobs[self._job + 1 :], step + 1)

    def leave(self) -> None:
        (self._folder / f"{self._job}-left").touch()

    def _wait_for(self, jobs: range, step: int) -> None:
        while not all(any((self._folder / f"{job}-{mark}").exists() for mark in (step, "left")) for job in jobs):
            time.sleep(_POLL_SECONDS)


def write_jobs(folder: Path, configs: Sequence[Config]) -> None:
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
