"""The layouts of a job that fit on a cluster, best first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ds_tp.errors import UserError
from ds_tp.planner.activations import attention_output_bytes
from ds_tp.planner.cluster import Budget, Cluster
from ds_tp.planner.job import Layout, Pins, Workload
from ds_tp.planner.layouts import layout_series, no_layout, offload_tiers
from ds_tp.planner.memory import Memory, memory
from ds_tp.planner.shortage import no_room
from ds_tp.planner.timing import StepTimer
from ds_tp.sharding.splits import SHARE_OF_HEADROOM

TIE = 1.05  # no estimate tells apart two times within this ratio
_AMPLE_HEADROOM = 0.5  # of the usable memory; more is worth no time


class Estimate(NamedTuple):
    layout: Layout
    memory: Memory
    seconds: float
    kept: float  # the fraction of recomputed layers that keep their attention's output


def plan(job: Workload, cluster: Cluster, gpus: int, pins: Pins | None = None) -> list[Estimate]:
    """The layouts that fit in memory: the choice, and then the others by time. Raises `UserError` if there is none.

    Each offload is searched only if nothing fits without it.
    """
    pins = pins or {}
    if job.dtype not in cluster.flops:
        raise UserError(f"The {job.dtype} speed of {cluster.name} is not known. Calibrate with it, or give --tflops.")
    if gpus > cluster.gpus_per_node and cluster.between is None:
        raise UserError(
            f"{gpus} ranks need several nodes of {cluster.gpus_per_node}, and the link between nodes is not known. "
            "Calibrate on two nodes, or give --bandwidth-between."
        )
    if not any(layout_series(job, gpus, pins)):
        raise UserError(no_layout(job, gpus, pins))
    budget = cluster.budget(gpus)
    job = replace(job, compiles=False) if budget.is_cpu else job
    for tier in offload_tiers(job, pins, may_offload=bool(budget.host)):
        if fitting := [found for each in tier for found in _fitting(job, gpus, each, budget)]:
            break
    else:
        raise UserError(no_room(job, cluster, gpus, pins))
    timer, estimates = StepTimer(job, cluster, gpus), []
    for layout, need in fitting:
        kept = _kept(job, layout, need, budget)
        estimates.append(Estimate(layout, need, timer.seconds(layout, kept), kept))
    return _choice_first(estimates, budget)


def _fitting(job: Workload, gpus: int, pins: Pins, budget: Budget) -> Iterator[tuple[Layout, Memory]]:
    """Yield the layouts that fit, with recomputation only where it is needed.

    Once a micro-batch does not fit, the larger ones are skipped. The largest is always tried: a step of one
    micro-batch needs no fp32 accumulator.
    """
    may_recompute = "recompute" not in pins and job.model.kinds
    for series in layout_series(job, gpus, pins):
        is_full = False
        for layout in series:
            if is_full and layout.accumulation > 1:
                continue
            need = memory(job, layout)
            if not budget.holds(need) and may_recompute and not layout.recompute:
                need = memory(job, layout := layout._replace(recompute=True))
            if not (is_full := not budget.holds(need)):
                yield layout, need


def _kept(job: Workload, layout: Layout, need: Memory, budget: Budget) -> float:
    if not (layout.recompute and (outputs := attention_output_bytes(job, layout))):
        return 0
    is_on_host = layout.activation_offload and not budget.is_cpu
    spare = max(0, (budget.host or 0) - need.host) if is_on_host else budget.device - budget.on_device(need)
    return min(1, SHARE_OF_HEADROOM * spare / outputs)


def _choice_first(estimates: list[Estimate], budget: Budget) -> list[Estimate]:
    """Sort by time. Of the layouts that tie with the fastest, the one with the most headroom then goes first."""
    estimates = sorted(estimates, key=lambda estimate: (estimate.seconds, estimate.memory.total))
    tied = (estimate for estimate in estimates if estimate.seconds <= TIE * estimates[0].seconds)
    choice = min(tied, key=lambda estimate: max(estimate.memory.total, (1 - _AMPLE_HEADROOM) * budget.device))
    return [choice, *(estimate for estimate in estimates if estimate is not choice)]
