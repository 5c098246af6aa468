"""Spans of tokens that all see each other, as an image's tokens do in Gemma 3.

Causal attention already covers each token's earlier keys. The later keys of its span are further tiles, which the ring
merges like any other. Within a chunk they form a strict upper triangle, which is causal when it is read backwards.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations
from typing import NamedTuple

import torch

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.attention.interface import AttentionTile
from ds_tp.sharding.ring import zigzag_chunks
from ds_tp.sharding.splits import overlap


class MutualSpan(NamedTuple):
    """Tokens of one document of a full row."""

    row: int
    tokens: range


class _Piece(NamedTuple):
    """The part of a span that lies in one chunk."""

    chunk_start: int  # in the full row
    ring_rank: int
    local: range


class _Pair(NamedTuple):
    row: int
    queries: _Piece
    keys: _Piece

    def hops(self, ring_size: int) -> int:
        return (self.queries.ring_rank - self.keys.ring_rank) % ring_size


def look_ahead_hops(split: SequenceSplit, spans: tuple[MutualSpan, ...]) -> set[int]:
    """The distances around the ring at which some rank's queries see later keys."""
    return {pair.hops(split.ring_size) for pair in _pairs(split, spans)}


def look_ahead_tiles(
    split: SequenceSplit, spans: tuple[MutualSpan, ...], device: torch.device
) -> dict[int, list[AttentionTile]]:
    """This rank's tiles by hop. Pairs of one shape between two chunks share a tile, and no token is in it twice."""
    alike = defaultdict(list)
    for pair in _pairs(split, spans):
        if pair.queries.ring_rank == split.ring_rank:
            alike[tuple((piece.chunk_start, len(piece.local)) for piece in (pair.queries, pair.keys))].append(pair)
    tiles = defaultdict(list)
    for pairs in alike.values():
        indices = zip(*(([row], queries.local, keys.local) for row, queries, keys in pairs), strict=True)
        rows, queries, keys = (to_device(torch.tensor(index), device) for index in indices)
        is_triangle = pairs[0].queries.chunk_start == pairs[0].keys.chunk_start
        tiles[pairs[0].hops(split.ring_size)].append(AttentionTile(rows, queries, keys, causal=is_triangle))
    return dict(tiles)


def _pairs(split: SequenceSplit, spans: tuple[MutualSpan, ...]) -> Iterator[_Pair]:
    for row, tokens in spans:
        pieces = sorted(_pieces(split, tokens))
        for piece in (piece for piece in pieces if len(piece.local) > 1):
            yield _Pair(row, piece._replace(local=piece.local[-2::-1]), piece._replace(local=piece.local[:0:-1]))
        yield from (_Pair(row, earlier, later) for earlier, later in combinations(pieces, 2))


def _pieces(split: SequenceSplit, tokens: range) -> Iterator[_Piece]:
    for ring_rank in range(split.ring_size):
        chunks = zigzag_chunks(split.length, split.ring_size, ring_rank)
        for chunk, offset in zip(chunks, accumulate(map(len, chunks), initial=0), strict=False):
            if common := overlap(tokens, chunk):
                shift = offset - chunk.start
                yield _Piece(chunk.start, ring_rank, range(common.start + shift, common.stop + shift))
