"""What each rank holds of the model. Equal ranks are counted and not listed, so a large job plans as fast."""

from collections import Counter
from dataclasses import replace
from functools import cache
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


@cache
def parameters(trace: Trace, stage: StageSlice) -> int:
    """The trained elements on a stage, except experts. The last stage holds a replica of a tied embedding."""
    copied = trace.tied * (stage.is_last and not stage.is_first)
    return copied + sum(count * sum(part.tensors) for part, count in held_parts(trace, stage))


@cache
def expert_parameters(trace: Trace, stage: StageSlice) -> int:
    return sum(count * sum(part.experts) for part, count in held_parts(trace, stage))


class Holding(NamedTuple):
    """Trained elements on a rank, and how many ranks hold the same ones."""

    elements: int
    ranks: int
    of_experts: bool


def holdings(layout: Layout, trace: Trace, stage: StageSlice) -> list[Holding]:
    dense, experts = Holding(parameters(trace, stage), layout.data_ranks, False), expert_parameters(trace, stage)
    return [dense, Holding(experts // layout.ep, layout.expert_data_ranks, True)] if experts else [dense]


@cache
def frozen_parameters(trace: Trace, stage: StageSlice) -> int:
    return sum(count * part.frozen for part, count in held_parts(trace, stage))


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
