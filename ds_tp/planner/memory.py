"""An estimate of the memory that the most heavily loaded rank needs."""

from functools import cache
from operator import mul
from typing import NamedTuple

from ds_tp.planner import zero
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import Part, Trace
from ds_tp.planner.slices import StageSlice, frozen_parameters, holdings, most_attended_heads, pipeline_stages
from ds_tp.planner.traffic import halo_bytes
from ds_tp.sharding.splits import loss_chunk_tokens


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float  # held from forward to backward, which is what memory/activation_bytes measures
    working: float  # buffers that come and go

    @property
    def total(self) -> float:
        return sum(self)


def stage_memories(job: Workload, layout: Layout) -> list[Memory]:
    """The memory of each kind of stage, taken at its earliest stage, which has the most micro-batches in flight."""
    shape, trace, tokens, size = job.shape, job.trace(layout), job.tokens(layout), job.element_bytes
    hidden_states = tokens * trace.hidden_bytes
    full_layers = [
        tokens * _saved(job, layout.cp, layout.ulysses, layer) + _saved_at_borders(layout, layer)
        for layer in trace.layers
    ]
    layers = [hidden_states] * len(full_layers) if layout.recompute else full_layers
    embedding, head = (tokens * part.saved(layout.cp) + part.fixed_saved for part in (trace.embedding, trace.head))
    # Over tp the loss runs one chunk ahead, so two chunks' fp32 softmax are alive beside one's logits.
    chunk = loss_chunk_tokens(shape.hidden, shape.vocab, layout.tp) if trace.head.fixed_saved else tokens
    softmax_rows = min(tokens, (1 + (layout.tp > 1)) * chunk)
    loss = trace.vocab * (min(tokens, chunk) * size + 4 * (softmax_rows + shape.hidden))
    # Backward holds the gradient of the largest saved tensor, or recomputes a norm, which may save an fp32 input.
    # With ep, the experts' wgrads run while three more copies of the dispatched rows are alive.
    in_transit = 3 * (layout.ep > 1)
    largest = max((each.largest_saved(layout.cp) + in_transit * each.dispatched for each in trace.layers), default=0)
    replay = max(tokens * largest, hidden_states + 4 * hidden_states / size)
    backward = (1 + layout.recompute) * max(full_layers, default=0) + replay + 2 * tokens * shape.hidden * size

    # Under recomputation, what the layers share is kept for them, but not by autograd.
    shared = tokens * trace.shared_saved
    shared_saved, shared_kept = (0, shared) if layout.recompute else (shared, 0)

    memories = []
    for stage, earliest, _ in pipeline_stages(job, layout.pp):
        # In the V, every rank has 2 x pp + 1 chunks in flight, each with half its layers.
        in_flight = min(layout.accumulation, layout.pp + 0.5 if job.chunks(layout.pp) == 2 else layout.pp - earliest)
        each = sum(map(mul, stage.layers, layers)) + shared_saved + stage.is_first * embedding
        saved = in_flight * each + stage.is_last * head
        weights, gradients, optimizer, buffers = _states(job, layout, trace, stage)
        working = buffers + in_flight * shared_kept + max(backward, stage.is_last * loss)
        memories.append(Memory(weights, gradients, optimizer, saved, working))
    return memories


def memory(job: Workload, layout: Layout) -> Memory:
    return max(stage_memories(job, layout), key=sum)


@cache
def _saved(job: Workload, cp: int, ulysses: int, layer: Part) -> float:
    """The bytes that a layer saves per token. With Ulysses, attention saves the q, k, v and output it exchanged."""
    saved = layer.saved(cp)
    for call in layer.attention if ulysses > 1 else ():
        exchanged = 2 * ulysses * sum(most_attended_heads(call, ulysses)) * call.head_dim * job.element_bytes
        saved += exchanged - call.saved_inputs
    if cp > ulysses:  # Around a ring, a scan also saves each output's response to the state that enters.
        saved += sum(call.heads * call.transition_size for call in layer.scans) * job.element_bytes
    return saved


def _saved_at_borders(layout: Layout, layer: Part) -> float:
    """The bytes that a layer's recurrences save at any length: all ranks' halos, and their states' transitions."""
    states = sum(
        call.heads * call.key_size * (layout.ring * call.transition_size + call.value_size) for call in layer.scans
    )
    return layout.micro * (layout.cp * halo_bytes(layout, layer) + (layout.ring > 1) * 2 * 4 * states / layout.ulysses)


def _states(job: Workload, layout: Layout, trace: Trace, stage: StageSlice) -> tuple[float, float, float, float]:
    """The bytes of the weights, the gradients, the optimizer state and DeepSpeed's buffers."""
    held = holdings(layout, trace, stage)
    elements, partitioned = sum(each.elements for each in held), sum(each.elements / each.ranks for each in held)
    frozen = frozen_parameters(trace, stage)
    stepped = partitioned if zero.partitions_optimizer(job, layout) else elements
    has_master = layout.zero > 0 or job.dtype != "fp32"
    # An offloaded optimizer takes the masters, their gradient, and the partition of the model's gradients to the host.
    stays = not (layout.zero and "offload_optimizer" in job.offloads)
    accumulated_bytes, sent_bytes, bucket = job.gradients(layout)
    buffers = stays * has_master * 4 * (min(stepped, job.sub_group) if layout.zero == 3 else stepped)
    gradients = (stays * partitioned if layout.zero >= 2 else elements) * accumulated_bytes
    if accumulated_bytes > job.element_bytes and layout.zero < 3:
        # The fp32 sums are the masters' gradient as they stand. ZeRO keeps its partition of them on the device.
        buffers = 4 * partitioned * (layout.zero == 1 and not zero.uses_bf16_optimizer(job, layout))
        gradients = 4 * (partitioned if layout.zero == 2 else elements)
    partition = (partitioned + frozen / layout.data_ranks) * ("offload_param" not in job.offloads)
    if layout.zero or any(each.ranks > 1 for each in held):
        buffers += min(elements, bucket) * sent_bytes
    if layout.zero == 3:
        residences = (zero.residence(job, trace, layout.ep, each.of_experts) for each in held)
        persistent, kept, released = map(sum, zip(*residences, strict=True))
        largest = max((sum(layer.tensors) + sum(layer.experts) / layout.ep for layer in trace.layers), default=0)
        buffers += (persistent + kept + min(released, largest + job.prefetch)) * job.element_bytes
    return (
        (partition if layout.zero == 3 else elements + frozen) * job.element_bytes,
        gradients,
        stays * stepped * 4 * (job.moments + has_master),
        buffers,
    )
