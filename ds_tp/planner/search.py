"""Every valid layout of a job on a cluster, fastest first, or the reason why there is none."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from ds_tp.config import TensorParallelLinearMode
from ds_tp.config.deepspeed.block import fewest_micro_batches, highest_zero_stage, settings_that_need_zero
from ds_tp.errors import UserError
from ds_tp.planner.cluster import Cluster
from ds_tp.planner.job import CHOICES, Layout, Pins, Workload
from ds_tp.planner.memory import Memory, memory
from ds_tp.planner.timing import StepTimer
from ds_tp.report import units
from ds_tp.sharding.shape import divisors, layout_errors

USABLE_MEMORY = 0.9  # the rest is for the runtime, the communication library and fragmentation
_MOST_TP_WITHOUT_HEADS = 8

_divisors = cache(divisors)


class Estimate(NamedTuple):
    layout: Layout
    memory: Memory
    seconds: float


def plan(job: Workload, cluster: Cluster, gpus: int, pins: Pins | None = None) -> list[Estimate]:
    """The layouts that fit in memory, fastest first. If there is none, a `UserError` says what is missing."""
    pins = pins or {}
    if job.dtype not in cluster.flops:
        raise UserError(f"The {job.dtype} speed of {cluster.name} is not known. Calibrate with it, or give --tflops.")
    if gpus > cluster.gpus_per_node and cluster.between is None:
        raise UserError(
            f"{gpus} ranks need several nodes of {cluster.gpus_per_node}, and the link between nodes is not known. "
            "Calibrate on two nodes, or give --bandwidth-between."
        )
    held = replace(job, offloads=()) if cluster.device == "cpu" else job  # there, offloading frees nothing
    usable = USABLE_MEMORY * cluster.memory
    needs = [need for series in layout_series(job, gpus, pins) for need in _until_full(held, series, usable, pins)]
    if not needs:
        raise UserError(no_layout(job, gpus, pins))
    timer = StepTimer(job, cluster, gpus)
    fitting = [Estimate(layout, need, timer.seconds(layout)) for layout, need in needs if need.total <= usable]
    if not fitting:
        raise UserError(no_room(job, *min(needs, key=lambda item: item[1].total), usable, bool(pins)))
    return sorted(fitting, key=lambda estimate: (estimate.seconds, estimate.memory.total))


def _until_full(job: Workload, series: list[Layout], usable: float, pins: Pins) -> Iterator[tuple[Layout, Memory]]:
    """Estimate the memory of a series of layouts, and skip the larger micro-batches once one does not fit.

    The last layout is always tried: a step of one micro-batch needs no fp32 accumulator.
    """
    is_full = False
    for layout in series:
        if is_full and layout.accumulation > 1:
            continue
        need = memory(job, layout)
        yield layout, need
        if need.total > usable and "recompute" not in pins and job.model.kinds:  # if it fits, that only costs time
            leaner = layout._replace(recompute=True)
            need = memory(job, leaner)
            yield leaner, need
        is_full = need.total > usable


def layout_series(job: Workload, gpus: int, pins: Pins) -> Iterator[list[Layout]]:
    """Yield lists of valid layouts that differ only in the micro-batch, smallest first."""
    recompute = pins.get("recompute", False)
    for tp, pp, dp, cp, ulysses in _grids(job, gpus, pins):
        # A mode makes no difference on an axis of one rank.
        modes = list(TensorParallelLinearMode) if tp > 1 else [pins.get("tp_mode", TensorParallelLinearMode.ALL_REDUCE)]
        lowest = int(bool(settings_that_need_zero(job.deepspeed)))
        highest = min(highest_zero_stage(pp), 2 if job.model.runs_by_document else 3)
        has_copies = dp * cp > 1 or (tp > 1 and job.model.shares_experts)
        stages = range(lowest, 1 + (highest if pp > 1 or has_copies or "zero" in pins else lowest))
        checked = [pin for pin in pins.items() if cp > 1 or pin[0] not in ("cp_mode", "ulysses_size")]
        batches = [(micro, job.batch // dp // micro) for micro in _divisors(job.batch // dp)]
        batches = [batch for batch in batches if batch[1] >= fewest_micro_batches(pp, job.chunks(pp))]
        eps = _divisors(math.gcd(tp * cp * dp, job.shape.experts)) if job.model.shares_experts else [1]
        for mode, zero, ep in product(modes, stages, eps):
            series = [Layout(tp, pp, dp, cp, mode, ulysses, zero, *batch, recompute, ep) for batch in batches]
            for name, value in checked:
                series = [layout for layout in series if getattr(layout, name) == value]
            if series and _has_heads_for(job, series[0], pins):
                yield series


def _has_heads_for(job: Workload, layout: Layout, pins: Pins) -> bool:
    """Whether each block has enough heads for Ulysses. If the model has none, Ulysses is listed only on request."""
    layers = job.trace(layout).layers
    heads = [call.heads for layer in layers for call in layer.attention]
    heads += [call.heads for layer in layers for call in layer.scans]
    return layout.ulysses <= min(heads, default=layout.cp if "cp_mode" in pins else 1)


def _grids(job: Workload, gpus: int, pins: Pins) -> Iterator[tuple[int, int, int, int, int]]:
    fits = cache(lambda tp, pp, ulysses: not any(layout_errors(job.shape, tp=tp, pp=pp, ulysses=ulysses)))
    # With more tp ranks than heads, attention would only be replicated.
    most_tp = pins.get("tp") or job.shape.heads or _MOST_TP_WITHOUT_HEADS
    most_pp = 1 if job.model.no_pipeline else max(1, (len(job.model.kinds) + 1) // job.chunks_per_rank)
    for dp in _divisors(job.batch):
        for tp in _divisors(gpus // dp) if gpus % dp == 0 else ():
            for pp in _divisors(gpus // (dp * tp)):
                cp = gpus // (dp * tp * pp)
                if tp <= most_tp and pp <= most_pp and 2 * cp <= job.seq_len and fits(tp, pp, 1):
                    yield from ((tp, pp, dp, cp, ulysses) for ulysses in _divisors(cp) if fits(tp, 1, ulysses))


def describe(layout: Layout) -> str:
    """Describe a layout in words, leaving out the choices that make no difference."""
    cp_mode = f"hybrid {layout.ulysses}" if layout.ulysses_size else layout.cp_mode
    axes = {"tp": f" {layout.tp_mode}", "cp": f" {cp_mode}", "pp": "", "dp": "", "ep": ""}
    words = [f"{axis} {getattr(layout, axis)}{mode}" for axis, mode in axes.items() if getattr(layout, axis) > 1]
    words += [f"ZeRO {layout.zero}", f"micro {layout.micro}"]
    return ", ".join([*words, "recompute"] if layout.recompute else words)


def no_layout(job: Workload, gpus: int, pins: Pins) -> str:
    """The message for when no layout is valid."""
    reasons = list(
        layout_errors(job.shape, tp=pins.get("tp", 1), pp=pins.get("pp", 1), ulysses=pins.get("ulysses_size", 1))
    )
    if pins.get("cp_mode") == "hybrid" and "cp" in pins and len(divisors(pins["cp"])) == 2:
        reasons.append(f"hybrid needs groups larger than 1 and smaller than cp, and {pins['cp']} has no such divisor")
    if job.model.no_pipeline and pins.get("pp", 1) > 1:
        reasons.append(job.model.no_pipeline.rstrip("."))
    if job.chunks(pp := pins.get("pp", 1)) * pp > job.shape.layers + 1 >= pp:
        most = max(1, (job.shape.layers + 1) // 2)
        reasons.append(f"DualPipeV needs 2 x pp - 1 layers, and the model has {job.shape.layers}; use --pp {most}")
    if (ep := pins.get("ep", 1)) > 1 and not job.model.shares_experts:
        reasons.append(f"ep is {ep}, but the model has no experts that can be sharded; use --ep 1")
    elif (nearest := math.gcd(ep, job.shape.experts, ranks := gpus // pp)) < ep:
        sizes = f"the model's {job.shape.experts} experts and a stage's {ranks} ranks"
        reasons.append(f"ep is {ep}, but must divide {sizes}; use --ep {nearest}")
    if job.model.runs_by_document and pins.get("zero") == 3:
        reasons.append("the model runs one document at a time, which ZeRO-3 cannot follow")
    rules = (
        f"tp x pp x dp x cp must be {gpus}, micro x accumulation x dp must be {job.batch}, pp needs ZeRO 0 or 1, "
        + "DualPipeV needs 2 x pp micro-batches, " * (job.chunks_per_rank > 1)
        + "ep must divide tp x cp x dp, " * job.model.shares_experts
        + f"and the model has {job.shape.heads} heads and {job.shape.layers} layers to split"
    )
    pinned = "".join(f", with {CHOICES[name]}={value}" for name, value in pins.items())
    return f"No layout is valid on {gpus} ranks{pinned}: {'; '.join(reasons) or rules}."


def no_room(job: Workload, layout: Layout, need: Memory, usable: float, has_pins: bool) -> str:
    """The message for when even this layout, the one that needs the least memory, does not fit."""
    parts = ", ".join(f"{name} {units.size(size)}" for name, size in need._asdict().items())
    states = need.weights + need.gradients + need.optimizer
    remedy = "more GPUs or more memory" + (", or a shorter sequence" if states < usable else "")
    layers = [job.trace(layout).layers[kind] for kind in job.model.kinds]
    unsplit = ""
    if repeated := sum(layout.cp * layer.all_tokens.saved for layer in layers):
        share = repeated / sum(layer.saved(layout.cp) for layer in layers)
        unsplit = f"{share:.0%} of the layers' activations are in blocks that run by document, which cp cannot split. "
    return (
        f"Nothing fits: memory is short by an estimated {units.size(need.total - usable)} a rank. The leanest layout "
        f"({describe(layout)}) needs {units.size(need.total)} ({parts}), and {units.size(usable)} is usable. "
        f"{unsplit}Use {remedy}{', or fewer pinned choices' if has_pins else ''}."
    )
