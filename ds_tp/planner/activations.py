"""The activations of one micro-batch on one rank: what a layer saves, and what its backward and the loss need."""

from functools import partial
from typing import NamedTuple

from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import AttentionCall, Part, ScanCall
from ds_tp.planner.slices import local_bytes, most_attended_heads
from ds_tp.planner.traffic import halo_bytes
from ds_tp.sharding.splits import attention_groups, expert_tiles, loss_chunk_tokens, token_tiles

_SCAN_CHUNK = 64  # tokens, between the states that a scan's backward holds


class Backward(NamedTuple):
    """The bytes that a layer's backward needs beyond what the layers keep."""

    computing: float
    reducing: float  # while DeepSpeed reduces the gradients of some of its weights


def saved_bytes(job: Workload, layout: Layout, layer: Part) -> float:
    """What a layer saves if it is not recomputed. With Ulysses, attention saves the q, k, v and output it exchanged."""
    per_token, ulysses = layer.saved(layout.cp), layout.ulysses
    for call in layer.attention if ulysses > 1 else ():
        exchanged = 2 * ulysses * sum(most_attended_heads(call, ulysses)) * call.head_dim * job.element_bytes
        per_token += exchanged - call.saved_inputs
    # Recurrences save all ranks' halos. Around a ring, they also save each output's response to the state that enters,
    # and the states' transitions.
    per_row = float(layout.cp * halo_bytes(layout, layer))
    for scan in layer.scans if layout.ring > 1 else ():
        per_token += scan.heads * scan.transition_size * job.element_bytes
        per_row += 2 * 4 * scan.heads / ulysses * scan.key_size * (layout.ring * scan.transition_size + scan.value_size)
    return job.tokens(layout) * per_token + layout.micro * per_row


def attention_output_bytes(job: Workload, layout: Layout) -> float:
    """What the average rank's recomputed layers would hold, if they all kept their attention's output."""
    calls = (call for kind in job.model.kinds for call in job.trace(layout).layers[kind].attention if call.may_be_kept)
    heads = ((layout.ulysses * most_attended_heads(call, layout.ulysses)[0], call.head_dim) for call in calls)
    per_token = sum(count * (head_dim * job.element_bytes + 4) for count, head_dim in heads)  # with the log-sum-exp
    return job.tokens(layout) * per_token * min(1, layout.accumulation / layout.pp)


def loss_bytes(job: Workload, layout: Layout) -> float:
    """What the loss needs beyond what the head saves."""
    trace, tokens, size = job.trace(layout), job.tokens(layout), job.element_bytes
    chunk = loss_chunk_tokens(job.shape.hidden, job.shape.vocab, layout.tp) if trace.head.chunks_loss else tokens
    # Over tp it runs one chunk ahead. Only the plain form writes a softmax, in fp32.
    rows = min(tokens, (1 + (layout.tp > 1)) * chunk)
    is_plain = not (job.compiles and trace.head.chunks_loss)
    logits = rows * (trace.vocab * (size + 4 * is_plain) + 2 * job.shape.hidden * size)
    # The head's gradient is summed in fp32, and then rounded into the tensor that the trace found saved.
    summed = trace.head.fixed_saved * 4 / size
    return tokens * trace.hidden_bytes + max(logits + summed - trace.head.fixed_saved, summed)


def backward_bytes(job: Workload, layout: Layout, layer: Part) -> Backward:
    """Follow a layer's backward: first its MLP or experts, and then, with their activations freed, its mixer."""
    tokens, weights = job.tokens(layout), local_bytes(layer, layout.ep)
    hidden, saved = tokens * job.trace(layout).hidden_bytes, saved_bytes(job, layout, layer)
    tiles = token_tiles(tokens, job.shape.hidden) if layout.recompute and not job.model.runs_by_document else 1

    mlp, experts = tokens * layer.mlp.saved, tokens * (2 * layer.dispatched + layer.dispatched_inner)
    rest = saved - mlp - experts * (not job.recomputes_experts)
    groups = [attention_groups(tiles, call.kv_heads, layout.ulysses) for call in layer.attention]
    grouped = (call for call, count in zip(layer.attention, groups, strict=True) if count > 1)
    rest += tokens * sum(call.heads * call.head_dim for call in grouped) * job.element_bytes  # the joined output

    # Beside what it saved, an MLP has its inner features' gradient, and the gate's result with its gradient. Experts
    # have those too, and their rows' gradient, of which ep needs two more copies for the way out and back.
    mlp += bool(mlp) * 2 * tokens * (layer.mlp.largest_saved + job.shape.hidden * job.element_bytes)
    experts += tokens * (1.5 * layer.dispatched_inner + (3 if layout.ep > 1 else 1) * layer.dispatched)
    wgrads = float(weights.trained)
    if tiles > 1:
        of_experts = (
            expert_tiles(tiles, layout.tp, layer.counted_experts // layout.ep, layer.top_k) if experts else tiles
        )
        mlp, experts = mlp / tiles, experts / of_experts
        wgrads *= 1 + (of_experts > 1) * 4 / job.element_bytes  # with their sums over the tiles
    tiled_ends = 2 * hidden * (tiles > 1)  # the block's input and its gradient
    feed_forward = tiled_ends + mlp + experts + wgrads + weights.decoded

    working = [*map(partial(_attention_working, job, layout), layer.attention, groups)]
    working += [_scan_working(job, call) for call in layer.scans]
    mixer = tokens * max(*working, 2 * layer.largest_saved(layout.cp), _projections_working(job, layout))

    # The gradient arrives. What the layer kept is counted already, unless it comes from the host, with the next one's.
    rest += hidden + (hidden if layout.activation_offload else -hidden if layout.recompute else -saved)
    return Backward(rest + max(feed_forward, mixer - hidden), max(rest + tiled_ends, 0))


def _projections_working(job: Workload, layout: Layout) -> float:
    """The bytes per token in the backward of a mixer's first layers: their normed input, and its gradient.

    With sequence parallelism, both are also there for all tp ranks' tokens. So is the gradient for the output layer's
    delayed wgrad, in pieces and joined.
    """
    hidden, full = job.trace(layout).hidden_bytes, job.shape.hidden * job.element_bytes
    return 2 * hidden + (hidden < full) * 4 * full


def _attention_working(job: Workload, layout: Layout, call: AttentionCall, groups: int) -> float:
    """The bytes per token that attention needs beside what it saves, in its forward or its backward."""
    q, k = (
        layout.ulysses * count * call.head_dim * job.element_bytes
        for count in most_attended_heads(call, layout.ulysses)
    )
    qkv, hidden, full = q + 2 * k, job.trace(layout).hidden_bytes, job.shape.hidden * job.element_bytes
    gathered = (hidden < full) * full

    # The normed input, and the projections before they are rotated. Ulysses saves only the last of its copies.
    forward = hidden + gathered + qkv + (layout.ulysses > 1) * (qkv + (2 * qkv + q) / groups)

    # For a group of heads, the kernel has q's gradient, also in fp32, and k's and v's, also for each query head.
    # A ring sums all three in fp32, and has keys, values and their gradients in flight both ways.
    of_group = (5 + (groups > 1)) * q + 2 * k + (layout.ring > 1) * (2 * q + 12 * k)
    # Over tp, the output layer's wgrad is delayed, and only that keeps the joined output. With sequence parallelism it
    # also keeps the gathered gradient, and the normed input is gathered ahead.
    freed, for_wgrads = (layout.tp == 1 and groups > 1) * q, bool(gathered) * (2 * full + hidden)
    return max(forward, qkv + of_group / groups + for_wgrads - freed)


def _scan_working(job: Workload, call: ScanCall) -> float:
    """The bytes per token: each chunk's state with its gradient, and four tensors each like the keys and the values."""
    states = 2 * call.key_size * call.value_size / _SCAN_CHUNK
    return call.heads * job.element_bytes * (states + 4 * (call.key_size + call.value_size))
