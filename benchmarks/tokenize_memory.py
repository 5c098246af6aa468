"""Time and peak memory of tokenising corpora of growing size, each in a process of its own.

python benchmarks/tokenize_memory.py --megabytes 100 1000
python benchmarks/tokenize_memory.py --megabytes 10 50 --tokenizer HuggingFaceTB/SmolLM2-135M --files .txt .jsonl
python benchmarks/tokenize_memory.py --exchanges 30 300 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from ds_tp.config import DataConfig
from ds_tp.data import BYTES, demo_text, load_tokenizer, open_dataset
from ds_tp.data.sources.textfile import zstd

ROW, TURN = 2000, 200  # characters
EXCHANGES = 15_000


def write_corpus(path: Path, megabytes: int) -> None:
    """Repeat the demo's text: as one document in a .txt file, or as rows. The size is before compression."""
    text, is_array = demo_text(), path.suffix == ".json"
    rows = [{"text": text[start : start + ROW]} for start in range(0, len(text), ROW)]
    if path.suffix != ".txt":
        text = "".join(json.dumps(row, indent=2) + ",\n" if is_array else json.dumps(row) + "\n" for row in rows)
    data = text.encode()
    with (zstd.open if path.suffix == ".zst" else open)(path, "wb") as file:
        file.write(b"[\n" * is_array)
        while file.tell() < megabytes * 10**6:
            file.write(data)
        file.write(json.dumps(rows[0]).encode() + b"]" if is_array else b"")


def write_chats(path: Path, exchanges: int) -> None:
    """The same turns, whatever the number of `exchanges` in a chat."""
    text, turns = demo_text(), []
    for number in range(2 * EXCHANGES):
        start = number * TURN % (len(text) - TURN)
        turns.append({"role": ("user", "assistant")[number % 2], "content": text[start : start + TURN]})
    chats = (turns[first : first + 2 * exchanges] for first in range(0, len(turns), 2 * exchanges))
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def measure(path: Path, tokenizer: str, vocab_size: int) -> str:
    """Open the corpus cold, then warm, and return the cells of a table row."""
    config = DataConfig(path=str(path), seq_len=2048, cache_dir=str(path.parent / "cache"))
    if tokenizer != BYTES:  # so that importing transformers is not timed
        load_tokenizer(tokenizer)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        dataset = open_dataset(config, tokenizer=tokenizer, vocab_size=vocab_size, progress=False)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{dataset.tokens:,} | {peak / 10**6:.0f} MB | {seconds[0]:.1f} s | {seconds[1]:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default=BYTES)
    parser.add_argument("--vocab-size", type=int, default=2**16)
    parser.add_argument("--files", nargs="+", default=[".txt", ".jsonl", ".json", ".jsonl.zst"])
    parser.add_argument("--exchanges", type=int, nargs="+", help="chats of these lengths, in place of text")
    args = parser.parse_args()
    cases = [(suffix, size, "MB", write_corpus) for suffix in args.files for size in args.megabytes]
    if args.exchanges:
        cases = [(".jsonl", size, "exchanges per chat", write_chats) for size in args.exchanges]
    print("| File | Size | Tokens | Peak RSS | First open | Warm open |\n|---|---|---|---|---|---|")
    for suffix, size, unit, write in cases:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            write(path := Path(folder) / f"corpus{suffix}", size)
            cells = process.submit(measure, path, args.tokenizer, args.vocab_size).result()
        print(f"| `{suffix}` | {size} {unit} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
