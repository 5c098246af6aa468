"""LoRA of rank 16 against full fine-tuning, in the same layout: speed, activations, and the size of a checkpoint."""

import argparse
import os
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

import ds_tp
from benchmarks import memory
from benchmarks.workloads import WORKLOADS
from tests.support.ranks import run_ranks

LAYOUTS = {"tp 2 reduce_scatter": {"tp": 2, "tp_mode": "reduce_scatter"}, "tp 2 all_reduce": {"tp": 2}}
# peft takes no dropout for experts.
CASES = [*product(["wide"], LAYOUTS, (0.0, 0.05)), ("qwen3_moe", "tp 2 reduce_scatter", 0.0)]
MB = 1e6


def measure(configs, rounds):
    """For each config, the bytes that autograd saves and those that are allocated. Then each round's speed-up."""
    trainers = [ds_tp.Trainer(config) for config in configs]
    saved = [trainer.train_step()["memory/activation_bytes"] for trainer in trainers]  # these two steps also warm up
    held = [memory.held_for_backward(trainer.train_step) for trainer in trainers]
    seconds = [[each.train_step()["step_seconds"] for each in trainers] for _ in range(rounds)]
    for trainer in trainers:
        ds_tp.save_checkpoint(trainer.engine, Path(trainer.config.train.output_dir, "saved"))
    return saved, held, [full / lora for full, lora in seconds]


def checkpoint_bytes(config):
    return sum(file.stat().st_size for file in Path(config.train.output_dir, "saved").iterdir())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="of timed steps; 0 measures only bytes")
    rounds = parser.parse_args().rounds
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    print(
        "| model | layout | dropout | saved, MB: LoRA / full | allocated, MB | checkpoint | speed-up: median (range) |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for model, layout, dropout in CASES:
        with tempfile.TemporaryDirectory() as root:
            folder = WORKLOADS[model].save(Path(root))
            full, lora = (WORKLOADS[model].config(folder, run, LAYOUTS[layout]) for run in ("full", "lora"))
            lora = lora.updated({"model.lora": {"r": 16, "lora_dropout": dropout}})
            *sizes, ratios = run_ranks(2, measure, [full, lora], rounds, timeout=900)[0]
            share = checkpoint_bytes(lora) / checkpoint_bytes(full)
        saved, held = (f"{ours / MB:.1f} / {base / MB:.1f} = {ours / base:.2f}" for base, ours in sizes)
        speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""
        print(f"| {model} | {layout} | {dropout} | {saved} | {held} | {share:.1%} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
