"""The slowest of two dp ranks over their mean, with and without dealing, on documents of very uneven length."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

import numpy as np

import ds_tp
from benchmarks.workloads import Workload
from ds_tp.conventions import WORK_KINDS
from ds_tp.data.sampling.dealing import deal
from ds_tp.training.metrics import ranks
from tests.support.ranks import run_ranks

MEDIAN_FRACTION, SIGMA = 1 / 16, 1.5  # of the documents' log-normal lengths; the median is a fraction of a sample
MANY_RANKS = 1024


def write_documents(path, workload, steps):
    random, lengths = np.random.default_rng(0), []
    while sum(lengths) < (steps + 1) * workload.rows * workload.length:
        lengths.append(max(2, int(random.lognormal(np.log(MEDIAN_FRACTION * workload.length), SIGMA))))
    rows = ({"input_ids": random.integers(1, workload.vocab, length).tolist()} for length in lengths)
    path.write_text("\n".join(map(json.dumps, rows)))


def measure(config, steps):
    """For each step after the first, without and with dealing: each rank's FLOPs, compute seconds and step seconds."""
    trainers = [ds_tp.Trainer(config.updated({"train.output_dir": f"{config.train.output_dir}-{n}"})) for n in (0, 1)]
    trainers[0]._samples.is_dealt = False
    with mock.patch.object(ranks, "slowest_rank", wraps=ranks.slowest_rank) as spy:
        for _ in range(steps + 1):
            for trainer in trainers:
                trainer.train_step()
    seen = [call.args[0] for call in spy.call_args_list[len(trainers) :]]
    figures = [
        (sum(each[f"work/{kind}"] for kind in WORK_KINDS), each["own_compute"], each["seconds"]) for each in seen
    ]
    return np.reshape(figures, (steps, len(trainers), 3, -1))


def seconds_to_deal(samples_per_rank):
    costs, start = np.random.default_rng(0).lognormal(20, 0.5, MANY_RANKS * samples_per_rank), time.process_time()
    deal(costs.astype(np.int64), 0, MANY_RANKS, 1, in_lockstep=False)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=4096)
    args = parser.parse_args()
    workload = Workload(hidden=128, layers=2, mlp=352, vocab=256, length=args.length, rows=8)
    with tempfile.TemporaryDirectory() as root:
        folder = workload.save(Path(root))
        write_documents(folder / "rows.jsonl", workload, args.steps)
        changes = {"data.path": folder / "rows.jsonl", "data.shuffle": True, "deepspeed.gradient_accumulation_steps": 4}
        config = workload.config(folder, "run", {"dp": 2}).updated(changes)
        figures = run_ranks(2, measure, config, args.steps, timeout=3600)[0]
    print("| samples | by FLOPs | its worst step | by compute time | step, s |\n|---|--:|--:|--:|--:|")
    for name, (flops, compute, step) in zip(("in order", "dealt"), figures.transpose(1, 2, 0, 3), strict=True):
        by_flops, by_time = (each.max(1) / each.mean(1) for each in (flops, compute))
        ratios = f"{by_flops.mean():.3f} | {by_flops.max():.3f} | {by_time.mean():.3f}"
        print(f"| {name} | {ratios} | {step.max(1).mean():.2f} |")
    print(f"Dealing 8 samples to each of {MANY_RANKS:,} ranks takes {1e3 * seconds_to_deal(8):.1f} ms.")


if __name__ == "__main__":
    main()
