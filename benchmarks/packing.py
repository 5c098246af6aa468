"""The cost and the padding of packing chats, and the time to choose a step's samples from many sources.

python -m benchmarks.packing --chats 100000 1000000 --sources 1500
"""

import argparse
import json
import math
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data import BYTES, Dataset, open_dataset
from ds_tp.data.sampling.packing import best_fit

SEQ_LEN, MEDIAN_CHAT, SPREAD = 2048, 330, 0.8  # the lengths are log-normal
LONG_CHATS = 2**14
OPEN_FILES, BATCHES, STEPS = 1024, (64, 1024), 50


def write_chats(path: Path, count: int) -> None:
    lengths = np.random.default_rng(0).lognormal(np.log(MEDIAN_CHAT), SPREAD, count).clip(20, SEQ_LEN).astype(int)
    with path.open("w") as file:
        for length in lengths:
            print(json.dumps({"prompt": "q" * (length // 3), "completion": "a" * (length - length // 3)}), file=file)


def measure_packing(path: Path) -> tuple[float, float, float, float]:
    """The CPU seconds of the first open and of packing alone, the peak RSS in MB, and the share of padding."""
    config = DataConfig(path=path, seq_len=SEQ_LEN, cache_dir=path.parent / "cache")
    start = time.process_time()
    dataset = open_dataset(config, tokenizer=BYTES, vocab_size=256, progress=False)
    opening, packings = time.process_time() - start, []
    for attempt in range(3):  # Under another fingerprint, the cache has no packing of these rows.
        start = time.process_time()
        Dataset([replace(corpus, fingerprint=str(attempt)) for corpus in dataset.corpora], config)
        packings.append(time.process_time() - start)
    # `ru_maxrss` would start from the parent's.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 10**6
    return opening, median(packings), peak, 1 - dataset.tokens / (len(dataset) * SEQ_LEN)


def fewest_samples(lengths: np.ndarray, seq_len: int) -> int:
    """Martello and Toth's lower bound. Each row over half a sample needs its own, and the others fill what is left."""
    gaps, short = seq_len - lengths[2 * lengths > seq_len], lengths[2 * lengths <= seq_len]
    excess = max(short[short >= least].sum() - gaps[gaps >= least].sum() for least in range(seq_len // 2 + 1))
    return len(gaps) + max(0, math.ceil(excess / seq_len))


def print_long_chats() -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(73, 323, LONG_CHATS) + rng.integers(100, 600, LONG_CHATS)  # a question and its answer
    parts = [(row, *bounds) for row, bounds in enumerate(pairwise([0, *lengths.cumsum().tolist()]))]
    print("\n| `seq_len` | Chats over half of it | Padding | Lower bound |\n|--:|--:|--:|--:|")
    for seq_len in (1024, 1536, 2048):
        counts = len(best_fit(parts, seq_len)), fewest_samples(lengths, seq_len)
        cells = (f"{1 - lengths.sum() / (count * seq_len):.2%}" for count in counts)
        print(f"| {seq_len:,} | {np.mean(2 * lengths > seq_len):.0%} | {' | '.join(cells)} |")


def measure_sources(folder: Path, count: int, weighted: bool) -> list[float]:
    """For each batch size, the median CPU milliseconds that choosing a step's samples takes."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    sources = [{"path": folder / f"{n}.jsonl", "weight": 1 + n % 7 if weighted else None} for n in range(count)]
    config = DataConfig(sources=sources, seq_len=SEQ_LEN, cache_dir=folder / "cache")
    dataset = open_dataset(config, tokenizer=BYTES, vocab_size=256, progress=False)

    def choose(step: int, batch: int) -> float:
        start = time.process_time()
        order = dataset.order(step * batch, batch, shuffle=True, seed=0)
        seconds = time.process_time() - start
        dataset.read(order[:8])
        return seconds

    return [1000 * median(choose(step, batch) for step in range(STEPS)) for batch in BATCHES]


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--sources", type=int, default=1500)
    args = parser.parse_args()
    print("| Chats | First open | Packing alone | Peak RSS | Padding |\n|--:|--:|--:|--:|--:|")
    first = None
    for count in args.chats:
        with tempfile.TemporaryDirectory() as folder:
            write_chats(path := Path(folder, "chats.jsonl"), count)
            *costs, padding = in_fresh_process(measure_packing, path)
        first = first or costs
        units = ("s", "s", "MB")
        cells = (
            f"{cost:.3g} {unit} ({cost / base:.2f}x)" for cost, base, unit in zip(costs, first, units, strict=True)
        )
        print(f"| {count:,} | {' | '.join(cells)} | {padding:.2%} |", flush=True)
    print_long_chats()
    print(f"\n| {args.sources:,} sources | {' | '.join(f'A step of {batch:,}' for batch in BATCHES)} |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for number in range(args.sources):
            write_chats(Path(folder, f"{number}.jsonl"), 5 + number % 100)
        for weighted in (True, False):
            times = in_fresh_process(measure_sources, Path(folder), args.sources, weighted)
            print(f"| {'with' if weighted else 'without'} weights | {' | '.join(f'{ms:.1f} ms' for ms in times)} |")


if __name__ == "__main__":
    main()
