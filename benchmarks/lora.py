"""LoRA of rank 16 against full fine-tuning, in the same layout: speed, and the size of a checkpoint."""

import os
import tempfile
from pathlib import Path
from statistics import median

import ds_tp
from benchmarks.workloads import WORKLOADS
from tests.support.ranks import run_ranks

ROUNDS, WARM_UP_STEPS = 15, 2
LAYOUTS = {"tp 2 reduce_scatter": {"tp": 2, "tp_mode": "reduce_scatter"}, "tp 2 all_reduce": {"tp": 2}}


def measure(configs):
    trainers = [ds_tp.Trainer(config) for config in configs]
    rounds = [[each.train_step()["step_seconds"] for each in trainers] for _ in range(WARM_UP_STEPS + ROUNDS)]
    for trainer in trainers:
        ds_tp.save_checkpoint(trainer.engine, Path(trainer.config.train.output_dir, "saved"))
    return [full / lora for full, lora in rounds[WARM_UP_STEPS:]]


def checkpoint_bytes(config):
    return sum(file.stat().st_size for file in Path(config.train.output_dir, "saved").iterdir())


def main():
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    print("| layout | LoRA's speed-up: median (range) | its checkpoint, as a share |\n|---|--:|--:|")
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as root:
            folder = WORKLOADS["wide"].save(Path(root))
            full, lora = (WORKLOADS["wide"].config(folder, run, layout) for run in ("full", "lora"))
            lora = lora.updated({"model.lora": {"r": 16}})
            ratios = run_ranks(2, measure, [full, lora], timeout=900)[0]
            share = checkpoint_bytes(lora) / checkpoint_bytes(full)
        print(f"| {name} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
