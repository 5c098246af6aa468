"""Llama-3-8B's layers on one GPU, at 8,192 tokens in bf16: against stock transformers, and as one tp rank."""

import json
import sys

from benchmarks.gpu import measurements
from tests.gpu.runner import Runner, parser_of

SHARE = 4  # a quarter of the model fits one card with its optimizer state


def measure(runner, workload):
    cases = {name: (measurements.whole_engine, workload.part(SHARE), name) for name in ("ours", "stock", "plain")}
    cases |= {f"tp {tp}": (measurements.one_rank_of, workload, tp) for tp in (4, 8)}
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
    results = measure(runner, measurements.TINY if args.rehearse else measurements.LLAMA_3_8B)
    (runner.folder / "results.json").write_text(json.dumps(results, indent=2))
    runner.say("\n| | measured | goal on an H100 |\n|---|--:|--:|")
    for row in table(results):
        runner.say("| {} | {} | {} |".format(*row))
    if "ours" in results:
        runner.say(f"\nKernels: {results['ours']['kernels']}")
    losses = zip(*(figures["losses"] for figures in results.values() if "losses" in figures), strict=True)
    if not all(abs(loss / step[0] - 1) < 2e-2 for step in losses for loss in step):
        runner.failed.append("the same work")
        runner.say("FAILED  the losses differ, so the contestants did not do the same work")
    return runner.finish()


if __name__ == "__main__":
    sys.exit(main())
