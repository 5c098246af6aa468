"""The peak memory of whole steps over the stub driver, beside the planner's estimate for the same config."""

import argparse
import re

from ds_tp import Config
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.memory import memory
from ds_tp.planner.search import describe
from tests.support.plans import LLAMA_8B, QWEN3_5_35B_A3B, config_for
from tests.support.stub.peaks import measure

COLUMNS = ("planner", "allocated", "reserved", "between steps", "pinned on the host", "planner / allocated")
ZERO = "deepspeed.zero_optimization"


def job(model, seq_len, batch, zero, changes=None, **layout):
    config = config_for(model, seq_len, batch, tp_mode="reduce_scatter", **layout)
    return config.updated({f"{ZERO}.stage": zero, "deepspeed.train_micro_batch_size_per_gpu": 1} | (changes or {}))


JOBS = {
    "Qwen3.5-35B-A3B, 256k": job(QWEN3_5_35B_A3B, 262144, 4, 3, tp=2, cp=4, dp=2, recompute_layer=True),
    "Qwen3.5-35B-A3B, 256k, ep": job(QWEN3_5_35B_A3B, 262144, 2, 1, tp=4, cp=4, dp=1, ep=8, recompute_layer=True),
    "Llama-3-8B, 8k": job(LLAMA_8B, 8192, 4, 1, tp=4, dp=2),
    "Llama-3-8B, 8k, pp": job(LLAMA_8B, 8192, 8, 1, tp=2, pp=2, dp=2),
    "Llama-3-8B, 8k, LoRA": job(LLAMA_8B, 8192, 1, 0, {"model.lora.r": 16}, dp=1),
    "Llama-3-8B, 32k, offloaded": job(
        LLAMA_8B, 32768, 1, 3, {f"{ZERO}.offload_optimizer.device": "cpu"}, dp=1, recompute_layer=True
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="measure the jobs whose names match")
    parser.add_argument("configs", nargs="*", help="config files to measure in place of the named jobs")
    args = parser.parse_args()
    jobs = {path: Config.from_file(path) for path in args.configs} or JOBS
    print("These are GB on rank 0, for two steps over a stub driver.")
    print(f"\n| | layout | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
    for name, config in jobs.items():
        if re.search(args.only, name):
            layout, peaks = Layout.of(config), measure(config)
            estimate = memory(Workload.of(config), layout).total
            sizes = estimate, peaks.allocated, peaks.reserved, peaks.between_steps, peaks.pinned
            cells = *(f"{size / 1e9:.1f}" for size in sizes), f"{estimate / peaks.allocated:.2f}"
            print(f"| {name} | {describe(layout)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
