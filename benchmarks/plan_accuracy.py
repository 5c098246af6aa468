"""Calibrate, plan for two ranks, then time the layouts in turn: how good is the first choice, and the estimate?

This is a rank script: `deepspeed --num_gpus 2 --no_local_rank benchmarks/plan_accuracy.py`, or any launcher that sets
RANK, WORLD_SIZE and MASTER_ADDR. Both ranks must see one temporary folder.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch.distributed as dist

import ds_tp
from ds_tp.comm.control import on_first_rank
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.launch.rank import run_rank
from ds_tp.planner.calibrate import calibrate
from ds_tp.planner.job import Workload, describe
from ds_tp.planner.search import plan
from ds_tp.planner.table import best_of_each_grid
from ds_tp.report import units
from ds_tp.report.analysis.tables import markdown

WARM_UP_STEPS = 2  # ZeRO-3 traces the first


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"hidden": 384, "layers": 3, "vocab": 2048, "seq-len": 512, "batch-size": 4, "rounds": 15}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="below 1, calibrate on smaller tensors")
    return parser.parse_args()


def make_config(args, folder):
    tokens = np.random.default_rng(0).integers(args.vocab, size=8 * args.batch_size * args.seq_len, dtype=np.int32)
    np.save(folder / "tokens.npy", tokens)
    model = {
        "model_type": "llama",
        "vocab_size": args.vocab,
        "hidden_size": args.hidden,
        "intermediate_size": args.hidden * 8 // 3,
        "num_hidden_layers": args.layers,
        "num_attention_heads": max(2, args.hidden // 64),
        "num_key_value_heads": 2,
    }
    return ds_tp.Config(
        model={"overrides": model},
        data={"path": folder / "tokens.npy", "seq_len": args.seq_len, "cache_dir": folder},
        train={"steps": WARM_UP_STEPS + args.rounds, "output_dir": folder},
        deepspeed={"train_batch_size": args.batch_size},
    )


def measure(configs, rounds):
    """Each config's step times. They take turns, so that a drift in the machine's speed hits them all alike."""
    trainers = [ds_tp.Trainer(config) for config in configs]
    times = [[trainer.train_step()["step_seconds"] for trainer in trainers] for _ in range(WARM_UP_STEPS + rounds)]
    return list(zip(*times[WARM_UP_STEPS:], strict=True))


def report(cluster, estimates, times):
    medians = list(map(statistics.median, times))
    errors = [estimate.seconds / median - 1 for estimate, median in zip(estimates, medians, strict=True)]
    table = [["layout", "estimated", "measured", "fastest", "slowest", "error"]]
    for estimate, median, own, error in zip(estimates, medians, times, errors, strict=True):
        figures = map(units.seconds, (estimate.seconds, median, min(own), max(own)))
        table.append([describe(estimate.layout), *figures, f"{error:+.0%}"])
    print(cluster.model_dump_json(), markdown(table), sep="\n\n")
    print(f"\nThe first choice is {medians[0] / min(medians) - 1:.1%} slower than the fastest measured layout.")
    best_tp = min(median for estimate, median in zip(estimates, medians, strict=True) if estimate.layout.tp > 1)
    print(f"The best layout with tp is {best_tp / min(medians) - 1:.0%} slower than the fastest.")
    print(f"Step-time error: median {statistics.median(map(abs, errors)):.0%}, worst {max(map(abs, errors)):.0%}.")


def main():
    args = parse_arguments()
    prefer_cpu_without_gpu()
    cluster = calibrate("fp32", args.scale)
    with tempfile.TemporaryDirectory(prefix="ds_tp-") as folder:
        config = on_first_rank("Writing the data", lambda: make_config(args, Path(folder)))
        estimates = best_of_each_grid(plan(Workload.of(config), cluster, dist.get_world_size()))
        configs = [
            estimate.layout.applied_to(config).updated({"train.output_dir": f"{config.train.output_dir}/{index}"})
            for index, estimate in enumerate(estimates)
        ]
        times = measure(configs, args.rounds)
    if dist.get_rank() == 0:
        report(cluster, estimates, times)


if __name__ == "__main__":
    run_rank(main)
