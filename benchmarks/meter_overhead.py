"""What all that measures and logs a step costs: one engine takes steps with it and without it, in turns.

A `wide` step varies by ten times that cost. So a narrow model, with the same layers and nearly the same transfers,
gives the cost in milliseconds, and `wide` itself shows that it is no larger there.
"""

import io
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import ds_tp
from benchmarks.workloads import WORKLOADS
from ds_tp.report import RunLog
from ds_tp.report.analysis.comparison import Ratio
from tests.support.ranks import run_ranks

WIDE = WORKLOADS["wide"]
NARROW = WIDE._replace(hidden=32, mlp=88, vocab=256)
NARROW_ROUNDS, WIDE_ROUNDS = 400, 150


def measure(config, workload, rounds, names):
    """The seconds of each kind of step, in every round."""
    trainer = ds_tp.Trainer(config)
    is_first = trainer.parallel_context.rank == 0
    log = RunLog(config, run_id="overhead", first_step=1, stream=io.StringIO()).__enter__() if is_first else None
    samples = {"input_ids": torch.randint(workload.vocab, (workload.rows, workload.length))}

    def bare():
        float(ds_tp.train_step(trainer.engine, samples).loss)

    def metered():
        with ds_tp.Meter(trainer.parallel_context.device):
            bare()

    def logged():
        row = trainer.train_step()
        if log:
            log.log(row)

    def seconds(step):
        torch.distributed.barrier()
        start = time.perf_counter()
        step()
        torch.distributed.barrier()  # a step is as long as its slowest rank
        return time.perf_counter() - start

    steps, order = {"bare": bare, "the meter": metered, "all": logged}, random.Random(0)
    times = [{name: seconds(steps[name]) for name in order.sample(names, len(names))} for _ in range(rounds + 2)]
    return {name: np.array([each[name] for each in times[2:]]) for name in names}


def times_of(workload, rounds, names):
    with tempfile.TemporaryDirectory() as root:
        config = workload.config(workload.save(Path(root)), "run", {"tp": 2, "tp_mode": "reduce_scatter"})
        return run_ranks(2, measure, config, workload, rounds, names, timeout=3600)[0]


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    narrow = times_of(NARROW, NARROW_ROUNDS, ["bare", "the meter", "all"])
    wide = times_of(WIDE, WIDE_ROUNDS, ["bare", "all"])
    step = np.median(wide["bare"])
    print(f"Medians, with their 95% confidence intervals. A bare `wide` step takes {step:.2f} s.")
    for name in ("the meter", "all"):
        cost = Ratio.of(narrow[name] - narrow["bare"])
        print(f"{name}: {{:.1f}} ms ({{:.1f}} to {{:.1f}}),".format(*(1e3 * each for each in cost)), end=" ")
        print("or {:.2%} ({:.2%} to {:.2%}) of that step".format(*(each / step for each in cost)))
    print("all over bare, on `wide` itself: {:.3f} ({:.3f} to {:.3f})".format(*Ratio.of(wide["all"] / wide["bare"])))


if __name__ == "__main__":
    main()
