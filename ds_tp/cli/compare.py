"""Run a few steps in both tp modes, or in listed layouts, and say which to pick."""

import argparse
import math
import uuid
from pathlib import Path
from typing import Any

import yaml

from ds_tp.cli import train
from ds_tp.config import Config, TensorParallelLinearMode
from ds_tp.config.arguments import config_from_arguments
from ds_tp.conventions import AXES, GRID_AXES
from ds_tp.engine.devices import runs_on_cpu
from ds_tp.errors import UserError
from ds_tp.outputs import check_empty, unused_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument(
        "--layout",
        action="append",
        default=[],
        metavar="KEY=VALUE,...",
        help="one layout to run, such as tp=2,tp_mode=reduce_scatter or cp=2,zero=1; repeat it. "
        "If it names any size, the sizes left out are 1",
    )
    parser.add_argument("--cp-modes", metavar="MODE,...", help="run each layout in these cp modes")
    parser.add_argument(
        "--steps", type=int, help="steps a run; the first is not timed. Default: 21, or 8 with restarts"
    )
    parser.add_argument(
        "--restarts",
        type=int,
        metavar="N",
        help="hold one variant in memory at a time, and start each N times. With 0, all stay alive and take steps in "
        "turn. Default: 6 on GPUs, 0 on a CPU",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder; default: <train.output_dir>-compare")


def run(args: argparse.Namespace) -> int:
    base = config_from_arguments(args.config, args)
    out = args.out or unused_path(Path(f"{Path(base.train.output_dir)}-compare"))
    check_empty(out)
    if (args.restarts or 0) < 0:
        raise UserError("--restarts cannot be below 0.")
    from ds_tp.report import compare_runs, cost_svg, write_report
    from ds_tp.report.analysis.comparison import LEAST_ROUNDS

    restarts = (0 if runs_on_cpu() else LEAST_ROUNDS) if args.restarts is None else args.restarts
    steps = (8 if restarts else 21) if args.steps is None else args.steps
    trials = plan_trials(base, args.layout, args.cp_modes, steps, out)
    from ds_tp.compare import take_turns, take_turns_by_restarting
    from ds_tp.training.preflight import preflight

    preflight(*trials)
    print(
        f"Training {len(trials)} variants in turn. Each one's output is in its logs/terminal.log, under {out}.\n",
        flush=True,
    )
    runs, rounds = take_turns_by_restarting(trials, restarts) if restarts else (take_turns(trials), None)
    comparison = compare_runs(runs, rounds)
    write_report(runs, out / "report.html", comparison)
    (out / "cost.svg").write_text(cost_svg(runs), encoding="utf-8")
    print(comparison.table(), comparison.advice, f"Report: {out / 'report.html'}", sep="\n\n")
    return 0


def plan_trials(base: Config, layouts: list[str], cp_modes: str | None, steps: int, out: Path) -> list[Config]:
    """Return one config for each variant. All see the same samples, so their losses must agree."""
    changes = [_parse_layout(layout) for layout in layouts] or [{}]
    if cp_modes:
        changes = [change | {"parallelism.cp_mode": mode} for change in changes for mode in cp_modes.split(",")]
    elif not layouts:
        if base.parallelism.tp == 1:
            raise UserError("tp is 1, so the tp modes do not differ. Give --tp, --layout or --cp-modes.")
        changes = [{"parallelism.tp_mode": mode} for mode in TensorParallelLinearMode]
    if len(changes) < 2 or steps < 2:
        raise UserError("A comparison needs at least two layouts and two steps.")
    base, group = base.resolved(), base.wandb.group or f"compare-{uuid.uuid4().hex[:6]}"
    shared = {"train.steps": steps, "train.resume": "never", "wandb.group": group}
    shared |= dict.fromkeys(("data.eval_path", "train.eval_every", "train.eval_samples", "train.profile_steps"))
    if base.precision == "fp16":  # a high scale would take all the steps to fall, and a skipped step updates nothing
        shared["deepspeed.fp16.initial_scale_power"] = 8
    trials = []
    for number, change in enumerate(changes, 1):
        trial = base.updated(shared | change | _batch_for(base, change) | _ulysses_for(base, change)).resolved()
        layout = trial.parallelism
        if cp_modes and layout.cp == 1:
            raise UserError("--cp-modes: cp is 1, so the modes do not differ. Give --cp.")
        parts = [f"{size}{getattr(layout, size)}" for size in AXES if getattr(layout, size) > 1]
        parts += [layout.tp_mode] * (layout.tp > 1) + [layout.cp_mode] * (layout.cp > 1)
        parts += [layout.pp_engine] * (layout.chunks_per_rank > 1)
        name = "-".join([str(number), *parts])
        trials.append(trial.updated({"train.output_dir": out / name, "wandb.name": name}))
    return trials


def _parse_layout(text: str) -> dict[str, Any]:
    change: dict[str, Any] = {}
    for setting in text.split(","):
        key, _, value = setting.strip().partition("=")
        if not value.replace("_", "").replace("-", "").isalnum():
            raise UserError(f"--layout {text!r}: write each setting as key=value, such as tp=2,cp=2,zero=1.")
        path = "deepspeed.zero_optimization.stage" if key == "zero" else f"parallelism.{key.replace('-', '_')}"
        change[path] = yaml.safe_load(value)
    sizes = dict.fromkeys((f"parallelism.{size}" for size in AXES), 1) | {"parallelism.pp_engine": None}
    return sizes | change if any(f"parallelism.{size}" in change for size in GRID_AXES) else change


def _batch_for(base: Config, change: dict[str, Any]) -> dict[str, Any]:
    """Keep the global batch, with micro-batches as close to the config's as this variant's dp allows."""
    dp = change.get("parallelism.dp", base.parallelism.dp)
    local_batch = base.batch_size // dp if isinstance(dp, int) and dp > 0 else 1
    return {
        "deepspeed.train_micro_batch_size_per_gpu": math.gcd(base.micro_batch_size, local_batch),
        "deepspeed.gradient_accumulation_steps": None,
    }


def _ulysses_for(base: Config, change: dict[str, Any]) -> dict[str, Any]:
    hybrid = str(change.get("parallelism.cp_mode", base.parallelism.cp_mode)).lower() == "hybrid"
    size = change.get("parallelism.ulysses_size", base.parallelism.ulysses_size or 2)
    return {"parallelism.ulysses_size": size if hybrid else None}
