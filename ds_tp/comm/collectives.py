"""Metered collectives. They split and join along dimension 0, and name ranks within their group.

Except on gloo, each is one call of the backend's collective. Given a `call`, it is metered as a piece of that call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import gloo
from ds_tp.comm.meter import Call, ring_bytes
from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.comm.timing import Wait
from ds_tp.comm.topology import axis_of

AsyncTensor = Callable[[], Tensor]
"""Waits for a collective, then gives its result."""

# torch 2.13 renamed these two, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class P2PBuffer(NamedTuple):
    """A contiguous tensor, and the rank that it goes to or comes from."""

    tensor: Tensor
    peer: int


def is_gloo(pg: ProcessGroup) -> bool:
    return not isinstance(pg, SimulatedGroup) and dist.get_backend(pg) == "gloo"


def ring_call(operation: str, full_bytes: int, pg: ProcessGroup) -> Call:
    return Call(axis_of(pg), operation, ring_bytes(operation, full_bytes, pg.size()))


def send_recv(
    outgoing: Sequence[P2PBuffer], incoming: Sequence[P2PBuffer], pg: ProcessGroup, *, overlap: bool = False
) -> Wait:
    if isinstance(pg, SimulatedGroup):
        return pg.send_recv(outgoing, incoming)
    call = Call(axis_of(pg), "send_recv", sum(buffer.tensor.nbytes for buffer in outgoing))
    if is_gloo(pg):
        return gloo.P2PBatch(call, pg, [incoming]).step(outgoing, overlap=overlap)
    # In one batch: NCCL would block on a receive that is launched without its send.
    batch = [dist.P2POp(dist.irecv, tensor, group=pg, group_peer=peer) for tensor, peer in incoming]
    batch += [dist.P2POp(dist.isend, tensor, group=pg, group_peer=peer) for tensor, peer in outgoing]
    return call.transfer(lambda: dist.batch_isend_irecv(batch), overlap=overlap)


def all_reduce(tensor: Tensor, pg: ProcessGroup, *, overlap: bool = False, call: Call | None = None) -> AsyncTensor:
    """Sum in place."""
    if not tensor.is_contiguous():
        raise ValueError("all_reduce needs a contiguous tensor: gloo would silently sum the wrong elements.")
    if pg.size() == 1:
        return lambda: tensor
    if isinstance(pg, SimulatedGroup):
        return pg.all_reduce(tensor)
    call = call or ring_call("all_reduce", tensor.nbytes, pg)
    return async_result(
        call.transfer(lambda: [dist.all_reduce(tensor, group=pg, async_op=True)], overlap=overlap), tensor
    )


def all_gather(shard: Tensor, pg: ProcessGroup, *, overlap: bool = False, call: Call | None = None) -> AsyncTensor:
    if pg.size() == 1:
        return lambda: shard
    if isinstance(pg, SimulatedGroup):
        return pg.all_gather(shard)
    shard = shard.contiguous()
    full = shard.new_empty(pg.size() * len(shard), *shard.shape[1:])
    call = call or ring_call("all_gather", full.nbytes, pg)
    if is_gloo(pg):
        return async_result(gloo.all_gather(call, full, shard, pg, overlap), full)
    return async_result(
        call.transfer(lambda: [all_gather_single(full, shard, pg, async_op=True)], overlap=overlap), full
    )


def reduce_scatter(
    full: Tensor, pg: ProcessGroup, *, overlap: bool = False, call: Call | None = None, out: Tensor | None = None
) -> AsyncTensor:
    if pg.size() == 1:
        return lambda: full if out is None else out.copy_(full)
    full = full.contiguous()
    shard = full.new_empty(shard_length(len(full), pg), *full.shape[1:]) if out is None else out
    if isinstance(pg, SimulatedGroup):
        return pg.reduce_scatter(shard, full)
    call = call or ring_call("reduce_scatter", full.nbytes, pg)
    if is_gloo(pg):
        return async_result(gloo.reduce_scatter(call, shard, full, pg, overlap), shard)
    return async_result(
        call.transfer(lambda: [_reduce_scatter(shard, full, group=pg, async_op=True)], overlap=overlap), shard
    )


def all_to_all(
    tensor: Tensor,
    sent: list[int],
    received: list[int],
    pg: ProcessGroup,
    *,
    overlap: bool = False,
    call: Call | None = None,
    out: Tensor | None = None,
) -> AsyncTensor:
    """Send `sent[i]` rows to rank i, and receive `received[i]` from it."""
    tensor = tensor.contiguous()
    result, parts = tensor.new_empty(sum(received), *tensor.shape[1:]) if out is None else out, tensor.split(sent)
    if isinstance(pg, SimulatedGroup):
        buffers = (
            [P2PBuffer(part, peer) for peer, part in enumerate(each)] for each in (parts, result.split(received))
        )
        return async_result(pg.send_recv(*buffers), result)
    call = call or Call(axis_of(pg), "all_to_all", tensor.nbytes - parts[pg.rank()].nbytes)
    if is_gloo(pg):
        return async_result(gloo.all_to_all(call, result.split(received), parts, pg, overlap), result)
    launch = partial(dist.all_to_all_single, result, tensor, received, sent, pg, True)
    return async_result(call.transfer(lambda: [launch()], overlap=overlap), result)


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


def async_result(wait: Wait, result: Tensor) -> AsyncTensor:
    def finish() -> Tensor:
        wait()
        return result

    return finish


def after(pieces: Sequence[AsyncTensor], result: Tensor) -> AsyncTensor:
    """Return a function that waits for all the `pieces` and then gives `result`, which they fill."""

    def finish() -> Tensor:
        for pending in pieces:
            pending()
        return result

    return finish
