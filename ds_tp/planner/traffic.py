"""The bytes that a rank sends in a steady step, averaged over ranks, as the meter counts them."""

from collections import Counter
from typing import NamedTuple

from ds_tp.expert_parallel.route import slots_per_rank
from ds_tp.planner import zero
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import Part, Trace
from ds_tp.planner.slices import StageSlice, held_parts, holdings, pipeline_stages, ring_hops, ulysses_heads


class Traffic(NamedTuple):
    tp: float
    cp: float
    dp: float
    pp: float
    ep: float


def traffic(job: Workload, layout: Layout, kept: float = 0) -> Traffic:
    """`kept` is the fraction of recomputed layers that keep their attention's output, and so do not repeat its ring."""
    mean: Counter[str] = Counter()
    for rank, fraction in job.model.ranks(layout.tp).items():
        trace = job.model.trace(layout.tp, layout.tp_mode, rank)
        for stage, _, number in pipeline_stages(job, layout.pp):
            sent = _of_rank(job, layout, trace, stage, kept)._asdict()
            mean.update({axis: value * fraction * number / layout.pp for axis, value in sent.items()})
    return Traffic(**mean)


def ring_share(ranks: int) -> float:
    """The fraction of a full tensor that a rank sends in a gather or a scatter. An all-reduce is one of each."""
    return (ranks - 1) / ranks


def gradient_sum_bytes(job: Workload, tp: int, part: Part) -> float:
    """The bytes per micro-batch that sum the gradients of weights replicated over tp, such as norms."""
    copies = ((2 * ring_share(tp) if ranks == tp else ranks - 1) * size for ranks, size in part.summed.items())
    return job.element_bytes * sum(copies)


def _of_rank(job: Workload, layout: Layout, trace: Trace, stage: StageSlice, kept: float) -> Traffic:
    tp = cp = ep = 0.0
    for part, count in held_parts(trace, stage):
        # Recomputation stops at a layer's last saved tensor, but that is saved after its last collective.
        forwards = 1 + (layout.recompute and part in trace.layers)
        tp += layout.accumulation * count * _tp_part(job, layout, part, forwards)
        cp += layout.accumulation * count * _cp_part(job, layout, part, forwards, kept)
        ep += layout.accumulation * count * _ep_part(job, layout, part)
    pp = _pp_step(job, layout, trace, stage)
    scalars = zero.step_scalar_bytes(job, layout, holdings(layout, trace, stage)[0].elements)
    over_model = 2 * ring_share(layout.tp * layout.pp) * scalars
    dp = 0.0
    for held in holdings(layout, trace, stage):
        moved = zero.volumes(job, layout, trace, held)
        dp += ring_share(held.ranks) * (sum(moved) + moved.all_reduce)
    # tp x pp is one group. The meter counts it under pp if there are stages.
    if layout.pp > 1:
        return Traffic(tp, cp, dp, pp + over_model, ep)
    return Traffic(tp + over_model, cp, dp, pp, ep)


def _tp_part(job: Workload, layout: Layout, part: Part, forwards: int) -> float:
    full = sum(
        (1 if each.is_backward else forwards) * (each.gathered + 2 * each.all_reduced) for each in part.exchanges
    )
    return ring_share(layout.tp) * full * job.tokens(layout) + gradient_sum_bytes(job, layout.tp, part)


def _cp_part(job: Workload, layout: Layout, part: Part, forwards: int, kept: float) -> float:
    """The bytes sent over cp, averaged over a Ulysses group, whose ranks may have different numbers of heads."""
    sent = (forwards + 1) * (layout.cp - 1) * part.cp_gathered
    for call in part.attention:
        kv_heads = sum(kv for _, kv in ulysses_heads(call, layout.ulysses))  # copies count
        all_to_all = ring_share(layout.ulysses) * (2 * call.heads + 2 * kv_heads)
        lap = ring_hops(call.window, layout.ring, job.length(layout)) * 2 * kv_heads
        forward, backward = all_to_all + lap, all_to_all + 2 * lap  # backward also returns the kv gradients
        spared = (forwards - 1) * kept * call.may_be_kept * lap
        sent += (forwards * forward - spared + backward) * call.head_dim * job.element_bytes
    return sent * job.tokens(layout) + recurrence_bytes(job, layout, part, forwards)


def recurrence_bytes(job: Workload, layout: Layout, part: Part, forwards: int) -> float:
    """The bytes that a micro-batch's convolutions and scans send over cp, if documents cross the ranks' borders."""
    by_row, by_token = float((forwards + 1) * (layout.cp - 1) * halo_bytes(layout, part)), 0.0
    for heads, key_heads, keys, values, gates, transitions in part.scans:
        states = (
            2 * 4 * heads / layout.ulysses * keys * (forwards * (values + transitions) + values)
        )  # two runs', in fp32
        by_row += (layout.ring - 1) * states
        exchanged = 2 * (max(key_heads, layout.ulysses) * keys + heads * values) * job.element_bytes + 4 * gates
        by_token += (forwards + 1) * ring_share(layout.ulysses) * exchanged
    return layout.micro * by_row + job.tokens(layout) * by_token


def halo_bytes(layout: Layout, part: Part) -> int:
    """What each cp rank shares of one row. In a longer ring, each of its two chunks comes before another rank's."""
    return part.fixed_halo * (2 if layout.ulysses == 1 and layout.ring > 2 else layout.cp > 1)


def expert_forwards(job: Workload, layout: Layout) -> int:
    return 1 + (layout.recompute or job.recomputes_experts)


def _ep_part(job: Workload, layout: Layout, part: Part) -> float:
    """The bytes sent over ep, with even loads. Tokens go out and back in each forward pass, and so do gradients."""
    forwards = expert_forwards(job, layout)
    tokens = 2 * (forwards + 1) * ring_share(layout.ep) * part.dispatched * job.tokens(layout)
    local_experts = part.counted_experts // layout.ep
    return tokens + forwards * (layout.ep - 1) * layout.ep * slots_per_rank(local_experts) * 8


def _pp_step(job: Workload, layout: Layout, trace: Trace, stage: StageSlice) -> float:
    if layout.pp == 1:
        return 0
    handed = layout.accumulation * stage.neighbours * job.tokens(layout) * trace.hidden_bytes
    return handed + (stage.is_first != stage.is_last) * trace.trained_tied * job.gradients(layout).accumulated_bytes
