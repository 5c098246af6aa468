"""Matmuls with their collective cut into pieces, so that one piece is in flight while the next is multiplied.

A piece is the same rows of every rank's shard. So it takes one native collective, and one batched matmul that reads
or writes those rows where they lie. A collective `is_covered` if other matmuls, such as a wgrad, overlap it already.
Then it is not cut.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives, gloo
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.sharding.splits import gloo_pieces, native_pieces
from ds_tp.tensor_parallel.group import TensorParallel


def gathered_matmul(
    hidden_states: Tensor,
    matrix: Tensor,
    tp: TensorParallel,
    meanwhile: Callable[[], None] = lambda: None,
    *,
    is_covered: bool = False,
) -> tuple[Tensor, AsyncTensor]:
    """The whole sequence times `matrix`, and that whole sequence. `meanwhile` runs during an overlapped gather."""
    if not (tp.sequence_parallel and tp.overlap):
        whole = tp.gather(hidden_states)
        return whole() @ matrix, whole
    hidden_states, pg = hidden_states.contiguous(), tp.pg
    if collectives.is_gloo(pg):
        return _gloo_gathered_matmul(hidden_states, matrix, pg, meanwhile)
    pieces = native_pieces(len(hidden_states), pg.size(), is_covered)
    call = collectives.ring_call("all_gather", pg.size() * hidden_states.nbytes, pg)
    gathers = [collectives.all_gather(hidden_states[piece], pg, overlap=True, call=call) for piece in pieces]
    meanwhile()
    if len(pieces) == 1:
        return gathers[0]() @ matrix, gathers[0]
    product = hidden_states.new_empty(pg.size() * len(hidden_states), matrix.shape[1])
    for piece, gather in zip(pieces, gathers, strict=True):
        torch.bmm(_by_rank(gather(), pg), matrix.expand(pg.size(), -1, -1), out=_by_rank(product, pg)[:, piece])
    return product, lambda: torch.cat([_by_rank(gather(), pg) for gather in gathers], 1).flatten(0, 1)


def reduced_matmul(whole: Tensor, matrix: Tensor, tp: TensorParallel, *, is_covered: bool = False) -> AsyncTensor:
    """`whole @ matrix`, summed over the group. Work done before the wait overlaps with the last piece."""
    pg = tp.pg
    if not (tp.overlap and pg.size() > 1):
        return tp.reduce(whole @ matrix)
    if not collectives.is_gloo(pg):
        pieces = native_pieces(len(whole) // tp.shards, tp.shards, is_covered)
    elif tp.sequence_parallel:
        return _gloo_scattered_matmul(whole, matrix, pg)
    else:
        pieces = gloo_pieces(len(whole))
    if len(pieces) == 1:
        return tp.reduce(whole @ matrix)
    return (_scatter_in_pieces if tp.sequence_parallel else _all_reduce_in_pieces)(whole, matrix, pg, pieces)


def _all_reduce_in_pieces(whole: Tensor, matrix: Tensor, pg: ProcessGroup, pieces: list[slice]) -> AsyncTensor:
    product = whole.new_empty(len(whole), matrix.shape[1])
    call = collectives.ring_call("all_reduce", product.nbytes, pg)
    sums = [
        collectives.all_reduce(torch.mm(whole[piece], matrix, out=product[piece]), pg, overlap=True, call=call)
        for piece in pieces
    ]
    return collectives.after(sums, product)


def _scatter_in_pieces(whole: Tensor, matrix: Tensor, pg: ProcessGroup, pieces: list[slice]) -> AsyncTensor:
    hidden_states = whole.new_empty(collectives.shard_length(len(whole), pg), matrix.shape[1])
    call = collectives.ring_call("reduce_scatter", pg.size() * hidden_states.nbytes, pg)
    sums = []
    for piece in pieces:
        terms = torch.bmm(_by_rank(whole, pg)[:, piece], matrix.expand(pg.size(), -1, -1)).flatten(0, 1)
        sums.append(collectives.reduce_scatter(terms, pg, overlap=True, call=call, out=hidden_states[piece]))
    return collectives.after(sums, hidden_states)


def _by_rank(rows: Tensor, pg: ProcessGroup) -> Tensor:
    return rows.unflatten(0, (pg.size(), -1))


def _gloo_gathered_matmul(
    hidden_states: Tensor, matrix: Tensor, pg: ProcessGroup, meanwhile: Callable[[], None]
) -> tuple[Tensor, AsyncTensor]:
    whole = hidden_states.new_empty(pg.size() * len(hidden_states), hidden_states.shape[1])
    product = hidden_states.new_empty(len(whole), matrix.shape[1])
    slots, results = whole.chunk(pg.size()), product.chunk(pg.size())
    steps = _gloo_steps(len(hidden_states), pg)
    call = collectives.ring_call("all_gather", whole.nbytes, pg)
    transfer = gloo.P2PBatch(call, pg, [[(slots[source][piece], source)] for piece, source, _ in steps])
    waits = [transfer.step([(hidden_states[piece], target)]) for piece, _, target in steps]
    slots[pg.rank()].copy_(hidden_states)
    torch.mm(hidden_states, matrix, out=results[pg.rank()])
    meanwhile()
    for wait, (piece, source, _) in zip(waits, steps, strict=True):
        wait()
        torch.mm(slots[source][piece], matrix, out=results[source][piece])
    return product, lambda: whole


def _gloo_scattered_matmul(whole: Tensor, matrix: Tensor, pg: ProcessGroup) -> AsyncTensor:
    rows = collectives.shard_length(len(whole), pg)
    slots, steps = whole.chunk(pg.size()), _gloo_steps(rows, pg)
    received = whole.new_empty(pg.size() - 1, rows, matrix.shape[1])
    call = collectives.ring_call("reduce_scatter", pg.size() * received[0].nbytes, pg)
    incoming = [[(received[source - (source > pg.rank())][piece], source)] for piece, source, _ in steps]
    transfer = gloo.P2PBatch(call, pg, incoming)
    waits = [transfer.step([(slots[target][piece] @ matrix, target)]) for piece, _, target in steps]
    own = slots[pg.rank()] @ matrix

    def finish() -> Tensor:
        for wait in waits:
            wait()
        return own.add_(gloo.total(received))

    return finish


def _gloo_steps(rows: int, pg: ProcessGroup) -> list[tuple[slice, int, int]]:
    """(rows of a shard, the rank we receive from, the rank we send to): each step uses every link once."""
    size, rank = pg.size(), pg.rank()
    pieces = gloo_pieces(rows, size)
    return [(piece, (rank - hop) % size, (rank + hop) % size) for hop in range(1, size) for piece in pieces]
