"""An estimate of the memory that the most heavily loaded rank needs: the most of what is alive at several moments."""

from functools import cache
from operator import mul
from typing import NamedTuple

from ds_tp.planner.activations import Backward, backward_bytes, loss_bytes, saved_bytes
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.slices import StageSlice, local_bytes, pipeline_stages
from ds_tp.planner.states import states


class Memory(NamedTuple):
    """In bytes. The parts may add up to more than the total, as they need not all be alive at the peak."""

    total: float  # the peak on the device
    weights: float
    gradients: float
    optimizer: float
    activations: float  # held from forward to backward, which is what memory/activation_bytes measures
    working: float  # all else that is alive at the peak
    host: float  # what is offloaded


def memory(job: Workload, layout: Layout) -> Memory:
    return max(stage_memories(job, layout))


def stage_memories(job: Workload, layout: Layout) -> list[Memory]:
    """The memory of each kind of stage, taken at its earliest stage, which has the most micro-batches in flight."""
    memories = []
    for stage, earliest, _ in pipeline_stages(job, layout.pp):
        # In the V, every rank has 2 x pp + 1 chunks in flight, each with half its layers.
        in_flight = min(layout.accumulation, layout.pp + 0.5 if job.chunks(layout.pp) == 2 else layout.pp - earliest)
        memories.append(_of_stage(job, layout, stage, in_flight))
    return memories


def _of_stage(job: Workload, layout: Layout, stage: StageSlice, in_flight: float) -> Memory:
    trace, tokens, held = job.trace(layout), job.tokens(layout), states(job, layout, stage)
    layers, backward = _layers(job, layout._replace(pp=1, dp=1, zero=0, accumulation=1))
    embedding, head = (tokens * part.saved(layout.cp) + part.fixed_saved for part in (trace.embedding, trace.head))
    in_layers, head = in_flight * sum(map(mul, stage.layers, layers)), stage.is_last * head
    offloaded = layout.activation_offload * in_layers
    saved = in_layers - offloaded + in_flight * stage.is_first * embedding
    # Under recomputation, what the layers share is kept for them, but not by autograd.
    shared = in_flight * tokens * trace.shared_saved
    activations, shared = (saved, shared) if layout.recompute else (saved + shared, 0)

    in_pass, reduction = held.buffers.in_passes + shared, held.buffers.reduction
    early_gradients = held.gradients * held.preallocates_gradients
    first_gradients = (
        early_gradients if held.preallocates_gradients else stage.is_last * local_bytes(trace.head, 1).trained
    )
    # Until the embedding's gradient joins it, that of a tied head waits.
    tied_gradient = stage.is_last * trace.trained_tied * job.element_bytes
    in_layer = max((max(each.computing, each.reducing + reduction) for each in backward), default=reduction)
    moments = (  # the gradients, the activations and the working memory
        (0, 0, held.start - held.optimizer),
        (early_gradients, activations + head, in_pass + stage.is_last * loss_bytes(job, layout)),
        (first_gradients, activations, in_pass + tied_gradient + in_layer),  # backward's first layer
        (held.gradients, 0, in_pass + max(tied_gradient + in_layer, held.buffers.last_reduction)),  # and its last
        (held.gradients, 0, held.buffers.update),
    )
    peak = max(moments, key=sum)
    total, host = held.weights + held.optimizer + sum(peak), held.host + offloaded
    return Memory(total, held.weights, held.gradients, held.optimizer, activations + head, peak[2], host)


@cache
def _layers(job: Workload, layout: Layout) -> tuple[list[float], list[Backward]]:
    """For each kind of layer, what it keeps for backward, and what more its backward needs."""
    trace = job.trace(layout)
    inputs = job.tokens(layout) * trace.hidden_bytes
    kept = [inputs if layout.recompute else saved_bytes(job, layout, layer) for layer in trace.layers]
    return kept, [backward_bytes(job, layout, layer) for layer in trace.layers]
