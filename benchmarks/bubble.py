"""DualPipeV against 1F1B: the share of a step for which a rank waits on the pipeline.

With more ranks than cores, waiting for a core would pass for the bubble. So a `paced` layer is tiny, and sleeps as long
as a device of its own would work.
"""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import ds_tp
from benchmarks.workloads import WORKLOADS
from ds_tp.models.stage import stage_of
from tests.support.ranks import run_ranks

ROUNDS = 5
FORWARD_SECONDS = 0.02  # of a paced layer; its backward takes twice that
REAL = WORKLOADS["wide"]._replace(layers=8, vocab=256, length=256)
PACED = REAL._replace(hidden=16, mlp=16, vocab=8, length=16)  # with a larger head, the stages would get unequal layers
# The layers, pp, and the micro-batches.
CASES = [("real", 2, 4), ("real", 2, 16), ("paced", 2, 4), ("paced", 4, 8), ("paced", 4, 32)]


def _pace(_mlp, _inputs, output):
    time.sleep(FORWARD_SECONDS)
    output.register_hook(lambda _: time.sleep(2 * FORWARD_SECONDS))


def measure(configs, is_paced):
    trainers = [ds_tp.Trainer(config) for config in configs]
    for stage in (stage_of(trainer.model) for trainer in trainers if is_paced):
        for index in stage.layers:
            stage.spec.layers[index].mlp.register_forward_hook(_pace)
    rounds = [[trainer.train_step() for trainer in trainers] for _ in range(1 + ROUNDS)][1:]
    return [
        [median(row[key] for row in rows) for key in ("pipeline/bubble", "step_seconds", "memory/activation_bytes")]
        for rows in zip(*rounds, strict=True)
    ]


def main():
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
    print("| layers | pp | micro-batches | idle, 1F1B | idle, DualPipeV | step time, ratio | activations, ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for kind, pp, micro_batches in CASES:
        workload = (PACED if kind == "paced" else REAL)._replace(rows=micro_batches)
        with tempfile.TemporaryDirectory() as root:
            folder = workload.save(Path(root))
            configs = [workload.config(folder, name, {"pp": pp, "pp_engine": name}) for name in ("1f1b", "dualpipev")]
            usual, v = run_ranks(pp, measure, configs, kind == "paced", timeout=900)[0]
        ratios = f"{v[1] / usual[1]:.2f} | {v[2] / usual[2]:.2f}"
        print(f"| {kind} | {pp} | {micro_batches} | {usual[0]:.1%} | {v[0]:.1%} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
