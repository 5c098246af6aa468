"""The peak memory of whole steps over the stub driver, beside the planner's estimate for the same config."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from ds_tp import Config
from ds_tp.planner.cluster import PRESETS
from ds_tp.planner.job import Layout, Workload, describe
from ds_tp.planner.memory import memory
from ds_tp.planner.search import plan
from ds_tp.planner.shortage import longest_sequence
from tests.support.plans import GPT_OSS_120B, LLAMA_1B, LLAMA_8B, LLAMA_70B, QWEN3_5_35B_A3B, QWEN3_30B_A3B, config_for
from tests.support.stub.peaks import measure

COLUMNS = ("planner", "allocated", "reserved", "between steps", "pinned on the host", "planner / allocated")
ZERO, MICRO = "deepspeed.zero_optimization", "deepspeed.train_micro_batch_size_per_gpu"
OFFLOADED, LORA, NF4 = {f"{ZERO}.offload_optimizer.device": "cpu"}, {"model.lora.r": 16}, {"model.quantize": "nf4"}
FOUR_MILLION = Path(__file__).parents[1] / "configs/llama-8b-4m-tokens.yaml"


def job(model, seq_len, batch, zero, changes=None, **layout):
    config = config_for(model, seq_len, batch, tp_mode="reduce_scatter", **layout)
    return config.updated({f"{ZERO}.stage": zero, MICRO: 1} | (changes or {}))


JOBS = {
    "Llama-3.1-8B, 600k": job(LLAMA_8B, 600_000, 1, 3, OFFLOADED, dp=1, activation_offload=True),
    "Llama-3.1-8B, 4M": Config.from_file(FOUR_MILLION).updated({"model": {"overrides": LLAMA_8B}}),
    "gpt-oss-120b, MXFP4, LoRA, 8k": job(GPT_OSS_120B, 8192, 2, 1, LORA, dp=2, ep=2, recompute_layer=True),
    "Llama-70B, NF4, LoRA, 32k": job(LLAMA_70B, 32768, 1, 0, LORA | NF4, tp=2, dp=1, recompute_layer=True),
    "Qwen3.5-35B-A3B, 256k": job(QWEN3_5_35B_A3B, 262144, 4, 3, tp=2, cp=4, dp=2, recompute_layer=True),
    "Qwen3.5-35B-A3B, 256k, ep": job(QWEN3_5_35B_A3B, 262144, 2, 1, tp=4, cp=4, dp=1, ep=8, recompute_layer=True),
    "Qwen3-30B-A3B, 4k": job(QWEN3_30B_A3B, 4096, 32, 2, dp=16, ep=8),
    "Llama-3.1-8B, 8k": job(LLAMA_8B, 8192, 4, 1, tp=4, dp=2),
    "Llama-3.1-8B, 8k, pp": job(LLAMA_8B, 8192, 8, 1, tp=2, pp=2, dp=2),
    "Llama-3.1-8B, LoRA, 8k": job(LLAMA_8B, 8192, 1, 0, LORA, dp=1),
    "Llama-3.1-8B, 32k": job(LLAMA_8B, 32768, 1, 3, OFFLOADED, dp=1, recompute_layer=True),
    "Llama-3.2-1B, 4k": job(LLAMA_1B, 4096, 32, 2, {MICRO: 4}, dp=8),
}


def print_longest_sequences():
    too_long = Workload.of(config_for(LLAMA_8B, 2**24, 1))
    for gpus in (1, 8):
        length = longest_sequence(too_long, PRESETS["h100"], gpus, {})
        layout = plan(replace(too_long, seq_len=length), PRESETS["h100"], gpus)[0].layout
        print(f"By the planner, Llama-3.1-8B fits {length:,} tokens on {gpus} of the h100 preset: {describe(layout)}.")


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
    if not (args.configs or args.only):
        print_longest_sequences()


if __name__ == "__main__":
    main()
