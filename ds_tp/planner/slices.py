"""What each rank holds of the model. Equal ranks are counted and not listed, so a large job plans as fast."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import starmap
from operator import mul
from typing import NamedTuple

from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.parts import AttentionCall, Part, Trace
from ds_tp.sharding.ring import live_hops
from ds_tp.sharding.shape import Chunk, chunks_of, stage_layers
from ds_tp.sharding.splits import split_heads


class StageSlice(NamedTuple):
    layers: tuple[int, ...]  # how many of each kind
    is_first: bool
    is_last: bool
    neighbours: int  # chunks on other ranks with which it exchanges hidden states


class Stages(NamedTuple):
    """Pipeline stages that are alike."""

    stage: StageSlice
    earliest: int
    number: int


@cache
def pipeline_stages(job: Workload, pp: int) -> list[Stages]:
    kinds = job.model.kinds
    spans = stage_layers(replace(job.shape, layers=len(kinds)), pp * job.chunks(pp), job.seq_len)

    def stage(chunks: list[Chunk]) -> StageSlice:
        held = [kinds[index] for chunk in chunks for index in chunk.layers]
        is_turn = len(chunks) == 2 and chunks[0].layers.stop == chunks[1].layers.start
        neighbours = 2 * (len(chunks) - is_turn) - chunks[0].is_first - chunks[-1].is_last
        counts = tuple(map(held.count, range(len(set(kinds)))))
        return StageSlice(counts, chunks[0].is_first, chunks[-1].is_last, neighbours)

    stages = [stage(chunks_of(spans, pp, rank)) for rank in range(pp)]
    return [Stages(stage, stages.index(stage), number) for stage, number in Counter(stages).items()]


@cache
def held_parts(trace: Trace, stage: StageSlice) -> list[tuple[Part, int]]:
    """Each part of the model, with the number of times that the stage holds it."""
    layers = zip(trace.layers, stage.layers, strict=True)
    return [(trace.embedding, stage.is_first), *layers, (trace.head, stage.is_last)]


class Holding(NamedTuple):
    """The weights on a rank that the same `ranks` hold: its experts, or all the others."""

    elements: int  # those that are trained
    largest: int  # the elements of one trained weight
    frozen_bytes: int
    ranks: int
    of_experts: bool


def holdings(layout: Layout, trace: Trace, stage: StageSlice) -> list[Holding]:
    dense = Holding(*_sizes(trace, stage, 1, False), layout.data_ranks, False)
    experts = Holding(*_sizes(trace, stage, layout.ep, True), layout.expert_data_ranks, True)
    return [dense, experts] if experts.elements or experts.frozen_bytes else [dense]


@cache
def _sizes(trace: Trace, stage: StageSlice, ep: int, of_experts: bool) -> tuple[int, int, int]:
    held = [(weight.local(ep), count) for part, count in held_parts(trace, stage) for weight in part.weights]
    held.append((trace.tied, stage.is_last and not stage.is_first))  # the last stage's replica
    held = [(weight, count) for weight, count in held if count and weight.is_expert == of_experts]
    trained = [(weight.elements, count) for weight, count in held if weight.is_trained]
    frozen_bytes = sum(weight.nbytes * count for weight, count in held if not weight.is_trained)
    return sum(starmap(mul, trained)), max(trained, default=(0, 0))[0], frozen_bytes


class LocalBytes(NamedTuple):
    """Of a part's weights on one rank, before ZeRO partitions them."""

    stored: int
    trained: int
    decoded: int  # the most that a matmul decodes at once


@cache
def local_bytes(part: Part, ep: int) -> LocalBytes:
    weights = [weight.local(ep) for weight in part.weights]
    # A gate and its up layer are multiplied as one matrix, which in experts they are already.
    decoded = max((weight.decoded_bytes * (1 if weight.is_expert else 2) for weight in weights), default=0)
    trained = sum(weight.nbytes for weight in weights if weight.is_trained)
    return LocalBytes(sum(weight.nbytes for weight in weights), trained, decoded)


@cache
def ulysses_heads(call: AttentionCall, ranks: int) -> list[tuple[int, int]]:
    """The query and kv heads on which each rank of a Ulysses group attends."""
    return [(len(local.query), len(local.kv)) for local in split_heads(call.heads, call.kv_heads, ranks)]


@cache
def most_attended_heads(call: AttentionCall, ranks: int) -> tuple[int, int]:
    return max(ulysses_heads(call, ranks))


@cache
def ring_hops(window: int | None, ring: int, length: int) -> int:
    """How many times the ring passes keys on, for one document. A window makes some hops unnecessary."""
    return (len(live_hops([[0, length]], ring, window)) if window else ring) - 1
