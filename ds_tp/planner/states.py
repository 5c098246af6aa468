"""The memory that a rank's weights take in DeepSpeed's engine: their copies, their gradients and ZeRO's buffers."""

from functools import cache
from typing import NamedTuple

from ds_tp.planner import zero
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import Trace
from ds_tp.planner.slices import Holding, StageSlice, holdings, local_bytes

_NORM_PIECE = 250_000_000  # the elements that ZeRO-3 copies to fp64 at once, for the gradient norm


class Buffers(NamedTuple):
    """The bytes that DeepSpeed holds for a while."""

    in_passes: float  # throughout forward and backward
    reduction: float  # while backward reduces one bucket, or one weight that is larger
    last_reduction: float  # the same for the embedding, at backward's end
    update: float  # beside the gradients


class States(NamedTuple):
    """In bytes, on the device unless it says otherwise."""

    weights: float
    gradients: float
    optimizer: float
    host: float
    preallocates_gradients: bool  # or else they appear as backward goes on
    start: float  # while ZeRO copies the trained weights into its flat buffers
    buffers: Buffers


def states(job: Workload, layout: Layout, stage: StageSlice) -> States:
    held, size = holdings(layout, job.trace(layout), stage), job.element_bytes
    elements, partition = sum(each.elements for each in held), sum(each.elements / each.ranks for each in held)
    stepped = partition if zero.partitions_optimizer(job, layout) else elements
    summed, on_device = job.gradients(layout).accumulated_bytes, not layout.optimizer_offload

    weights = sum((each.elements * size + each.frozen_bytes) / (each.ranks if layout.zero == 3 else 1) for each in held)
    # An offloaded optimizer takes the masters, their gradient, and one more copy in the type of the sums or the model.
    host = (not on_device) * stepped * (4 * (job.moments + 2) + (summed if layout.zero == 3 else size))
    if layout.zero == 3 and job.offloads_parameters:
        weights, host = 0, host + weights
    keeps_partition = on_device or (layout.zero == 2 and summed > size)
    return States(
        weights=weights,
        gradients=summed * (elements if layout.zero < 2 else keeps_partition * partition),
        optimizer=on_device * stepped * 4 * (job.moments + _has_masters(job, layout)),
        host=host,
        preallocates_gradients=layout.accumulation > 1 or layout.zero >= 2 or zero.uses_bf16_optimizer(job, layout),
        start=bool(layout.zero and weights) * size * (partition if layout.zero == 3 else elements),
        buffers=(_stage_3_buffers if layout.zero == 3 else _buffers)(job, layout, held, stepped),
    )


def _has_masters(job: Workload, layout: Layout) -> bool:
    return layout.zero > 0 or job.dtype != "fp32"


@cache
def _largest_past_embedding(trace: Trace, ep: int) -> int:
    weights = (weight for part in (*trace.layers, trace.head) for weight in part.weights if weight.is_trained)
    return max((weight.local(ep).elements for weight in weights), default=0)


def _reductions(job: Workload, layout: Layout, held: list[Holding]) -> tuple[int, list[int]]:
    """The elements of a bucket, and the bytes that reducing takes: in the layers, and with the embedding's gradient.

    A bucket is copied, and then cast. A gradient that exceeds it goes by itself.
    """
    _, sent, bucket = job.gradients(layout)
    bucket, size = min(bucket, sum(each.elements for each in held)), job.element_bytes
    largest = _largest_past_embedding(job.trace(layout), layout.ep), max(each.largest for each in held)
    return bucket, [
        max(bucket, each) * (size + sent) + (layout.zero < 3 and each > bucket) * each * size for each in largest
    ]


def _buffers(job: Workload, layout: Layout, held: list[Holding], stepped: float) -> Buffers:
    size, is_widened = job.element_bytes, job.gradients(layout).accumulated_bytes > job.element_bytes
    if zero.uses_bf16_optimizer(job, layout):  # Its fp32 sums are reduced in place, and are the masters' gradient.
        return Buffers(0, 0, 0, 4 * stepped * (not is_widened))
    bucket, (reduction, last_reduction) = _reductions(job, layout, held)
    if is_widened:  # The fp32 sums are the masters' gradient, but stage 1 copies its partition of them.
        masters_gradient = 4 * stepped * (layout.zero == 1)
    else:
        masters_gradient = 4 * stepped * (_has_masters(job, layout) and not layout.optimizer_offload)
    norm = (layout.zero > 0) * 8 * max(min(each.largest, each.elements / each.ranks) for each in held)  # in fp64
    if layout.zero == 2:
        return Buffers(bucket * size, reduction, last_reduction, max(masters_gradient, norm))
    # The earlier stages reduce once backward is over, but stage 1 allocates its bucket before.
    reduces = layout.zero > 0 or any(each.ranks > 1 for each in held)
    update = max(masters_gradient, norm, reduces * last_reduction + is_widened * masters_gradient)
    return Buffers(layout.zero * bucket * size, 0, 0, update)


def _stage_3_buffers(job: Workload, layout: Layout, held: list[Holding], stepped: float) -> Buffers:
    elements, (reduction, last_reduction) = _reductions(job, layout, held)
    bucket = elements * job.gradients(layout).sent_bytes
    norm = 8 * min(_NORM_PIECE, max(each.largest / each.ranks for each in held))  # in fp64
    early_norm = layout.optimizer_offload * norm  # it is taken before a gradient goes to the host
    update = bucket + max(4 * min(stepped, job.sub_group), norm)
    return Buffers(bucket + _gathered(job, layout, held), reduction + early_norm, last_reduction + early_norm, update)


def _gathered(job: Workload, layout: Layout, held: list[Holding]) -> float:
    """The most that ZeRO-3 has gathered at once. With one rank, its partition serves as the full weight."""
    trace = job.trace(layout)
    copied = [each for each in held if each.ranks > 1 or job.offloads_parameters]
    residences = [zero.residence(job, trace, layout.ep, each.of_experts) for each in copied]
    layer = max((local_bytes(layer, layout.ep).stored for layer in trace.layers), default=0)
    # The prefetcher takes whole weights, so its last one may exceed the bucket. A tied table is there already.
    largest = _largest_past_embedding(trace, layout.ep) if trace.tied.elements else max(each.largest for each in held)
    ahead = (job.prefetch + bool(job.prefetch) * largest) * job.element_bytes
    in_use = min(sum(each.released for each in residences), layer + ahead)
    return sum(each.persistent + each.kept for each in residences) + in_use
