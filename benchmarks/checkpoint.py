"""Saving and loading SmolLM2-135M with its AdamW state: the time, and a rank's extra memory while it saves."""

import os
import tempfile
import time
from pathlib import Path

import psutil
import torch

import ds_tp
from benchmarks import memory
from tests.support.ranks import run_ranks
from tests.support.tiny import context_for

CASES = {"tp 2": ({"tp": 2}, 0), "dp 2, ZeRO-3": ({"dp": 2}, 3)}


def measure(layout, zero, folder):
    context = context_for(layout)
    model, weights = ds_tp.open_model("HuggingFaceTB/SmolLM2-135M")
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": zero}}
    engine = ds_tp.initialize(ds_tp.parallelize(model, context), context, settings, weights=weights)
    ds_tp.train_step(engine, {"input_ids": torch.arange(32)[None]})
    torch.distributed.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    ds_tp.save_checkpoint(engine, folder)
    saved, extra = time.perf_counter(), memory.peak_bytes() - before
    ds_tp.load_checkpoint(engine, folder)
    share = sum(file.stat().st_size for file in folder.glob(f"*-{context.rank:05d}-*"))
    return saved - start, time.perf_counter() - saved, extra, share


def main():
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    print(
        "| layout | save, s | load, s | extra memory while saving, MB | the rank's share, MB |\n|---|--:|--:|--:|--:|"
    )
    for name, (layout, zero) in CASES.items():
        with tempfile.TemporaryDirectory() as root:
            save, load, extra, share = zip(
                *run_ranks(2, measure, layout, zero, Path(root) / "saved", timeout=900), strict=True
            )
        print(
            f"| {name} | {max(save):.1f} | {max(load):.1f} | {max(extra) / 1e6:.0f} | {min(share) / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
