"""Formatting a plan as a table with notes."""

from collections.abc import Sequence

from ds_tp.conventions import AXES, GRID_AXES
from ds_tp.planner.cluster import UNCALIBRATED_RANGE, Cluster
from ds_tp.planner.job import Workload, describe
from ds_tp.planner.search import TIE, Estimate
from ds_tp.planner.traffic import traffic
from ds_tp.report import units
from ds_tp.report.analysis.tables import markdown


def summary(job: Workload, cluster: Cluster, gpus: int, estimates: Sequence[Estimate], top: int) -> str:
    axes = AXES if job.model.shares_experts else GRID_AXES
    rows = best_of_each_grid(estimates)
    offloads = any(row.memory.host for row in rows[:top])
    table = [["layout", "memory", "of it activations", *["on the host"] * offloads]]
    table[0] += [*(f"{axis} sent" for axis in axes), "step time"]
    tied = 0 if cluster.calibrated else _tied(rows)
    for place, (layout, memory, seconds, kept) in enumerate(rows[:top]):
        held = memory.total, memory.activations, *[memory.host] * offloads
        sizes = map(units.size, (*held, *traffic(job, layout, kept)[: len(axes)]))
        time = units.seconds(seconds) if cluster.calibrated else _range(seconds)
        table.append([describe(layout) + " (tied)" * (place < tied), *sizes, time])
    best = estimates[0].layout
    notes = "".join(f"{note}\n" for note in job.model.notes(best.tp, best.tp_mode))
    if estimates[0].seconds > min(estimate.seconds for estimate in estimates):
        notes += f"The first layout is within {TIE - 1:.0%} of the fastest one's time, and has more headroom.\n"
    if not cluster.calibrated:
        low, high = UNCALIBRATED_RANGE
        notes += (
            f"The cluster is not calibrated, so each time is a range: published runs took {low} to {high} times the "
            "estimate. --calibrate measures yours.\n"
        )
    if tied:
        notes += f"The first {tied:,} rows are tied: their estimates lie within the first one's range.\n"
    return (
        f"{units.count(job.shape.parameters)} parameters in {job.precision}, {job.batch:,} samples of {job.seq_len:,} "
        f"tokens a step, {gpus:,} ranks of {cluster.name} with {units.size(cluster.memory)} each.\n"
        f"{len(estimates):,} layouts fit. All figures are estimates, for one rank and one step.\n{notes}\n"
        f"{markdown(table)}"
    )


def _range(seconds: float) -> str:
    return " to ".join(units.seconds(factor * seconds) for factor in UNCALIBRATED_RANGE)


def _tied(rows: Sequence[Estimate]) -> int:
    """The number of rows within the first row's range of times, itself included, or 0 if it is the only one."""
    within = sum(row.seconds <= UNCALIBRATED_RANGE[1] * rows[0].seconds for row in rows)
    return within if within > 1 else 0


def best_of_each_grid(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Drop the layouts that differ from a better one only in micro-batch, recomputation or offload."""
    best: dict[object, Estimate] = {}
    for estimate in estimates:
        layout = estimate.layout
        best.setdefault(
            (layout.tp, layout.pp, layout.dp, layout.ep, layout.tp_mode, layout.ulysses, layout.zero), estimate
        )
    return list(best.values())
