"""Runs cases on real ranks within a time limit, goes on past a failure, and keeps a log of each."""

import argparse
import importlib.metadata
import multiprocessing
import os
import re
import sys
import time
import traceback
from pathlib import Path

import torch

from tests.support.ranks import Pool, Ranks

TOTAL_SECONDS = 450
CASE_SECONDS = 150


class GpuRanks(Ranks):
    start_method = multiprocessing.get_context("spawn")  # CUDA does not survive a fork

    def rest(self):
        return True


def parser_of(description, folder):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, help=f"for the logs; default: a new folder in {folder}")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the limit for all cases together")
    parser.add_argument("--tiny", action="store_true", help="sizes that the stub driver can take")
    parser.set_defaults(folder=Path(folder))
    return parser


class Runner:
    def __init__(self, args):
        if not torch.cuda.is_available():
            sys.exit(f"FAILED: torch {torch.__version__} sees no GPU, so nothing was run.")
        self.folder = (args.out or args.folder / time.strftime("%Y%m%d-%H%M%S")).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.passed, self.failed = [], []
        self._args, self._deadline = args, time.monotonic() + args.seconds
        self._pool = Pool(GpuRanks)
        os.environ.update(DS_ACCELERATOR="cuda", CUBLAS_WORKSPACE_CONFIG=":4096:8")
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        self.say(_machine())

    def say(self, text):
        print(text, flush=True)
        with (self.folder / "summary.txt").open("a", encoding="utf-8") as summary:
            print(text, file=summary)

    def run(self, name, world_size, function, *arguments, fresh=False):
        """Rank 0's result of `function(its own folder, *arguments)`, or None if the case failed or was not chosen."""
        if not re.search(self._args.only, name):
            return None
        folder, start = self.folder / re.sub(r"\W+", "-", name), time.monotonic()
        folder.mkdir(exist_ok=True)
        try:
            assert start < self._deadline, "not run: the time is up"
            if fresh:
                self._pool.close()
            patience = min(CASE_SECONDS, self._deadline - start)
            result = self._pool.run(world_size, _run_case, folder, function, arguments, timeout=patience)[0]
        except Exception as error:  # also a rank that died, or that never finished
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
            self.failed.append(name)
            self.say(f"FAILED  {name}: {(str(error).strip() or 'a rank died').splitlines()[-1][:200]}")
            return None
        self.passed.append(name)
        self.say(f"passed  {name} ({time.monotonic() - start:.0f} s)")
        return result

    def finish(self):
        """The exit status."""
        self._pool.close()
        self.say(f"\n{len(self.passed)} passed, {len(self.failed)} failed. The logs are in {self.folder}")
        return int(bool(self.failed or not self.passed))


def _run_case(folder, function, arguments):
    with (folder / f"rank-{os.environ['RANK']}.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        os.environ["DS_TP_SHARE_GPUS"] = "1"
    torch._dynamo.config.recompile_limit = 64  # one process meets many layouts here
    try:
        return function(folder, *arguments)
    finally:
        sys.stdout.flush()


def _machine():
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "deepspeed", "transformers")
    )
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{cards}. {versions}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}\n"
