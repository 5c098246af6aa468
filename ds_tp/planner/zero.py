"""What DeepSpeed moves over the dp x cp ranks at each ZeRO stage."""

import math
from functools import cache
from typing import NamedTuple

from ds_tp.config.deepspeed.precision import asks_for_buckets
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import Fetch, Trace
from ds_tp.planner.slices import Holding


class Volumes(NamedTuple):
    """The bytes of the full tensors that pass through each collective in a step."""

    all_reduce: int = 0
    reduce_scatter: int = 0
    forward_gather: int = 0
    backward_gather: int = 0
    step_gather: int = 0


class Zero3Residency(NamedTuple):
    """ZeRO-3's elements, by how long they stay gathered."""

    persistent: int  # gathered once a step
    kept: int  # from forward to backward
    released: int  # gathered again in backward


def uses_bf16_optimizer(job: Workload, layout: Layout) -> bool:
    """Whether DeepSpeed picks `BF16_Optimizer`, which accumulates in one flat buffer."""
    if job.precision != "bf16":
        return False
    if layout.zero == 0:
        return layout.pp > 1
    settings = job.deepspeed["zero_optimization"] | ({"overlap_comm": False} if layout.pp > 1 else {})
    needs_zero = "offload_optimizer" in job.offloads or asks_for_buckets(settings)
    return layout.zero == 1 and job.gradients(layout).accumulated_bytes == 4 and not needs_zero


def partitions_optimizer(job: Workload, layout: Layout) -> bool:
    """Whether each rank updates its partition and gathers the rest. `BF16_Optimizer` does so at stage 0 too."""
    return layout.zero > 0 or uses_bf16_optimizer(job, layout)


def volumes(job: Workload, layout: Layout, trace: Trace, held: Holding) -> Volumes:
    gradients = held.elements * job.gradients(layout).sent_bytes * reductions(layout)
    if layout.zero < 3:  # stages 1 and 2 all-reduce whole buckets, and each rank keeps its part
        gathered = partitions_optimizer(job, layout) * held.elements * job.element_bytes
        return Volumes(all_reduce=gradients, step_gather=gathered)
    persistent, kept, released = (
        job.element_bytes * part for part in residence(job, trace, layout.ep, held.of_experts)
    )
    return Volumes(0, gradients, layout.accumulation * (kept + released), layout.accumulation * released, persistent)


def reductions(layout: Layout) -> int:
    """How often a step reduces the gradients. From stage 2 on, no rank has room to accumulate full ones."""
    return layout.accumulation if layout.zero >= 2 else 1


@cache
def residence(job: Workload, trace: Trace, ep: int, of_experts: bool) -> Zero3Residency:
    """Sort ZeRO-3's elements by how long they stay gathered.

    A module stays gathered if its next use is within the reuse distance, or if the prefetcher has passed that use.
    """

    def gathered(tensors: list[int]) -> int:
        return sum(size for size in tensors if size > job.persistence_threshold)

    ends = [] if of_experts else trace.head.tensors
    head, tied = (0, 0) if of_experts else (gathered([*ends, trace.tied]), gathered([trace.tied]))
    kept, released = (head, 0) if job.reuse_distance or job.prefetch else (0, head)
    # The distance counts a weight for each module that gathers it, in forward and again in backward. A tied table is
    # the root's too, as are the (negligible) norms.
    later, total = sum(trace.head.tensors) + trace.tied, sum(ends)
    distance = 2 * later + trace.tied
    embedding = Fetch(trace.embedding.tensors)
    for fetch in reversed([embedding, *(fetch for kind in job.model.kinds for fetch in trace.layers[kind].fetches)]):
        experts = [size // ep for size in fetch.experts]
        tensors = experts if of_experts else fetch.tensors
        size = gathered(tensors) - tied * (fetch is embedding)
        if distance < job.reuse_distance or later < job.prefetch:
            kept += size
        else:
            released += size
        total, later = total + sum(tensors), later + sum(fetch.tensors) + sum(experts)
        distance += 2 * (fetch.requested + 2 * sum(experts))  # the layer asks for its experts, and they do again
    return Zero3Residency(total - kept - released, kept, released)


def step_scalar_bytes(job: Workload, layout: Layout, elements: int) -> int:
    """The bytes of the squared norm and the overflow flag, which the optimizer all-reduces for each group."""
    if layout.zero == 3:  # an fp64 norm for each sub-group
        return 8 * math.ceil(elements / layout.data_ranks / job.sub_group)
    return 4 + (job.dtype == "bf16" and not uses_bf16_optimizer(job, layout))
