"""Saving and loading SmolLM2-135M with its AdamW state: a blocking save, and the pause for one in the background."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil
import torch

import ds_tp
from benchmarks import memory
from ds_tp.checkpoint.background import BackgroundWriter
from ds_tp.checkpoint.saving import Draft
from ds_tp.engine.backend import Backend
from tests.support.ranks import run_ranks
from tests.support.tiny import context_for

CASES = {"tp 2": ({"tp": 2}, 0), "dp 2, ZeRO-3": ({"dp": 2}, 3)}


def pause_for_a_save(writer, engine, folder):
    torch.distributed.barrier()
    start, draft = time.perf_counter(), Draft(Backend(engine), folder, {})
    assert writer.has_room_for(draft)
    written = writer.start(draft, list)
    pause = time.perf_counter() - start
    written.result()
    if torch.distributed.get_rank() == 0:
        shutil.rmtree(folder)
    return pause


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
    loaded = time.perf_counter()
    share = sum(file.stat().st_size for file in folder.glob(f"*-{context.rank:05d}-*"))
    writer = BackgroundWriter()
    first, later = (pause_for_a_save(writer, engine, folder.with_name(name)) for name in ("first", "later"))
    return saved - start, first, later, loaded - saved, extra, share


def main():
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    columns = "blocking save, s", "first pause, s", "later pause, s", "load, s", "extra memory while blocking, MB"
    print(f"| layout | {' | '.join(columns)} | the rank's share, MB |\n|---|{'--:|' * 6}")
    for name, (layout, zero) in CASES.items():
        with tempfile.TemporaryDirectory() as root:
            results = run_ranks(2, measure, layout, zero, Path(root) / "saved", timeout=900)
        save, first, later, load, extra, share = zip(*results, strict=True)
        pauses = " | ".join(f"{max(pause):.2f} ({max(pause) / max(save):.2f}x)" for pause in (first, later))
        sizes = f"{max(extra) / 1e6:.0f} | {min(share) / 1e6:.0f}"
        print(f"| {name} | {max(save):.1f} | {pauses} | {max(load):.1f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
