"""How often `ds-tp compare` names a winner between equal configs, and how often it finds a planted slowdown."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

import ds_tp
from ds_tp import compare
from ds_tp.cli.compare import plan_trials
from ds_tp.data import demo_text
from ds_tp.engine.backend import Backend
from ds_tp.report import compare_runs, read_run
from tests.support.ranks import Ranks

CONFIG = Path(__file__).parents[1] / "configs" / "tiny-tp2.yaml"
SLOWDOWN = 0.15


def take_turns(folder, job, slowdown):
    step = Backend.train_step

    def slowed(*arguments):
        start, result = time.perf_counter(), step(*arguments)
        time.sleep(slowdown * (time.perf_counter() - start))
        return result

    Backend.train_step, sys.argv = slowed, ["turns", str(folder), str(job)]
    compare.main()


def comparisons(steps):
    """Of a config against itself, and against itself slowed down. The three take turns in one go."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "text.txt").write_text(demo_text())
        base = ds_tp.Config.from_file(CONFIG, [f"data.path={folder / 'text.txt'}", "wandb.mode=disabled"])
        trials = plan_trials(base, ["tp=2"] * 3, None, steps, folder)
        compare.write_jobs(folder, trials)
        jobs = [stack.enter_context(Ranks(2, take_turns, folder, job, SLOWDOWN * (job == 2))) for job in range(3)]
        for job in jobs:
            job.results()
        same, middle, slowed = (read_run(trial.train.output_dir) for trial in trials)
        return compare_runs([middle, same]), compare_runs([middle, slowed])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    false = found = 0
    for _ in range(args.runs):
        equal, unequal = comparisons(args.steps)
        print(f"ratios: {max(equal.ratios)} against itself, {unequal.ratios[1]} slowed down", flush=True)
        false, found = false + (equal.winner is not None), found + (unequal.winner is unequal.runs[0])
    print(f"A config against itself: a winner in {false} of {args.runs} runs")
    print(f"A slowdown of {SLOWDOWN:.0%}: found in {found} of {args.runs} runs")


if __name__ == "__main__":
    main()
