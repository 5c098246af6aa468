"""The planner's layouts and refusals, in words."""

import math

from ds_tp.planner.job import CHOICES, Layout, Pins, Workload
from ds_tp.planner.memory import Memory
from ds_tp.report import units
from ds_tp.sharding.fit import divisors, layout_errors


def describe(layout: Layout) -> str:
    """The choices that make a difference, in words."""
    cp_mode = f"hybrid {layout.ulysses}" if layout.ulysses_size else layout.cp_mode
    axes = {"tp": f" {layout.tp_mode}", "cp": f" {cp_mode}", "pp": "", "dp": "", "ep": ""}
    words = [f"{axis} {getattr(layout, axis)}{mode}" for axis, mode in axes.items() if getattr(layout, axis) > 1]
    words += [f"ZeRO {layout.zero}", f"micro {layout.micro}"]
    return ", ".join([*words, "recompute"] if layout.recompute else words)


def no_layout(job: Workload, gpus: int, pins: Pins) -> str:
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
        reasons.append(f"ep is {ep}, but the model has no experts that can be shared out; use --ep 1")
    elif (nearest := math.gcd(ep, job.shape.experts, ranks := gpus // pp)) < ep:
        whole = f"the model's {job.shape.experts} experts and a stage's {ranks} ranks"
        reasons.append(f"ep is {ep}, but must divide {whole}; use --ep {nearest}")
    if job.model.runs_by_document and pins.get("zero") == 3:
        reasons.append("the model runs one document at a time, which ZeRO-3 cannot follow")
    rules = (
        f"tp x pp x dp x cp must be {gpus}, micro x accumulation x dp must be {job.batch}, pp needs ZeRO 0 or 1, "
        + "DualPipeV needs 2 x pp micro-batches, " * (job.chunks_per_rank > 1)
        + "ep must divide tp x cp x dp, " * job.model.shares_experts
        + f"and the model has {job.shape.heads} heads and {job.shape.layers} layers to share out"
    )
    pinned = "".join(f", with {CHOICES[name]}={value}" for name, value in pins.items())
    return f"No layout is valid on {gpus} ranks{pinned}: {'; '.join(reasons) or rules}."


def no_room(layout: Layout, need: Memory, usable: float, has_pins: bool) -> str:
    parts = ", ".join(f"{name} {units.size(size)}" for name, size in need._asdict().items())
    states = need.weights + need.gradients + need.optimizer
    remedy = "more GPUs or more memory" + (", or a shorter sequence" if states < usable else "")
    return (
        f"Nothing fits: memory is short by an estimated {units.size(need.total - usable)} a rank. The leanest layout "
        f"({describe(layout)}) needs {units.size(need.total)} ({parts}), and {units.size(usable)} is usable. "
        f"It takes {remedy}{', or fewer pinned choices' if has_pins else ''}."
    )
