"""What DeepSpeed moves over the dp x cp ranks at each ZeRO stage."""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ds_tp.config.deepspeed.precision import asks_for_buckets
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import Fetch, Trace, Weight
from ds_tp.planner.slices import Holding


class Volumes(NamedTuple):
    """The bytes of the full tensors that pass through each collective in a step."""

    all_reduce: int = 0
    reduce_scatter: int = 0
    forward_gather: int = 0
    backward_gather: int = 0
    step_gather: int = 0


class Zero3Residency(NamedTuple):
    """The bytes of ZeRO-3's weights, frozen ones too, by how long they stay gathered."""

    persistent: int  # gathered once a step
    kept: int  # from forward to backward
    released: int  # gathered again in backward
    forward_only: int  # a frozen embedding, which backward does not reach


def uses_bf16_optimizer(job: Workload, layout: Layout) -> bool:
    """Whether DeepSpeed picks `BF16_Optimizer`, which accumulates in one flat buffer."""
    if job.precision != "bf16":
        return False
    if layout.zero == 0:
        return layout.pp > 1
    settings = job.deepspeed["zero_optimization"] | ({"overlap_comm": False} if layout.pp > 1 else {})
    needs_zero = layout.optimizer_offload or asks_for_buckets(settings)
    return layout.zero == 1 and job.gradients(layout).accumulated_bytes == 4 and not needs_zero


def partitions_optimizer(job: Workload, layout: Layout) -> bool:
    """Whether each rank updates its partition and gathers the rest. `BF16_Optimizer` does so at stage 0 too."""
    return layout.zero > 0 or uses_bf16_optimizer(job, layout)


def volumes(job: Workload, layout: Layout, trace: Trace, held: Holding) -> Volumes:
    gradients = held.elements * job.gradients(layout).sent_bytes * reductions(layout)
    if layout.zero < 3:  # stages 1 and 2 all-reduce whole buckets, and each rank keeps its part
        gathered = partitions_optimizer(job, layout) * held.elements * job.element_bytes
        return Volumes(all_reduce=gradients, step_gather=gathered)
    persistent, kept, released, forward_only = residence(job, trace, layout.ep, held.of_experts)
    forward, backward = (layout.accumulation * size for size in (kept + released + forward_only, released))
    return Volumes(0, gradients, forward, backward, persistent)


def reductions(layout: Layout) -> int:
    """How often a step reduces the gradients. From stage 2 on, no rank has room to accumulate full ones."""
    return layout.accumulation if layout.zero >= 2 else 1


@cache
def residence(job: Workload, trace: Trace, ep: int, of_experts: bool) -> Zero3Residency:
    """Sort ZeRO-3's weights by how long they stay gathered.

    A module stays gathered if its next use is within the reuse distance, or if the prefetcher has passed that use.
    """

    def held(weights: Iterable[Weight]) -> list[Weight]:
        return [weight.local(ep) for weight in weights if weight.is_expert == of_experts]

    def gathered(weights: Iterable[Weight]) -> int:
        return sum(weight.nbytes for weight in held(weights) if weight.elements > job.persistence_threshold)

    head = gathered([*trace.head.weights, trace.tied])
    kept, released = (head, 0) if job.reuse_distance or job.prefetch else (0, head)
    # The distance counts a weight for each module that gathers it, in forward and again in backward. A tied table is
    # the root's too, as are the (negligible) norms.
    later = sum(weight.elements for weight in (*trace.head.weights, trace.tied))
    distance, total = 2 * later + trace.tied.elements, sum(weight.nbytes for weight in held(trace.head.weights))
    embedding, forward_only = Fetch(trace.embedding.weights), 0
    for fetch in reversed([embedding, *(fetch for kind in job.model.kinds for fetch in trace.layers[kind].fetches)]):
        size = gathered(fetch.weights) - gathered([trace.tied]) * (fetch is embedding)
        if fetch is embedding and not trace.embedding.tensors:
            forward_only = size
        elif distance < job.reuse_distance or later < job.prefetch:
            kept += size
        else:
            released += size
        total += sum(weight.nbytes for weight in held(fetch.weights))
        later += sum(weight.local(ep).elements for weight in fetch.weights)
        experts = sum(weight.elements // ep for weight in fetch.weights if weight.is_expert)
        distance += 2 * (fetch.requested + 2 * experts)  # the layer asks for its experts, and they do again
    return Zero3Residency(total - kept - released - forward_only, kept, released, forward_only)


def step_scalar_bytes(job: Workload, layout: Layout, elements: int) -> int:
    """The bytes of the squared norm and the overflow flag, which the optimizer all-reduces for each group."""
    if layout.zero == 3:  # an fp64 norm for each sub-group
        return 8 * math.ceil(elements / layout.data_ranks / job.sub_group)
    return 4 + (job.dtype == "bf16" and not uses_bf16_optimizer(job, layout))
