"""An image model at cp 2 against one rank: tokens per second, and the memory held for backward."""

import argparse
import os
import time
from functools import cache
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

import numpy as np

import ds_tp
from benchmarks import memory
from benchmarks.mixin import MIB, STEPS_PER_TURN, KeptRanks
from benchmarks.workloads import ADAMW, CLIP, WORKLOADS
from ds_tp.comm.host import tune_for_cpu
from tests.support.images import image_model, image_samples
from tests.support.ranks import Pool

ENTRIES = {"cp 2": 2, "one rank": 1}
# In a row of 2,048 tokens, these take half. Each token is four patches.
SHAPES = [(16, 20), (16, 16), (12, 20), (16, 12)]


@cache
def _this_rank():
    return {}


def start(cp, length):
    """Qwen3-VL, with the decoder of `wide` and a tower half as wide. Returns the first steps' losses."""
    tune_for_cpu()
    wide, context = WORKLOADS["wide"]._replace(length=length), ds_tp.ParallelContext(1, 1, 1, cp)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    tower = {"hidden_size": wide.hidden // 2, "intermediate_size": 2 * wide.hidden, "depth": 4, "num_heads": 4}
    text = wide.fields | {"head_dim": 64, "rope_parameters": rope}
    model = image_model("qwen3_vl", text=text, vision=tower | {"out_hidden_size": wide.hidden})
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIP, "zero_optimization": {"stage": cp - 1}}
    config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    engine = ds_tp.initialize(ds_tp.parallelize(model, context, images=True), context, config)
    shapes = [[max(int(side * (length / 2048) ** 0.5), 1) for side in shape] for shape in SHAPES]
    samples = image_samples("qwen3_vl", [[shapes]], length)
    _this_rank()["step"] = step = lambda: float(ds_tp.train_step(engine, samples).loss)
    return [step(), step()]


def step_seconds():
    marks = [time.perf_counter()]
    for _ in range(STEPS_PER_TURN):
        _this_rank()["step"]()
        marks.append(time.perf_counter())
    return np.diff(marks)


def held_bytes():
    return memory.held_for_backward(_this_rank()["step"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="the tokens in the row; the images grow with it")
    parser.add_argument("--rounds", type=int, default=7, help="the turns that each entry takes; 0 measures only bytes")
    args = parser.parse_args()
    pools, seconds = {name: Pool(KeptRanks) for name in ENTRIES}, {name: [] for name in ENTRIES}

    def ask(name, *task):
        return pools[name].run(ENTRIES[name], *task, timeout=900)

    try:
        losses = [ask(name, start, cp, args.length)[0] for name, cp in ENTRIES.items()]
        for turn in range(args.rounds):
            for name in ENTRIES if turn % 2 else reversed(ENTRIES):
                seconds[name].append(median(np.max(ask(name, step_seconds), axis=0)))
        held = {name: max(ask(name, held_bytes)) for name in ENTRIES}
    finally:
        for pool in pools.values():
            pool.close()
    print("| layout | tokens/s | held per rank, MiB |\n|---|--:|--:|")
    for name in ENTRIES:
        speed = f"{args.length / median(seconds[name]):.0f}" if args.rounds else ""
        print(f"| {name} | {speed} | {held[name] / MIB:.0f} |")
    ratios = np.divide(*reversed(seconds.values()))
    speed = f"{median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})" if args.rounds else ""
    print(f"| ratio | {speed} | {np.divide(*held.values()):.2f} |")
    if not np.allclose(*losses, rtol=1e-4):
        raise SystemExit(f"The losses differ, so the entries did not do the same work: {losses}")


if __name__ == "__main__":
    main()
