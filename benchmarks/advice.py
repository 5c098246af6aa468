"""Each kind of advice on a run built to need it: what the run says, and what following it wins."""

import argparse
import ctypes
import json
import os
import shlex
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

import numpy as np

import ds_tp
from benchmarks.workloads import WORKLOADS
from ds_tp.comm.control import on_every_rank
from ds_tp.data import Dataset
from ds_tp.report import read_run
from ds_tp.report.analysis.advice import advise
from ds_tp.report.analysis.comparison import Ratio
from ds_tp.report.analysis.tables import TIME_PARTS
from tests.support.namespaces import INTERFACE, two_hosts
from tests.support.ranks import run_ranks

STEPS, ROUNDS = 9, 7
SMALL = WORKLOADS["wide"]._replace(layers=2, vocab=256, length=256, rows=4)
NARROW = SMALL._replace(hidden=64, mlp=64, length=4096, rows=2)
GRID, ROUTED = {"tp": 2, "cp": 2}, SMALL._replace(model_type="qwen3_moe")
MICRO_BATCH, ACCUMULATION = "deepspeed.train_micro_batch_size_per_gpu", "deepspeed.gradient_accumulation_steps"
SLOW_RANK, LINK_RATE = 2, "200mbit"


class Case(NamedTuple):
    workload: object
    layout: dict
    changes: dict | None = None
    row_lengths: tuple[int, ...] = ()  # of documents, in turn; without them, a sample is one document


HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 32, "hidden_size": 96}
CASES = {
    "healthy": Case(SMALL, GRID),
    "device": Case(SMALL, GRID),
    "data": Case(SMALL, GRID),
    "link": Case(SMALL._replace(rows=8), GRID),
    "padding": Case(SMALL, {"tp": 2}, {"data.pack": False}, (14,)),
    "heads": Case(NARROW._replace(rows=1), {"tp": 2}, {"model.init": "random", "model.overrides": HEADS}),
    "stage": Case(SMALL._replace(layers=3, length=128, rows=16), {"pp": 2}),
    # With one sample for each rank, dealing can do nothing. With two, it leaves nothing to advise.
    "documents": Case(NARROW, {"dp": 2}, row_lengths=(4096, *[256] * 16)),
    "dealt": Case(NARROW._replace(rows=4), {"dp": 2}, row_lengths=(4096, 4096, *[256] * 32)),
    "experts": Case(ROUTED._replace(rows=16), {"dp": 2, "ep": 2}),
    "bubble": Case(SMALL._replace(rows=8), {"pp": 2}, {MICRO_BATCH: 8, ACCUMULATION: 1}),
}


def slow_down(model):
    """As a throttled device would be: its MLPs rest for a multiple of their own time."""
    started = []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: started.append(time.thread_time()))
        layer.mlp.register_forward_hook(lambda *_: time.sleep(12 * (time.thread_time() - started.pop())))


def read_slowly(folder):
    """As from a distant disk, for the files in `folder` alone."""
    read = Dataset.read

    def slow_read(dataset, *arguments, **options):
        time.sleep(1.5 * (Path(dataset.corpora[0].tokens.path).parent == folder))
        return read(dataset, *arguments, **options)

    Dataset.read = slow_read


def route_to_the_first_experts(model):
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: (*output[:-1], output[-1] % 8))


def move_to(host, first):
    with Path("/run/netns", host.namespace).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(MASTER_ADDR=first.address, GLOO_SOCKET_IFNAME=INTERFACE)


def build(kind, config):
    trainer = ds_tp.Trainer(config)
    if kind == "experts":
        route_to_the_first_experts(trainer.model)
    return trainer


def followed(advice, folder):
    words = [word for word in shlex.split(" ".join(advice.overrides)) if not word.startswith("--")]
    return ds_tp.Config.from_file(folder / "run" / "config.json", [*words, f"train.output_dir={folder / 'advised'}"])


def measure(kind, config, folder, hosts):
    rank = int(os.environ["RANK"])
    if hosts:
        move_to(hosts[rank // 2], hosts[0])
    if kind == "data":
        read_slowly(folder)
    before = build(kind, config)
    if kind == "device" and rank == SLOW_RANK:
        slow_down(before.model)
    before.train(save=False)
    on_every_rank("Waiting for the log", lambda: None)
    run = read_run(folder / "run")
    gap = np.abs(sum(map(run.steady, TIME_PARTS)) / run.steady("step_seconds") - 1).max()
    if not (found := advise(run)):
        return found, gap, None
    advised = followed(found[0], folder)
    with ExitStack() as stack:
        if advised.data.path != config.data.path and rank == 0:
            stack.callback(os.remove, shutil.copy(config.data.path, advised.data.path))
        on_every_rank("Waiting for the copy", lambda: None)
        trainers = before, build(kind, advised)
        speeds = [[step_speed(trainer, 1 + (kind == "data")) for trainer in trainers] for _ in range(ROUNDS)]
    return found, gap, Ratio.of(np.array([after / first for first, after in speeds]))


def step_speed(trainer, steps):
    """Of the last step. Slow data takes two, since a trainer reads ahead while the other one has its turn."""
    return [trainer.train_step() for _ in range(steps)][-1]["real_tokens_per_second"]


def config_of(case, folder):
    config = case.workload.config(case.workload.save(folder), "run", case.layout)
    changes = {"train.steps": STEPS, "data.path": (folder / "tokens.npy").rename(folder / f"{folder.name}.npy")}
    if case.row_lengths:
        changes["data.path"] = folder / "rows.jsonl"
        tokens = np.random.default_rng(0).integers(1, case.workload.vocab, (50, max(case.row_lengths))).tolist()
        rows = (json.dumps({"input_ids": own[:length]}) for own in tokens for length in case.row_lengths)
        changes["data.path"].write_text("\n".join(rows))
    return config.updated(changes | (case.changes or {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="link needs root and iproute2")
    lines = ["| built for | advice | foreseen speed-up | measured | parts miss the step by |", "|---|---|--:|--:|--:|"]
    for kind in parser.parse_args().case or CASES:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            hosts = stack.enter_context(two_hosts(LINK_RATE)) if kind == "link" else None
            config = config_of(CASES[kind], folder)
            ranks = config.parallelism.world_size
            found, gap, gain = run_ranks(ranks, measure, kind, config, folder, hosts, timeout=900)[0]
            step = read_run(folder / "run").mean("step_seconds")
        foreseen = f"{step / (step - found[0].seconds):.2f}" if found else ""
        lines.append(f"| {kind} | {', '.join(each.kind for each in found)} | {foreseen} | {gain or ''} | {gap:.1%} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
