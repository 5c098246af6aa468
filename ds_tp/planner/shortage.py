"""What to say when no layout fits: what is too large, and the least change after which one would."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from ds_tp.planner.cluster import USABLE_HOST_MEMORY, USABLE_MEMORY, Cluster
from ds_tp.planner.job import Layout, Pins, Workload, describe
from ds_tp.planner.layouts import layout_series, offload_tiers
from ds_tp.planner.memory import Memory, memory
from ds_tp.report import units

_PARTS = {
    "weights": "the weights",
    "gradients": "the gradients",
    "optimizer": "the optimizer's state",
    "activations": "the activations that wait for backward",
    "working": "the working memory of one layer, the loss or the update",
}
_DOUBLINGS = 7  # of the ranks
_STEPS = 8  # between two doublings


def no_room(job: Workload, cluster: Cluster, gpus: int, pins: Pins) -> str:
    budget, needs = cluster.budget(gpus), [*_leanest(job, cluster, gpus, pins)]
    within_host = [(layout, need) for layout, need in needs if need.host <= (budget.host or need.host)]
    layout, need = min(within_host or needs, key=lambda found: budget.on_device(found[1]))
    needed, fixes = budget.on_device(need), []
    if within_host:
        sizes = {name: getattr(need, name) for name in _PARTS}
        problem = (
            f"memory is short by an estimated {units.size(needed - budget.device)} a rank. The leanest layout "
            f"({describe(layout)}) needs {units.size(needed)}, and {units.size(budget.device)} is usable. The largest "
            f"part is {_PARTS[max(sizes, key=sizes.__getitem__)]} "
            f"({', '.join(f'{name} {units.size(size)}' for name, size in sizes.items())}).{_unsplit(job, layout)}"
        )
        fixes.append(f"{units.size(needed / USABLE_MEMORY)} of memory for each rank")
    else:
        problem = "what the pinned choices offload is more than the host's memory holds."
    if on_host := [need.host for _, need in needs if budget.host and need.total <= budget.device]:
        node = min(on_host) * min(gpus, cluster.gpus_per_node) / USABLE_HOST_MEMORY
        fixes.append(f"{units.size(node)} of host memory for each node")
    if ranks := fewest_ranks(job, cluster, gpus, pins):
        fixes.append(f"{ranks:,} ranks")
    if length := longest_sequence(job, cluster, gpus, pins):
        fixes.append(f"a sequence of {length:,} tokens")
    advice = f" It would fit with {', or with '.join(fixes)}." if fixes else ""
    return f"Nothing fits: {problem}{advice}{' Fewer pinned choices may also do.' * bool(pins)}"


def longest_sequence(job: Workload, cluster: Cluster, gpus: int, pins: Pins) -> int:
    """The longest sequence up to the job's at which a layout fits, to three digits. It is 0 if there is none."""
    fits, too_long = 0, job.seq_len + 1
    while (length := _rounded((fits + too_long) // 2 if fits else too_long // 2)) > max(fits, 1):
        if _fits(replace(job, seq_len=length), cluster, gpus, pins):
            fits = length
        else:
            too_long = length
    return fits


def fewest_ranks(job: Workload, cluster: Cluster, gpus: int, pins: Pins) -> int | None:
    """The fewest ranks above `gpus` on which a layout fits: part of a node, or whole nodes."""
    node = cluster.gpus_per_node
    if cluster.device == "cpu":  # more ranks would share the same memory
        return None
    lower = gpus
    for upper in (1 << (gpus.bit_length() + power) for power in range(_DOUBLINGS)):
        upper = upper if upper <= node else upper + -upper % node
        if _fits(job, cluster, upper, pins):
            step = 1 if upper <= node else node * max(1, upper // (2 * _STEPS * node))
            between = reversed(range(upper - step, lower, -step))
            return next((ranks for ranks in between if _fits(job, cluster, ranks, pins)), upper)
        lower = upper
    return None


def _fits(job: Workload, cluster: Cluster, gpus: int, pins: Pins) -> bool:
    budget = cluster.budget(gpus)
    return any(budget.holds(need) for _, need in _leanest(job, cluster, gpus, pins))


def _leanest(job: Workload, cluster: Cluster, gpus: int, pins: Pins) -> Iterator[tuple[Layout, Memory]]:
    """Yield the layouts among which the one that needs the least memory must be."""
    pins = {"recompute": bool(job.model.kinds), **pins}
    for each in chain(*reversed(offload_tiers(job, pins, may_offload=bool(cluster.budget(gpus).host)))):
        for series in layout_series(job, gpus, each):
            for layout in dict.fromkeys((series[0], series[-1])):  # one micro-batch needs no fp32 accumulator
                yield layout, memory(job, layout)


def _rounded(length: int) -> int:
    return length - length % 10 ** max(0, len(str(length)) - 3)


def _unsplit(job: Workload, layout: Layout) -> str:
    layers = [job.trace(layout).layers[kind] for kind in job.model.kinds]
    if not (repeated := sum(layout.cp * layer.all_tokens.saved for layer in layers)):
        return ""
    share = repeated / sum(layer.saved(layout.cp) for layer in layers)
    return f" {share:.0%} of the layers' activations are in blocks that run by document, which cp cannot split."
