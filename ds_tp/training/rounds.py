"""Running several configs in alternating rounds, on this node."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ds_tp.config import Config
from ds_tp.errors import RunError
from ds_tp.launch import launcher
from ds_tp.report import Run, read_run
from ds_tp.training import interleave


def take_turns(configs: Sequence[Config]) -> list[Run]:
    """All are in memory at once, and a round is one step of each."""
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as folder:
        interleave.write_jobs(Path(folder), configs)
        jobs = [
            launcher.Job([folder, str(number)], config.parallelism.world_size, config.train.output_dir)
            for number, config in enumerate(configs)
        ]
        is_stopped = launcher.launch_together(interleave.__name__, jobs)  # in a last step too: more rounds may follow
    runs = [read_run(config.train.output_dir) for config in configs]
    if is_stopped or any(len(run.rows) < config.steps for run, config in zip(runs, configs, strict=True)):
        raise RunError("stopped by a signal before the comparison was whole.")
    return runs


def take_turns_by_restarting(configs: Sequence[Config], rounds: int) -> tuple[list[Run], list[list[float]]]:
    """A round is one whole run of each. Returns the first round's runs, and each config's step time in each round."""
    runs: list[list[Run]] = [[] for _ in configs]
    for number in range(1, rounds + 1):
        print(f"round {number}/{rounds}", flush=True)
        for config, own in list(zip(configs, runs, strict=True))[:: 1 if number % 2 else -1]:
            again = {"train.output_dir": Path(config.train.output_dir, f"round-{number}"), "wandb.mode": "disabled"}
            own += take_turns([config.updated(again) if own else config])
    return [own[0] for own in runs], [[run.median("step_seconds") for run in own] for own in runs]
