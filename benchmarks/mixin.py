"""`ParallelTrainerMixin` against `ds-tp train` for speed and memory, and against the stock Trainer for activations."""

import argparse
import os
import tempfile
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

import numpy as np
import torch
import transformers

import ds_tp
from benchmarks import memory
from benchmarks.workloads import ADAMW, CLIP, WORKLOADS
from tests.support.ranks import Pool, Ranks

TP = {"tp": 2, "tp_mode": "reduce_scatter"}
STEPS_PER_TURN = 3
MIB = 2**20


class ParallelTrainer(ds_tp.ParallelTrainerMixin, transformers.Trainer):
    pass


class KeptRanks(Ranks):
    def rest(self):
        """A pool would replace ranks that have grown large, and their engine with them."""
        super().rest()
        return True


class Stopwatch(transformers.TrainerCallback):
    """From the end of one step to the end of the next, so that loading and logging count."""

    def on_train_begin(self, *_, **__):
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.marks.append(time.perf_counter())


def own_trainer(workload, folder, layout):
    trainer = ds_tp.Trainer(workload.config(folder, "run", layout))

    def train(steps):
        marks, losses = [time.perf_counter()], []
        for _ in range(steps):
            losses.append(trainer.train_step()["loss"])
            marks.append(time.perf_counter())
        return marks, losses

    return train


def transformers_trainer(workload, folder, layout):
    """The stock one if there is no layout."""
    for name in () if layout else ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    transformers.logging.disable_progress_bar()
    args = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=workload.rows,
        learning_rate=ADAMW["lr"],
        weight_decay=ADAMW["weight_decay"],
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        train_sampling_strategy="sequential",
        logging_steps=1,
        max_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = torch.from_numpy(np.load(folder / "tokens.npy")).view(-1, workload.length)
    model, stopwatch = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), Stopwatch()
    kind, options = (
        (ParallelTrainer, {"parallelism": ds_tp.ParallelismConfig(**layout)}) if layout else (transformers.Trainer, {})
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = kind(model, args, train_dataset=samples, callbacks=[stopwatch], **options)
    trainer.remove_callback(transformers.PrinterCallback)

    def train(steps):
        args.max_steps = steps
        trainer.train()
        return stopwatch.marks, [row["loss"] for row in trainer.state.log_history if "loss" in row]

    return train


@cache
def _this_rank():
    return {}


def start(build, workload, folder, layout):
    """Returns the first steps' losses."""
    transformers.Trainer, torch.compile(abs)  # count these among everybody's imports
    _this_rank().update(after_imports=memory.peak_bytes(), train=build(WORKLOADS[workload], folder, layout))
    return _this_rank()["train"](2)[1]


def step_seconds():
    marks, _ = _this_rank()["train"](STEPS_PER_TURN + 1)
    return [end - begin for begin, end in pairwise(marks[1:])]


def held_and_peak():
    rank = _this_rank()
    return memory.held_for_backward(lambda: rank["train"](1)), memory.peak_bytes() - rank["after_imports"]


def compare(workload, entries, rounds):
    """The entries take turns. Ratios are the first one's over the second one's."""
    sizes = {name: ds_tp.ParallelismConfig(**layout).world_size for name, (_, layout) in entries.items()}
    pools, seconds = {name: Pool(KeptRanks) for name in entries}, {name: [] for name in entries}

    def ask(name, *task):
        return pools[name].run(sizes[name], *task, timeout=900)

    with tempfile.TemporaryDirectory() as temporary:
        folder = WORKLOADS[workload].save(Path(temporary))
        try:
            losses = [ask(name, start, build, workload, folder, layout)[0] for name, (build, layout) in entries.items()]
            for turn in range(rounds):
                for name in entries if turn % 2 else reversed(entries):
                    seconds[name].append(median(np.max(ask(name, step_seconds), axis=0)))
            sizes_in_bytes = {name: np.max(ask(name, held_and_peak), axis=0) for name in entries}
        finally:
            for pool in pools.values():
                pool.close()
    report(workload, seconds, sizes_in_bytes)
    if not np.allclose(*losses, rtol=1e-4):
        raise SystemExit(f"The losses differ, so the entries did not do the same work: {losses}")


def report(workload, seconds, sizes_in_bytes):
    tokens = WORKLOADS[workload].rows * WORKLOADS[workload].length
    print(f"\n{workload}\n\n| trainer | tokens/s | held per rank, MiB | peak per rank, MiB |\n|---|--:|--:|--:|")
    for name, (held, peak) in sizes_in_bytes.items():
        speed = f"{tokens / median(seconds[name]):.0f}" if seconds[name] else ""
        print(f"| {name} | {speed} | {held / MIB:.0f} | {peak / MIB:.0f} |")
    ratios = np.divide(*reversed(seconds.values()))
    speed = f"{median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})" if len(ratios) else ""
    print("| ratio | {} | {:.2f} | {:.2f} |".format(speed, *np.divide(*sizes_in_bytes.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=["wide", "long"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if "wide" in (args.workload or ["wide"]):
        compare(
            "wide", {"the mixin, tp 2": (transformers_trainer, TP), "ds-tp train, tp 2": (own_trainer, TP)}, args.rounds
        )
    if "long" in (args.workload or ["long"]):
        entries = {
            "the mixin, tp 2 x cp 2": (transformers_trainer, TP | {"cp": 2}),
            "Trainer": (transformers_trainer, {}),
        }
        compare("long", entries, rounds=0)


if __name__ == "__main__":
    main()
