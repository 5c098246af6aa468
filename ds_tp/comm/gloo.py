"""Collectives made of sends and receives, where gloo's own are slow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm.meter import Call, naming_failures
from ds_tp.comm.timing import Wait, Work

P2PBuffers = Sequence[tuple[Tensor, int]]


class P2PBatch:
    """One collective, which the caller launches step by step as its data becomes ready.

    Step i receives `incoming[i]`. Every step must be launched, in order, and waited for.
    """

    def __init__(self, call: Call, pg: ProcessGroup, incoming: Sequence[P2PBuffers]) -> None:
        self._call, self._pg = call, pg
        # gloo's ready-to-receive notices share a socket with the data, so all receives are posted before any send.
        with naming_failures(call.name):
            self._posted = iter([self._post(dist.irecv, buffers) for buffers in incoming])

    def step(self, outgoing: P2PBuffers, *, overlap: bool = True) -> Wait:
        return self._call.transfer(lambda: next(self._posted) + self._post(dist.isend, outgoing), overlap=overlap)

    def _post(self, operation: Callable[..., Any], buffers: P2PBuffers) -> list[Work]:
        return [operation(tensor, dist.get_global_rank(self._pg, peer), self._pg) for tensor, peer in buffers]


def all_to_all(call: Call, results: Sequence[Tensor], parts: Sequence[Tensor], pg: ProcessGroup, overlap: bool) -> Wait:
    """`parts` and `results` have one tensor per rank; empty ones are not sent."""
    results[pg.rank()].copy_(parts[pg.rank()])
    return P2PBatch(call, pg, [_of_others(results, pg)]).step(_of_others(parts, pg), overlap=overlap)


def all_gather(call: Call, full: Tensor, shard: Tensor, pg: ProcessGroup, overlap: bool) -> Wait:
    """An all-gather without the staging copy that gloo's makes."""
    return all_to_all(call, full.chunk(pg.size()), [shard] * pg.size(), pg, overlap)


def reduce_scatter(call: Call, shard: Tensor, full: Tensor, pg: ProcessGroup, overlap: bool) -> Wait:
    """A true reduce-scatter. gloo's is an all-reduce, which sends twice the bytes."""
    outgoing, local = _of_others(full.chunk(pg.size()), pg), full.chunk(pg.size())[pg.rank()]
    received = full.new_empty(pg.size() - 1, *shard.shape)
    incoming = [(term, peer) for term, (_, peer) in zip(received, outgoing, strict=False)]
    wait = P2PBatch(call, pg, [incoming]).step(outgoing, overlap=overlap)

    def finish() -> None:
        wait()
        torch.add(local, total(received), out=shard)

    return finish


def total(terms: Tensor) -> Tensor:
    return terms[0] if len(terms) == 1 else terms.sum(0)


def _of_others(tensors: Sequence[Tensor], pg: ProcessGroup) -> P2PBuffers:
    return [(tensor, peer) for peer, tensor in enumerate(tensors) if peer != pg.rank() and tensor.numel()]
