"""Matmuls with their collective cut into pieces, so that one piece travels while the next is multiplied."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import Exchange, Parcel, Pending
from ds_tp.layout.pieces import matmul_pieces


@dataclass(frozen=True)
class TensorAxis:
    """How one layer talks to its tp group."""

    pg: ProcessGroup
    splits_sequence: bool
    overlap: bool
    regather: bool = False

    @property
    def gathers(self) -> bool:
        return self.shards > 1

    @property
    def shards(self) -> int:
        return self.pg.size() if self.splits_sequence else 1

    def sequence_dim(self, tokens: Tensor, requested: int) -> int:
        """The dimension to put first, so that the ranks' shards lie end to end."""
        if not self.gathers:
            return 0
        if requested % tokens.ndim == tokens.ndim - 1:
            raise ValueError(f"sequence_dim {requested} is the feature dimension of a {tuple(tokens.shape)} input.")
        return requested % tokens.ndim

    def gather(self, stream: Tensor) -> Pending:
        """The whole sequence."""
        return collectives.all_gather(stream, self.pg, overlap=self.overlap) if self.gathers else lambda: stream

    def reduce(self, partial: Tensor) -> Pending:
        """The sum of the ranks' terms, as the stream. It may overwrite `partial`."""
        reduction = collectives.reduce_scatter if self.splits_sequence else collectives.all_reduce
        return reduction(partial, self.pg, overlap=self.overlap)


def gathered_matmul(
    stream: Tensor, matrix: Tensor, axis: TensorAxis, meanwhile: Callable[[], None] = lambda: None
) -> tuple[Tensor, Tensor]:
    """The whole sequence times `matrix`, and that whole sequence. `meanwhile` runs if there is a gather to hide."""
    if not (axis.gathers and axis.overlap):
        whole = axis.gather(stream)()
        return whole @ matrix, whole
    stream = stream.contiguous()
    pg, rows = axis.pg, len(stream)
    whole = stream.new_empty(pg.size() * rows, stream.shape[1])
    product = stream.new_empty(len(whole), matrix.shape[1])
    slots, results = whole.chunk(pg.size()), product.chunk(pg.size())
    steps = _steps(rows, pg)
    call = collectives.ring_call("all_gather", whole.nbytes, pg)
    transfer = Exchange(call, pg, [[Parcel(slots[source][piece], source)] for piece, source, _ in steps])
    waits = [transfer.step([Parcel(stream[piece], target)]) for piece, _, target in steps]
    slots[pg.rank()].copy_(stream)
    torch.mm(stream, matrix, out=results[pg.rank()])
    meanwhile()
    for wait, (piece, source, _) in zip(waits, steps, strict=True):
        wait()
        torch.mm(slots[source][piece], matrix, out=results[source][piece])
    return product, whole


def reduced_matmul(whole: Tensor, matrix: Tensor, axis: TensorAxis) -> Pending:
    """`whole @ matrix`, summed over the group into the stream. Work done before the wait hides the last piece."""
    if axis.overlap and axis.pg.size() > 1:
        return (_scatter_in_pieces if axis.splits_sequence else _all_reduce_in_pieces)(whole, matrix, axis.pg)
    return axis.reduce(whole @ matrix)


def _all_reduce_in_pieces(whole: Tensor, matrix: Tensor, pg: ProcessGroup) -> Pending:
    product = whole.new_empty(len(whole), matrix.shape[1])
    call = collectives.ring_call("all_reduce", product.nbytes, pg)
    sums = [
        collectives.all_reduce(torch.mm(whole[piece], matrix, out=product[piece]), pg, overlap=True, call=call)
        for piece in matmul_pieces(len(whole))
    ]

    def finish() -> Tensor:
        for pending in sums:
            pending()
        return product

    return finish


def _scatter_in_pieces(whole: Tensor, matrix: Tensor, pg: ProcessGroup) -> Pending:
    rows = collectives.shard_length(len(whole), pg)
    slots, steps = whole.chunk(pg.size()), _steps(rows, pg)
    received = whole.new_empty(pg.size() - 1, rows, matrix.shape[1])
    call = collectives.ring_call("reduce_scatter", pg.size() * received[0].nbytes, pg)
    incoming = [[Parcel(received[source - (source > pg.rank())][piece], source)] for piece, source, _ in steps]
    transfer = Exchange(call, pg, incoming)
    waits = [transfer.step([Parcel(slots[target][piece] @ matrix, target)]) for piece, _, target in steps]
    own = slots[pg.rank()] @ matrix

    def finish() -> Tensor:
        for wait in waits:
            wait()
        return own.add_(collectives.total(received))

    return finish


def _steps(rows: int, pg: ProcessGroup) -> list[tuple[slice, int, int]]:
    """(rows of a shard, the rank we receive from, the rank we send to): each step uses every link once."""
    size, rank = pg.size(), pg.rank()
    pieces = matmul_pieces(rows, size)
    return [(piece, (rank - hop) % size, (rank + hop) % size) for hop in range(1, size) for piece in pieces]
