"""Launches, waits, traffic and peak memory of one micro-batch over the stub driver, ours and stock transformers'."""

import argparse
import re

from tests.support.stub import counting
from tests.support.stub.jobs import JOBS

COLUMNS = ("launches", "waits", "NCCL calls", "exposed all-to-alls", "unfused GB", "fp32 TFLOP", "peak GiB")
UNITS = (1, 1, 1, 1, 1e9, 1e12, 2**30)


def describe(job):
    layout = " x ".join(f"{axis} {size}" for axis, size in job.layout.items()) or "one rank"
    return f"{job.length:,} tokens, {job.documents} document{'s' * (job.documents > 1)}, {layout}"


def figures_of(count, job):
    if job.model["model_type"] == "qwen3_5_text":  # its layers differ, and repeat after four
        return {"four layers": count(job, 4)}
    return counting.by_part(count, job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="count the jobs whose names match")
    parser.add_argument("--no-stock", action="store_true", help="leave stock transformers out")
    args = parser.parse_args()
    counting.prepare()
    contestants = {"ds_tp": counting.count_ours} | ({} if args.no_stock else {"stock": counting.count_stock})
    print("These are counts over a stub driver, not times. Stock transformers has the whole job on one GPU.")
    for name, job in JOBS.items():
        if re.search(args.only, name):
            print(f"\n{name}: {describe(job)}\n\n| | | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
            for contestant, count in contestants.items():
                for part, figures in figures_of(count, job).items():
                    cells = (f"{round(value / unit, 1) or 0:,g}" for value, unit in zip(figures, UNITS, strict=True))
                    print(f"| {contestant} | {part} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
