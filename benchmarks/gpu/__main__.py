"""Llama-3-8B's and Qwen3-30B-A3B's layers on one GPU, at 8,192 tokens in bf16, against stock transformers."""

import json
import sys

from benchmarks.gpu import measurements
from tests.support.gpu_runner import Runner, parser_of

SHARE = 4  # a quarter of the model fits one card with its optimizer state
SHARE_OF_MIXTURE = 16


def measure(runner, workload, mixture):
    cases = {name: (measurements.whole_engine, workload.part(SHARE), name) for name in ("ours", "stock", "plain")}
    cases |= {f"tp {tp}": (measurements.one_rank_of, workload, tp) for tp in (4, 8)}
    for name in ("ours", "stock"):
        cases[f"experts, {name}"] = measurements.whole_engine, mixture.part(SHARE_OF_MIXTURE), name
    cases["transfers"] = (measurements.transfers,)
    results = {name: runner.run(name, 1, *case, fresh=True) for name, case in cases.items()}
    return {name: figures for name, figures in results.items() if figures}


def table(results):
    """What was measured, its figure, and the goal."""
    if ours := results.get("ours"):
        if stock := results.get("stock"):
            yield "tokens/s over stock", f"{ours['tokens_per_second'] / stock['tokens_per_second']:.2f}x", "1.25x"
            yield "activation memory over stock", f"{ours['held_bytes'] / stock['held_bytes']:.2f}x", "at most 0.6x"
        if plain := results.get("plain"):
            yield "tokens/s over plain kernels", f"{ours['tokens_per_second'] / plain['tokens_per_second']:.2f}x", ""
    if (ours := results.get("experts, ours")) and (stock := results.get("experts, stock")):
        yield "experts: tokens/s over stock", f"{ours['tokens_per_second'] / stock['tokens_per_second']:.2f}x", "1.2x"
        yield (
            "experts: activation memory over stock",
            f"{ours['held_bytes'] / stock['held_bytes']:.2f}x",
            "at most 0.7x",
        )
    for name in (name for name in ("ours", "tp 4", "tp 8") if name in results):
        mfu, tflops = results[name]["mfu"], results[name]["tflops"]
        yield f"MFU, {name}", f"{mfu:.1%}" if mfu else f"{tflops:.3g} TFLOP/s, of an unknown peak", "45%"
        if ratio := results[name].get("metered_over_bare"):
            low, high = results[name]["range"]
            yield f"the meter's cost, {name}", f"{ratio - 1:.1%} ({low - 1:.1%} to {high - 1:.1%})", "under 1%"
    for tp, count in results.get("transfers", {}).items():
        yield f"transfers of an MLP, tp {tp}", count, "at most 10"


def main(argv=None):
    args = parser_of(__doc__, "runs/bench-gpu").parse_args(argv)
    runner = Runner(args)
    tiny, real = (measurements.TINY, measurements.TINY_MIXTURE), (measurements.LLAMA_3_8B, measurements.QWEN3_30B_A3B)
    results = measure(runner, *(tiny if args.tiny else real))
    (runner.folder / "results.json").write_text(json.dumps(results, indent=2))
    runner.say("\n| | measured | goal on an H100 |\n|---|--:|--:|")
    for row in table(results):
        runner.say("| {} | {} | {} |".format(*row))
    if "ours" in results:
        runner.say(f"\nKernels: {results['ours']['kernels']}")
    contests = [("ours", "stock", "plain"), ("experts, ours", "experts, stock")]
    runs = ([results[name]["losses"] for name in names if name in results] for names in contests)
    if not all(abs(loss / step[0] - 1) < 2e-2 for run in runs for step in zip(*run, strict=True) for loss in step):
        runner.failed.append("the same work")
        runner.say("FAILED  the losses differ, so the contestants did not do the same work")
    return runner.finish()


if __name__ == "__main__":
    sys.exit(main())
