"""An estimate of a step's time: the compute of the busiest rank, and the communication that it does not hide."""

import math
from functools import cache
from operator import mul
from typing import NamedTuple, Self

from ds_tp.planner import zero
from ds_tp.planner.cluster import Cluster
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import AttentionCall, Exchange, Part
from ds_tp.planner.slices import (
    Holding,
    StageSlice,
    held_parts,
    holdings,
    local_bytes,
    most_attended_heads,
    pipeline_stages,
    ring_hops,
)
from ds_tp.planner.traffic import expert_forwards, gradient_sum_bytes, recurrence_bytes, ring_share
from ds_tp.sharding.splits import gloo_pieces, loss_chunk_tokens, native_pieces

# Rough counts of the times that a tensor is read or written outside matmuls and attention, forward and backward.
_NORM_PASSES = {"cuda": 13, "cpu": 40}  # with the residual; torch has no fused RMS norm for the CPU
_SAVED_PASSES = {"plain": 11, "compiled": 5}  # over what a layer saves besides the inputs of its norms
_ULYSSES_PASSES = 14
_DISPATCH_PASSES = {"plain": 8, "compiled": 6}  # for each sorting and unsorting
_RING_PASSES = 8  # at each hop
_LOGIT_PASSES = {"plain": 7, "compiled": 2}  # as if in fp32
_WEIGHT_PASSES = 3  # by the matmuls; as many again to accumulate the gradient
_REDUCTION_PASSES = (6, 12, 12, 12)  # by ZeRO stage, into and out of buckets
_STEP_PASSES = (8, 24, 24, 24)  # by ZeRO stage, over the weights that the rank updates
_HOST_STEP_SECONDS = 0.5e-9  # for each weight that a node updates on its CPUs: about 50 bytes at 100 GB/s
# Rough counts of the operations that the host dispatches.
_LAYER_OPS, _HOP_OPS, _ZERO_OPS = 150, 40, (5, 30, 30, 100)  # the last for each parameter, by ZeRO stage


class GroupLink(NamedTuple):
    """A group of ranks, and the slowest link among them."""

    ranks: int
    bandwidth: float
    ring_bandwidth: float
    all_reduce_bandwidth: float
    latency: float
    skew: float
    overlap: float

    @classmethod
    def among(cls, cluster: Cluster, gpus: int, ranks: int, stride: int) -> Self:
        """The link of groups whose members lie `stride` apart in the rank grid."""
        node, link = cluster.gpus_per_node, cluster.inside
        ring = link.bandwidth
        if ranks > 1 and gpus > node and node % (ranks * stride):
            assert cluster.between is not None
            link = cluster.between
            # A ring leaves a node once, so its members there pool their network ports.
            pooled = link.bandwidth * max(1, min(ranks, node // stride))
            ring = max(link.bandwidth, min(ring, pooled))
        skew = link.skew if ranks > 1 else 0
        return cls(ranks, link.bandwidth, ring, ring * link.all_reduce_efficiency, link.latency, skew, link.overlap)

    def _start(self, calls: float, hops: int) -> float:
        return calls * (self.skew + hops * self.latency)

    def send(self, sent: float, calls: float = 1) -> float:
        return self._start(calls, 1) + sent / self.bandwidth if sent and self.ranks > 1 else 0

    def gather(self, full_bytes: float, calls: float = 1) -> float:
        """The seconds of an all-gather or a reduce-scatter."""
        return self._start(calls, self.ranks - 1) + ring_share(self.ranks) * full_bytes / self.ring_bandwidth

    def all_reduce(self, full_bytes: float, calls: float = 1) -> float:
        hops = 2 * math.ceil(math.log2(self.ranks))  # up a tree, and down
        return self._start(calls, hops) + 2 * ring_share(self.ranks) * full_bytes / self.all_reduce_bandwidth

    def exposed(self, transfer: float, compute: float) -> float:
        """The seconds of a transfer that the compute beside it does not hide."""
        return transfer - self.overlap * min(transfer, compute)


class _MicroBatch(NamedTuple):
    """The seconds of forward and backward in each part of the model, and the bytes sent between stages."""

    layers: list[float]  # of each kind
    replays: list[float]  # the part of those that repeats attention
    embedding: float
    head: float
    norm_sum: float  # the latency of a stage's one all-reduce of norm gradients; the bytes are the layers'
    hidden_bytes: float


class StepTimer:
    def __init__(self, job: Workload, cluster: Cluster, gpus: int) -> None:
        self._job, self._cluster = job, cluster
        self._flops, self._host_sharers = cluster.flops[job.dtype], min(gpus, cluster.gpus_per_node)
        self._form = "compiled" if cluster.device == "cuda" and job.compiles else "plain"
        self._link = cache(lambda ranks, stride: GroupLink.among(cluster, gpus, ranks, stride))
        self._micro_batch, self._update = cache(self._time_micro_batch), cache(self._time_update)

    def seconds(self, layout: Layout, kept: float = 0) -> float:
        """Estimate a step. The first micro-batch passes every stage, and the rest follow at the slowest's pace.

        `kept` is the fraction of recomputed layers that keep their attention's output.
        """
        # With the fields that a result does not depend on blanked, many layouts share it.
        tp, pp, _, cp, mode, ulysses, zero_stage, micro, accumulation, recompute, ep, *offloads = layout
        part = self._micro_batch(Layout(tp, 1, 1, cp, mode, ulysses, 0, micro, 1, recompute, ep, offloads[0]))
        updated = Layout(
            tp, pp, layout.data_ranks, 1, mode, 1, zero_stage, 1, accumulation, False, ep, False, offloads[1]
        )
        handover = self._link(pp, tp * layout.data_ranks).send(part.hidden_bytes)
        first = 2 * (pp - 1) * handover
        pace = ending = 0.0
        for stage, _, number in pipeline_stages(self._job, pp):
            compute = sum(map(mul, stage.layers, part.layers)) - kept * sum(map(mul, stage.layers, part.replays))
            compute += part.norm_sum
            compute += stage.is_first * part.embedding + stage.is_last * part.head
            first += number * compute
            pace = max(pace, compute + 2 * stage.neighbours * handover)  # sends block
            gathering = self._zero_3(layout, stage, accumulation * compute) if zero_stage == 3 else 0
            ending = max(ending, self._update(updated, stage) + gathering)
        # The V fills and drains by chunks, which are half as long as stages.
        return accumulation * pace + (first - pace) / self._job.chunks(pp) + ending

    def _time_micro_batch(self, layout: Layout) -> _MicroBatch:
        job, trace, tokens, tp = self._job, self._job.trace(layout), self._job.tokens(layout), self._link(layout.tp, 1)
        table = self._memory_seconds(_WEIGHT_PASSES * trace.vocab * job.shape.hidden * job.element_bytes)
        embedding, head = (
            table + tokens * self._matmul_seconds(part.flops(1)) for part in (trace.embedding, trace.head)
        )
        embedding += sum(self._exposed(layout, exchange, 1, 0) for exchange in trace.embedding.exchanges)

        norms = _NORM_PASSES[self._cluster.device] * trace.head.norms * trace.hidden_bytes
        head += tokens * self._memory_seconds(_LOGIT_PASSES[self._form] * trace.vocab * 4 + norms)
        # All of the loss's chunks but one hide a collective, as a matmul's pieces do.
        chunk = loss_chunk_tokens(job.shape.hidden, job.shape.vocab, layout.tp)
        cuts = math.ceil(tokens / chunk) / math.ceil(trace.tokens / chunk)
        head += sum(self._exposed(layout, exchange, cuts, max(0, 1 - 1 / cuts)) for exchange in trace.head.exchanges)

        layers = [self._time_layer(layout, layer) for layer in trace.layers]
        norm_sum = tp.all_reduce(0, any(layout.tp in layer.summed for layer in trace.layers))
        replays = [layout.recompute * self._time_replay(layout, layer) for layer in trace.layers]
        return _MicroBatch(layers, replays, embedding, head, norm_sum, tokens * trace.hidden_bytes)

    def _time_layer(self, layout: Layout, layer: Part) -> float:
        job, tokens, forwards = self._job, self._job.tokens(layout), 1 + layout.recompute
        norm_inputs = layer.norms * job.trace(layout).hidden_bytes
        passes = _NORM_PASSES[self._cluster.device] * norm_inputs
        passes += _SAVED_PASSES[self._form] * max(0, layer.saved(layout.cp) - norm_inputs)
        work, ops, exposed = tokens * self._matmul_seconds(layer.flops(layout.cp)), _LAYER_OPS, 0.0
        for call in layer.attention:
            hops, attention = (
                ring_hops(call.window, layout.ring, job.length(layout)),
                self._attention_seconds(layout, call),
            )
            reshaping = _RING_PASSES * (hops + 1) * (hops > 0) + _ULYSSES_PASSES * (layout.ulysses > 1)
            passes += reshaping * (call.heads + 2 * call.kv_heads) * call.head_dim * job.element_bytes
            work, ops = work + 3 * attention, ops + _HOP_OPS * hops
            exposed += self._cp_attention(layout, call, attention, hops)
        weights = local_bytes(layer, layout.ep).stored
        passes += _DISPATCH_PASSES[self._form] * (1 + (layout.ep > 1)) * layer.dispatched
        work += self._memory_seconds(tokens * passes + _WEIGHT_PASSES * weights)
        if layer.dispatched:
            exposed += self._ep_seconds(layout, layer)

        if sent := recurrence_bytes(job, layout, layer, forwards):
            exposed += self._link(layout.cp, layout.tp).send(sent, 2 * (forwards + 1))
        if layer.cp_gathered:
            exposed += (forwards + 1) * self._link(layout.cp, layout.tp).gather(layout.cp * tokens * layer.cp_gathered)
        for exchange in layer.exchanges:
            pieces = self._pieces(tokens, layout.sequence_shards, exchange.beside_flops > 0)
            seconds = self._exposed(layout, exchange, *(pieces if exchange.cuttable_flops else (1, 0)))
            exposed += seconds if exchange.is_backward else forwards * seconds
        has_copies = any(ranks < layout.tp for ranks in layer.summed)
        exposed += self._link(layout.tp, 1).send(gradient_sum_bytes(job, layout.tp, layer), has_copies)
        if layout.activation_offload:  # the copy out runs beside forward, and the one back beside the rest
            copy = tokens * job.trace(layout).hidden_bytes / self._cluster.host_bandwidth
            exposed += max(0, copy - work / 3) + max(0, copy - work)
        return (forwards + 2) / 3 * self._with_host_time(work, ops) + exposed

    def _time_replay(self, layout: Layout, layer: Part) -> float:
        """The seconds that a recomputed layer saves if it keeps its attention's output."""
        return sum(self._attention_seconds(layout, call) for call in layer.attention if call.may_be_kept)

    def _ep_seconds(self, layout: Layout, layer: Part) -> float:
        """The exposed seconds of the all-to-alls over ep. Each is two pieces, beside the experts' matmuls."""
        ep, tokens = self._link(layout.ep, 1), self._job.tokens(layout) / 2
        piece = ep.send(ring_share(layout.ep) * tokens * layer.dispatched)
        work = tokens * self._matmul_seconds(layer.dispatched_flops)
        forward = 2 * (piece + ep.exposed(piece, work))
        backward = piece + ep.exposed(piece, work) + ep.exposed(2 * piece, 3 * work)  # the wgrads hide the way back
        return expert_forwards(self._job, layout) * forward + backward

    def _exposed(self, layout: Layout, exchange: Exchange, cuts: float, hides: float) -> float:
        """The exposed seconds of an exchange in `cuts` pieces.

        The fraction `hides` of the matmuls on its own tensors overlaps with it, and so do all the matmuls beside it.
        """
        tp, tokens = self._link(layout.tp, 1), self._job.tokens(layout)
        transfer = tp.gather(tokens * exchange.gathered, cuts * exchange.gathers)
        transfer += tp.all_reduce(tokens * exchange.all_reduced, cuts * exchange.all_reduces)
        cut, beside = (
            tokens * self._matmul_seconds(flops) for flops in (exchange.cuttable_flops, exchange.beside_flops)
        )
        if exchange.all_reduces and not beside:  # its last piece starts only when the matmul is over
            cut = min(cut, transfer)
        return tp.exposed(transfer, self._job.tp_overlap * (beside + hides * cut))

    def _attention_seconds(self, layout: Layout, call: AttentionCall) -> float:
        """The seconds of attention's forward pass, for one causal document."""
        length = self._job.seq_len
        span = min(call.window or length, length)
        heads, _ = most_attended_heads(call, layout.ulysses)
        flops = 4 * layout.ulysses * heads * call.head_dim * (span - span * span / (2 * length))
        return self._job.tokens(layout) * flops / self._flops.attention

    def _pieces(self, tokens: int, shards: int, is_covered: bool) -> tuple[int, float]:
        """The number of pieces in a matmul's collective, and the fraction of the matmul that overlaps with them."""
        if not self._job.tp_overlap:
            return 1, 0
        if self._cluster.device == "cuda":
            cuts = len(native_pieces(tokens // shards, shards, is_covered))
            return cuts, 1 - 1 / cuts
        cuts = len(gloo_pieces(tokens // shards, shards))
        return cuts, 1 - 1 / (cuts * shards)

    def _cp_attention(self, layout: Layout, call: AttentionCall, attention: float, hops: int) -> float:
        """The exposed seconds over cp. Ulysses hides nothing; the ring hides each hop behind the one before."""
        job, ring = self._job, self._link(layout.ring, layout.tp * layout.ulysses)
        heads, kv_heads = most_attended_heads(call, layout.ulysses)
        head = job.tokens(layout) * layout.ulysses * call.head_dim * job.element_bytes
        exchanged = ring_share(layout.ulysses) * 2 * (heads + kv_heads) * head
        all_to_all = self._link(layout.ulysses, layout.tp).send(exchanged, 2)
        hop, block = ring.send(2 * kv_heads * head), attention / (hops + 1)
        forward = all_to_all + hops * ring.exposed(hop, block)
        # The first hop back carries no gradient yet, and the last gradient has nothing to hide behind.
        laps = ring.exposed(hop, 2 * block) + max(0, hops - 1) * ring.exposed(2 * hop, 2 * block) + hop
        return (1 + layout.recompute) * forward + all_to_all + laps

    def _time_update(self, layout: Layout, stage: StageSlice) -> float:
        """The seconds that a step takes beyond its micro-batches, not counting ZeRO-3's traffic beside them."""
        job, trace = self._job, self._job.trace(layout)
        work = reducing = 0.0
        is_partitioned = zero.partitions_optimizer(job, layout)
        reductions = zero.reductions(layout) if layout.zero or layout.data_ranks > 1 else 0
        for held in holdings(layout, trace, stage):
            passes = _WEIGHT_PASSES * (layout.accumulation - 1) + _REDUCTION_PASSES[layout.zero] * reductions
            updated = held.elements / held.ranks if is_partitioned else held.elements
            work += self._memory_seconds(
                passes * held.elements * job.element_bytes + _STEP_PASSES[layout.zero] * updated * 4
            )
            if layout.optimizer_offload:  # each reduction's gradients go to the host, and the weights come back
                reducing += updated * (4 * reductions + job.element_bytes) / self._cluster.host_bandwidth
                reducing += updated * self._host_sharers * _HOST_STEP_SECONDS
            moved, data = zero.volumes(job, layout, trace, held), self._data_link(layout, held)
            buckets = reductions * math.ceil(held.elements / job.gradients(layout).bucket) * (layout.zero < 3)
            reducing += data.gather(moved.step_gather, is_partitioned) + data.all_reduce(moved.all_reduce, buckets)
        tensors = sum(count * (len(part.tensors) + len(part.experts)) for part, count in held_parts(trace, stage))
        if trace.trained_tied and stage.is_first != stage.is_last:
            ends = self._link(layout.pp, layout.tp * layout.data_ranks)._replace(ranks=2)
            reducing += ends.all_reduce(trace.trained_tied * job.gradients(layout).accumulated_bytes)
        return self._with_host_time(work, _ZERO_OPS[layout.zero] * tensors * reductions) + reducing

    def _zero_3(self, layout: Layout, stage: StageSlice, compute: float) -> float:
        """The exposed seconds of ZeRO-3's traffic, beside micro-batches that take `compute` seconds in all."""
        job, trace, calls = self._job, self._job.trace(layout), layout.accumulation * sum(stage.layers)
        forward = backward = scatter = elements = 0.0
        for held in holdings(layout, trace, stage):
            moved, data = zero.volumes(job, layout, trace, held), self._data_link(layout, held)
            forward += data.gather(moved.forward_gather, calls)
            backward += data.gather(moved.backward_gather, calls * (moved.backward_gather > 0))
            scatter += data.gather(
                moved.reduce_scatter, zero.reductions(layout) * math.ceil(held.elements / job.gradients(layout).bucket)
            )
            elements += held.elements + held.frozen_bytes / job.element_bytes
        # It prefetches all but its first bucket. Only a GPU has a stream on which to reduce meanwhile.
        hides = max(0, 1 - job.prefetch / elements) * compute / 3
        beside, after = (scatter, 0.0) if self._cluster.device == "cuda" else (0.0, scatter)
        return data.exposed(forward, hides) + data.exposed(backward + beside, 2 * hides) + after

    def _data_link(self, layout: Layout, held: Holding) -> GroupLink:
        return self._link(held.ranks, layout.ep if held.of_experts else layout.tp)

    def _matmul_seconds(self, flops: float) -> float:
        return flops / self._flops.matmul

    def _memory_seconds(self, nbytes: float) -> float:
        return nbytes / self._cluster.memory_bandwidth

    def _with_host_time(self, work: float, ops: float) -> float:
        """Add the host's time to dispatch `ops` operations. On a GPU the two overlap."""
        host = ops * self._cluster.op_seconds
        return max(work, host) if self._cluster.device == "cuda" else work + host
