"""The time and the size of a report of long runs, which repeat the rows of a short real one."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from ds_tp.report.files import METRICS_FILE
from tests.support.ranks import run_ranks
from tests.support.tiny import read_metrics, train

TINY = WORKLOADS["wide"]._replace(hidden=64, mlp=64, vocab=256, length=64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    with tempfile.TemporaryDirectory() as temporary:
        root = TINY.save(Path(temporary))
        run_ranks(4, train, TINY.config(root, "0", {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}, zero=1))
        rows, folders = read_metrics(root / "0")[1:], [root / str(number) for number in range(args.runs)]
        with (root / "0" / METRICS_FILE).open("w") as file:
            steps = zip(range(1, args.steps + 1), cycle(rows))
            file.writelines(json.dumps(row | {"step": step}) + "\n" for step, row in steps)
        for folder in folders[1:]:
            shutil.copytree(folders[0], folder, copy_function=os.link)
        start, out = time.perf_counter(), root / "report.html"
        subprocess.run([sys.executable, "-m", "ds_tp", "report", *folders, "--out", out], check=True)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        sizes = f"{out.stat().st_size / 1e6:.1f} MB, with a peak of {peak:.1f} GB in memory"
        print(f"{args.runs} runs of {args.steps:,} steps and {len(rows[0])} keys: {seconds:.1f} s, {sizes}")


if __name__ == "__main__":
    main()
