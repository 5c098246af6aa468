"""The valid layouts of a job on a number of ranks, or the reason why there is none."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from typing import Any

from ds_tp.config import TensorParallelLinearMode
from ds_tp.config.deepspeed.block import fewest_micro_batches, highest_zero_stage
from ds_tp.planner.job import CHOICES, Layout, Pins, Workload
from ds_tp.sharding.shape import divisors, layout_errors

_MOST_TP_WITHOUT_HEADS = 8

_divisors = cache(divisors)


def layout_series(job: Workload, gpus: int, pins: Pins) -> Iterator[list[Layout]]:
    """Yield lists of valid layouts that differ only in the micro-batch, smallest first.

    They recompute and offload only as the pins say.
    """
    offloads = pins.get("activation_offload", False), pins.get("optimizer_device") == "cpu"
    recompute = pins.get("recompute", offloads[0])
    if offloads[0] and not recompute:
        return
    for tp, pp, dp, cp, ulysses in _grids(job, gpus, pins):
        # A mode makes no difference on an axis of one rank.
        modes = list(TensorParallelLinearMode) if tp > 1 else [pins.get("tp_mode", TensorParallelLinearMode.ALL_REDUCE)]
        lowest = int(job.precision == "fp16" or offloads[1])  # neither works without ZeRO
        highest = min(highest_zero_stage(pp), 2 if job.model.runs_by_document else 3)
        # On one rank too, the later stages move gradients to an offloaded optimizer as they come.
        stages_differ = pp > 1 or dp * cp > 1 or (tp > 1 and job.model.shares_experts) or offloads[1]
        stages = range(lowest, 1 + (highest if stages_differ else lowest))
        if "zero" in pins:
            stages = range(max(lowest, pins["zero"]), 1 + min(highest, max(lowest, pins["zero"])))
        checked = {name: value for name, value in pins.items() if name != "zero"}
        batches = [(micro, job.batch // dp // micro) for micro in _divisors(job.batch // dp)]
        batches = [batch for batch in batches if batch[1] >= fewest_micro_batches(pp, job.chunks(pp))]
        eps = _divisors(math.gcd(tp * cp * dp, job.shape.experts)) if job.model.shares_experts else [1]
        for mode, zero, ep in product(modes, stages, eps):
            series = (Layout(tp, pp, dp, cp, mode, ulysses, zero, *each, recompute, ep, *offloads) for each in batches)
            if (valid := [layout for layout in series if layout.obeys(checked)]) and _has_heads_for(
                job, valid[0], pins
            ):
                yield valid


def offload_tiers(job: Workload, pins: Pins, *, may_offload: bool) -> list[list[Pins]]:
    """The pins as they are, then with each further offload that they allow, and then with both."""
    further: dict[str, Any] = {}
    if may_offload and job.model.kinds and pins.get("recompute", True):
        further["activation_offload"] = True
    if may_offload and pins.get("zero") != 0:
        further["optimizer_device"] = "cpu"
    free = [choice for choice in further.items() if choice[0] not in pins]
    return [[{**pins, **dict(added)} for added in combinations(free, count)] for count in range(len(free) + 1)]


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
