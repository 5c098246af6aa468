"""Tables of what runs cost, with a label for each run. They read well on a terminal, and paste into Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ds_tp.conventions import AXES
from ds_tp.report import units
from ds_tp.report.run import Run
from ds_tp.report.settings import active_modes, cost_settings, settings_of, short_layout

TIME_PARTS = {
    "time/data": "waiting for data",
    "time/rollout": "rollouts",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
    "time/tp": "tp transfers",
    "time/cp": "cp transfers",
    "time/dp": "dp x cp transfers",
    "time/ep": "ep transfers",
    "time/late_peers": "waiting for a late rank",
    "time/bubble": "pipeline bubble",
}
MEMORY_PARTS = {
    "memory/weight_bytes": "weights",
    "memory/gradient_bytes": "gradients",
    "memory/optimizer_bytes": "optimizer state",
    "memory/activation_bytes": "activations",
}
PER_TOKENS = "per 1k tokens"
UNEQUAL_WORK = (
    "These runs differ in tokens per step, so costs are given for 1,000 tokens, and activations for 1,000 tokens "
    "of a micro-batch."
)
_MAX_EQUAL_RATIO = 1.05
_IN_THE_LAYOUT = [f"parallelism.{name}" for name in (*AXES, "tp_mode", "cp_mode", "pp_engine")]
_SHORT_NAMES = {
    "deepspeed.zero_optimization.stage": "zero",
    "deepspeed.train_batch_size": "batch",
    "deepspeed.train_micro_batch_size_per_gpu": "micro batch",
    "deepspeed.bf16.enabled": "bf16",
    "deepspeed.fp16.enabled": "fp16",
    "deepspeed.optimizer.type": "optimizer",
    "data.path": "data",
    "model.name_or_path": "model",
}
Table = Sequence[Sequence[str]]  # the header, then the rows


def describe_memory(held: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {units.size(held[key])}" for key, name in MEMORY_PARTS.items() if key in held)


class Scale(NamedTuple):
    """The factors that convert the costs of a step, and the memory of a micro-batch, to those of 1,000 tokens."""

    step: float = 1.0
    micro_batch: float = 1.0


def _tokens(runs: Sequence[Run]) -> list[float]:
    key = "real_tokens" if all(run.has("real_tokens") for run in runs) else "tokens"
    return [max(run.mean(key), 1) for run in runs]


def is_unequal(runs: Sequence[Run]) -> bool:
    """Whether the runs' tokens per step differ so much that their costs must be compared per token."""
    return max(tokens := _tokens(runs)) > _MAX_EQUAL_RATIO * min(tokens)


def scales_of(runs: Sequence[Run]) -> list[Scale]:
    if not is_unequal(runs):
        return [Scale()] * len(runs)
    return [Scale(1000 / step, 1000 / _micro_batch_tokens(run)) for step, run in zip(_tokens(runs), runs, strict=True)]


def _micro_batch_tokens(run: Run) -> float:
    engine = run.config["deepspeed"]
    return max(run.mean("tokens"), 1) * engine["train_micro_batch_size_per_gpu"] / engine["train_batch_size"]


def label_runs(runs: Sequence[Run]) -> list[str]:
    """Label each run by the settings that differ and affect cost, plus any others needed to tell the runs apart."""
    parallelisms = [run.config["parallelism"] for run in runs]
    layouts = [
        "an unrecorded layout" if run.is_unrecorded else short_layout(parallelism)
        for run, parallelism in zip(runs, parallelisms, strict=True)
    ]
    modes = [
        ["" if run.is_unrecorded else active_modes(run.config["parallelism"]).get(key, "") for run in runs]
        for key in ("tp_mode", "cp_mode")
    ]
    devices = [run.facts.device for run in runs]
    costs = [layouts, *modes, *_columns([cost_settings(run.config) for run in runs])]
    columns = [layouts, *modes] if len(runs) == 1 else [column for column in costs if len(set(column)) > 1]
    columns += [devices] * (len(set(devices) - {""}) > 1)
    columns += [[f"steps {run.steps[0]} to {run.steps[-1]}" * run.is_part for run in runs]]

    others = _columns([settings_of(run.config) for run in runs])
    for column in (*others, [run.path.name for run in runs], [str(run.path) for run in runs]):
        if len(set(zip(*columns, column, strict=True))) > len(set(zip(*columns, strict=True))):
            columns.append(column)
    labels = (", ".join(filter(None, parts)) for parts in zip(*columns, strict=True))
    return [label or layout for label, layout in zip(labels, layouts, strict=True)]


def _columns(settings: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Return a column for each key in which the runs differ, holding each run's `name=value`."""
    columns = []
    for key in dict.fromkeys(key for values in settings for key in values if key not in _IN_THE_LAYOUT):
        name = _SHORT_NAMES.get(key, key.rpartition(".")[2])
        column = [f"{name}={values[key]}" if key in values else "" for values in settings]
        # Ignore the options of an axis that only some runs have, since the layout already shows that difference.
        if len(set(filter(None, column) if key.startswith("parallelism.") else column)) > 1:
            columns.append(column)
    return columns


def markdown(table: Table) -> str:
    """Format a table, with its first column aligned left and the others right."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in table]
    first, *rest = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, figures, rest)] for name, *figures in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def step_parts(run: Run) -> Table:
    """Tabulate where the time of a mean step went."""
    step, parts = run.mean("step_seconds"), {name: run.mean(key) for key, name in TIME_PARTS.items()}
    rows = ([name, units.seconds(seconds), f"{seconds / step:.1%}"] for name, seconds in parts.items() if seconds)
    return [["part of a step", "time", "share"], *rows]


def axis_costs(run: Run) -> Table:
    """Tabulate the mean cost per step of each axis that sent anything."""
    table = [["axis", "sent", "calls", "time", "exposed", "share of step"]]
    for axis in (axis for axis in AXES if run.mean(f"comm/{axis}/bytes")):
        exposed = run.mean(f"comm/{axis}/exposed_seconds")
        table.append(
            [
                _axis_name(run, axis),
                units.size(run.mean(f"comm/{axis}/bytes")),
                units.number(run.mean(f"comm/{axis}/calls")),
                units.seconds(run.mean(f"comm/{axis}/seconds")),
                units.seconds(exposed),
                f"{exposed / run.mean('step_seconds'):.1%}",
            ]
        )
    return table


def _axis_name(run: Run, axis: str) -> str:
    layout = run.config["parallelism"]
    if axis != "dp":
        return f"{axis} {layout[axis]}"
    ranks = layout["dp"] * layout["cp"]
    return f"gradients over dp x cp {ranks}" if ranks > 1 else "the experts' gradients"


def run_costs(runs: Sequence[Run]) -> Table:
    """Tabulate each run's cost per step, or per 1,000 tokens if the runs' steps differ in size."""
    per = f" {PER_TOKENS}" if is_unequal(runs) else ""
    time = f"time{per}" if per else "step time"
    table = [["run", f"sent{per}", "calls a step" if per else "calls", f"exposed{per}", f"{time} (range)"]]
    table[0].append(f"activations{per}")
    for label, run, scale in zip(label_runs(runs), runs, scales_of(runs), strict=True):
        times = run.steady("step_seconds") * scale.step
        median, low, high = map(units.seconds, (run.median("step_seconds") * scale.step, times.min(), times.max()))
        table.append(
            [
                label,
                units.size(run.comm("bytes") * scale.step),
                units.number(run.comm("calls")),
                units.seconds(run.comm("exposed_seconds") * scale.step),
                f"{median} ({low} to {high})",
                units.size(run.mean("memory/activation_bytes") * scale.micro_batch),
            ]
        )
    return table
