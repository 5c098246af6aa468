"""How long `ds-tp plan` takes, from start to exit, for a 405B model on 16,384 GPUs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.plans import LLAMA_405B

RUNS = 7
COMMAND = [sys.executable, "-m", "ds_tp", "plan", "config.json", "--seq-len=8192", "--batch-size=2048", "--gpus=16384"]


def seconds(folder):
    start = time.perf_counter()
    subprocess.run(COMMAND, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_405B))
        times = [seconds(folder) for _ in range(RUNS)]
    print(f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f}) over {RUNS} runs")


if __name__ == "__main__":
    main()
