"""Matmuls with their collective cut into pieces, so that one piece is in flight while the next is multiplied.

A piece is the same rows of every rank's shard. So it takes one native collective, and one batched matmul that reads
or writes those rows where they lie. `is_covered` means that other matmuls, such as a wgrad, already overlap the
collective, which is then not cut.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives, gloo
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.kernels.matmul import Matmul
from ds_tp.sharding.splits import gloo_pieces, native_pieces
from ds_tp.tensor_parallel.group import TensorParallel


def gathered_matmul(
    hidden_states: Tensor,
    multiply: Matmul,
    tp: TensorParallel,
    meanwhile: Callable[[], None] = lambda: None,
    *,
    is_covered: bool = False,
) -> tuple[Tensor, AsyncTensor]:
    """Gather the full sequence and multiply it. Returns the product and the gathered sequence.

    If the gather is overlapped, `meanwhile` runs while it is in flight.
    """
    if not (tp.sequence_parallel and tp.overlap):
        full = tp.gather(hidden_states)
        return multiply(full()), full
    hidden_states, pg = hidden_states.contiguous(), tp.pg
    if collectives.is_gloo(pg):
        return _gloo_gathered_matmul(hidden_states, multiply, pg, meanwhile)
    pieces = native_pieces(len(hidden_states), pg.size(), is_covered)
    call = collectives.ring_call("all_gather", pg.size() * hidden_states.nbytes, pg)
    gathers = [collectives.all_gather(hidden_states[piece], pg, overlap=True, call=call) for piece in pieces]
    meanwhile()
    if len(pieces) == 1:
        return multiply(gathers[0]()), gathers[0]
    product = hidden_states.new_empty(pg.size() * len(hidden_states), multiply.width)
    for piece, gather in zip(pieces, gathers, strict=True):
        multiply(_by_rank(gather(), pg), out=_by_rank(product, pg)[:, piece])
    return product, lambda: torch.cat([_by_rank(gather(), pg) for gather in gathers], 1).flatten(0, 1)


def reduced_matmul(full: Tensor, multiply: Matmul, tp: TensorParallel, *, is_covered: bool = False) -> AsyncTensor:
    """Multiply the full sequence and sum over the group. Work done before the wait overlaps with the last piece."""
    pg = tp.pg
    if not (tp.overlap and pg.size() > 1):
        return tp.reduce(multiply(full))
    if not collectives.is_gloo(pg):
        pieces = native_pieces(len(full) // tp.shards, tp.shards, is_covered)
    elif tp.sequence_parallel:
        return _gloo_scattered_matmul(full, multiply, pg)
    else:
        pieces = gloo_pieces(len(full))
    if len(pieces) == 1:
        return tp.reduce(multiply(full))
    return (_scatter_in_pieces if tp.sequence_parallel else _all_reduce_in_pieces)(full, multiply, pg, pieces)


def _all_reduce_in_pieces(full: Tensor, multiply: Matmul, pg: ProcessGroup, pieces: list[slice]) -> AsyncTensor:
    product = full.new_empty(len(full), multiply.width)
    call = collectives.ring_call("all_reduce", product.nbytes, pg)
    sums = [
        collectives.all_reduce(multiply(full[piece], out=product[piece]), pg, overlap=True, call=call)
        for piece in pieces
    ]
    return collectives.after(sums, product)


def _scatter_in_pieces(full: Tensor, multiply: Matmul, pg: ProcessGroup, pieces: list[slice]) -> AsyncTensor:
    hidden_states = full.new_empty(collectives.shard_length(len(full), pg), multiply.width)
    call = collectives.ring_call("reduce_scatter", pg.size() * hidden_states.nbytes, pg)
    sums = []
    for piece in pieces:
        terms = multiply(_by_rank(full, pg)[:, piece]).flatten(0, 1)
        sums.append(collectives.reduce_scatter(terms, pg, overlap=True, call=call, out=hidden_states[piece]))
    return collectives.after(sums, hidden_states)


def _by_rank(rows: Tensor, pg: ProcessGroup) -> Tensor:
    return rows.unflatten(0, (pg.size(), -1))


def _gloo_gathered_matmul(
    hidden_states: Tensor, multiply: Matmul, pg: ProcessGroup, meanwhile: Callable[[], None]
) -> tuple[Tensor, AsyncTensor]:
    """Overlap the matmul with sends to one peer at a time. On gloo that overlaps best, and a send is cheap."""
    full = hidden_states.new_empty(pg.size() * len(hidden_states), hidden_states.shape[1])
    product = hidden_states.new_empty(len(full), multiply.width)
    slots, results = full.chunk(pg.size()), product.chunk(pg.size())
    steps = _gloo_steps(len(hidden_states), pg)
    call = collectives.ring_call("all_gather", full.nbytes, pg)
    transfer = gloo.P2PBatch(call, pg, [[(slots[source][piece], source)] for piece, source, _ in steps])
    waits = [transfer.step([(hidden_states[piece], target)]) for piece, _, target in steps]
    slots[pg.rank()].copy_(hidden_states)
    multiply(hidden_states, out=results[pg.rank()])
    meanwhile()
    for wait, (piece, source, _) in zip(waits, steps, strict=True):
        wait()
        multiply(slots[source][piece], out=results[source][piece])
    return product, lambda: full


def _gloo_scattered_matmul(full: Tensor, multiply: Matmul, pg: ProcessGroup) -> AsyncTensor:
    rows = collectives.shard_length(len(full), pg)
    slots, steps = full.chunk(pg.size()), _gloo_steps(rows, pg)
    received = full.new_empty(pg.size() - 1, rows, multiply.width)
    call = collectives.ring_call("reduce_scatter", pg.size() * received[0].nbytes, pg)
    incoming = [[(received[source - (source > pg.rank())][piece], source)] for piece, source, _ in steps]
    transfer = gloo.P2PBatch(call, pg, incoming)
    waits = [transfer.step([(multiply(slots[target][piece]), target)]) for piece, _, target in steps]
    local = multiply(slots[pg.rank()])

    def finish() -> Tensor:
        for wait in waits:
            wait()
        return local.add_(gloo.total(received))

    return finish


def _gloo_steps(rows: int, pg: ProcessGroup) -> list[tuple[slice, int, int]]:
    """Each step's rows of a shard, the rank to receive from and the rank to send to. A step uses every link once."""
    size, rank = pg.size(), pg.rank()
    pieces = gloo_pieces(rows, size)
    return [(piece, (rank - hop) % size, (rank + hop) % size) for hop in range(1, size) for piece in pieces]
