"""How a rank's memory and attention work change with the layout and with the number of tokens."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import mean

import ds_tp
from benchmarks import memory
from benchmarks.workloads import WORKLOADS
from ds_tp.kernels.attention.masked import CpuFlash
from tests.support.ranks import run_ranks

LONG = WORKLOADS["long"]
RS = {"tp_mode": "reduce_scatter"}


def measure(config, warm_up):
    """Bytes held for backward, peak memory above the imports, and the CPU seconds in attention kernels."""
    idle, kernel_seconds = memory.peak_bytes(), []

    def timed(kernel):
        def call(*arguments):
            start = time.thread_time()
            result = kernel(*arguments)
            kernel_seconds.append(time.thread_time() - start)
            return result

        return call

    CpuFlash.forward, CpuFlash.backward = timed(CpuFlash.forward), timed(CpuFlash.backward)
    trainer = ds_tp.Trainer(config)
    for _ in range(warm_up):
        trainer.train_step()
    return memory.held_for_backward(trainer.train_step), memory.peak_bytes() - idle, sum(kernel_seconds)


def run(workload, layout, warm_up=1):
    with tempfile.TemporaryDirectory() as root:
        config = workload.config(workload.save(Path(root)), "run", layout)
        held, peak, seconds = zip(
            *run_ranks(config.parallelism.world_size, measure, config, warm_up, timeout=3600), strict=True
        )
    return max(held), max(peak), seconds


def by_layout():
    alone = run(LONG, {})[0]
    print(f"| layout | held, MiB | over 1/(tp x cp) |\n|---|--:|--:|\n| one rank | {alone / 2**20:.1f} | |")
    for tp, cp in ((2, 1), (1, 2), (4, 1), (2, 2), (1, 4), (4, 2), (2, 4)):
        held = run(LONG, {"tp": tp, "cp": cp, **RS})[0]
        print(f"| tp {tp} x cp {cp} | {held / 2**20:.1f} | {held * tp * cp / alone:.2f} |", flush=True)


def by_tokens():
    print("\n| tokens at cp 4 | held, MiB | peak, MiB | a rank's attention time over the mean |\n|--:|--:|--:|--:|")
    for length in (LONG.length, 10 * LONG.length):
        held, peak, seconds = run(LONG._replace(length=length), {"cp": 4}, warm_up=0)
        spread = f"{min(seconds) / mean(seconds):.3f} to {max(seconds) / mean(seconds):.3f}"
        print(f"| {length:,} | {held / 2**20:.1f} | {peak / 2**20:.0f} | {spread} |", flush=True)


def main():
    parts = {"layouts": by_layout, "tokens": by_tokens}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
