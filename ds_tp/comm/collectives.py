"""Metered collectives. They split and join along dimension 0, and name ranks within their group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm.meter import Call, naming_failures, ring_bytes
from ds_tp.comm.timing import Wait, Work
from ds_tp.comm.topology import axis_of

Pending = Callable[[], Tensor]
"""Waits for a collective, then gives its result."""

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Parcel(NamedTuple):
    """A contiguous tensor, and the rank that it goes to or comes from."""

    tensor: Tensor
    peer: int


class Exchange:
    """One collective made of sends and receives, which the caller launches step by step as its data gets ready.

    Step i receives `incoming[i]`. Every step must be launched, in order, and waited for.
    """

    def __init__(self, call: Call, pg: ProcessGroup, incoming: Sequence[Sequence[Parcel]]) -> None:
        self._call, self._pg = call, pg
        self._incoming = iter(incoming)
        self._posted = None
        if is_gloo(pg):
            # gloo tells a sender that it may start over the same socket as the data: tell them all first.
            # NCCL would block on a receive that is posted without its send.
            with naming_failures(call.name):
                self._posted = iter([self._post(dist.irecv, parcels) for parcels in incoming])

    def step(self, outgoing: Sequence[Parcel], *, overlap: bool = True) -> Wait:
        def launch() -> Sequence[Work]:
            if self._posted is not None:
                return next(self._posted) + self._post(dist.isend, outgoing)
            return dist.batch_isend_irecv(self._ops(dist.irecv, next(self._incoming)) + self._ops(dist.isend, outgoing))

        return self._call.transfer(launch, overlap=overlap)

    def _ops(self, operation: Callable[..., Any], parcels: Sequence[Parcel]) -> list[dist.P2POp]:
        return [dist.P2POp(operation, tensor, group=self._pg, group_peer=peer) for tensor, peer in parcels]

    def _post(self, operation: Callable[..., Any], parcels: Sequence[Parcel]) -> list[Work]:
        return [operation(tensor, dist.get_global_rank(self._pg, peer), self._pg) for tensor, peer in parcels]


def is_gloo(pg: ProcessGroup) -> bool:
    return dist.get_backend(pg) == "gloo"


def ring_call(operation: str, whole_bytes: int, pg: ProcessGroup) -> Call:
    return Call(axis_of(pg), operation, ring_bytes(operation, whole_bytes, pg.size()))


def exchange(
    operation: str, outgoing: Sequence[Parcel], incoming: Sequence[Parcel], pg: ProcessGroup, *, overlap: bool = False
) -> Wait:
    """Send and receive these parcels, as one call of `operation`."""
    call = Call(axis_of(pg), operation, sum(parcel.tensor.nbytes for parcel in outgoing))
    return Exchange(call, pg, [incoming]).step(outgoing, overlap=overlap)


def all_reduce(tensor: Tensor, pg: ProcessGroup, *, overlap: bool = False, call: Call | None = None) -> Pending:
    """Sum in place. `call` books this as one piece of a larger all-reduce."""
    if not tensor.is_contiguous():
        raise ValueError("all_reduce needs a contiguous tensor: gloo would silently sum the wrong elements.")
    if pg.size() == 1:
        return lambda: tensor
    call = call or ring_call("all_reduce", tensor.nbytes, pg)
    return then(call.transfer(lambda: [dist.all_reduce(tensor, group=pg, async_op=True)], overlap=overlap), tensor)


def all_gather(shard: Tensor, pg: ProcessGroup, *, overlap: bool = False) -> Pending:
    if pg.size() == 1:
        return lambda: shard
    shard = shard.contiguous()
    whole = shard.new_empty(pg.size() * len(shard), *shard.shape[1:])
    call = ring_call("all_gather", whole.nbytes, pg)
    if not is_gloo(pg):
        return then(call.transfer(lambda: [_all_gather(whole, shard, pg, async_op=True)], overlap=overlap), whole)
    # gloo's own all-gather goes through a staging copy.
    slots = whole.chunk(pg.size())
    slots[pg.rank()].copy_(shard)
    transfer = Exchange(call, pg, [[Parcel(slots[peer], peer) for peer in _others(pg)]])
    return then(transfer.step([Parcel(shard, peer) for peer in _others(pg)], overlap=overlap), whole)


def reduce_scatter(whole: Tensor, pg: ProcessGroup, *, overlap: bool = False) -> Pending:
    if pg.size() == 1:
        return lambda: whole
    whole = whole.contiguous()
    shard = whole.new_empty(shard_length(len(whole), pg), *whole.shape[1:])
    call = ring_call("reduce_scatter", whole.nbytes, pg)
    if not is_gloo(pg):
        wait = call.transfer(lambda: [_reduce_scatter(shard, whole, group=pg, async_op=True)], overlap=overlap)
        return then(wait, shard)
    # gloo's own reduce-scatter is an all-reduce, which sends twice the bytes.
    slots = whole.chunk(pg.size())
    received = whole.new_empty(pg.size() - 1, *shard.shape)
    transfer = Exchange(call, pg, [[Parcel(*pair) for pair in zip(received, _others(pg), strict=True)]])
    arrived = then(transfer.step([Parcel(slots[peer], peer) for peer in _others(pg)], overlap=overlap), received)
    return lambda: torch.add(slots[pg.rank()], total(arrived()), out=shard)


def broadcast(tensor: Tensor, source: int, pg: ProcessGroup) -> Tensor:
    if pg.size() > 1:
        call = ring_call("broadcast", tensor.nbytes, pg)
        call.transfer(lambda: [dist.broadcast(tensor, group=pg, group_src=source, async_op=True)], overlap=False)
    return tensor


def shard_length(length: int, pg: ProcessGroup) -> int:
    if length % pg.size():
        raise ValueError(
            f"A sequence of {length} does not split over {pg.size()} ranks. Pad it, as ContextParallelCollator "
            "does, and check that sequence_dim names the right dimension."
        )
    return length // pg.size()


def total(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _others(pg: ProcessGroup) -> list[int]:
    return [peer for peer in range(pg.size()) if peer != pg.rank()]


def then(wait: Wait, result: Tensor) -> Pending:
    def finish() -> Tensor:
        wait()
        return result

    return finish
