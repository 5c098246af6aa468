"""Which queries meet which keys: the mask of packed causal documents, as dense tiles or as ranges of keys."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ds_tp.kernels.attention.interface import AttentionTile
from ds_tp.sharding.splits import overlap


class _Segment(NamedTuple):
    """Tokens of one document that lie side by side in both the full sequence and a shard."""

    tokens: range
    shift: int

    def local(self, start: int, stop: int) -> slice:
        return slice(start + self.shift, stop + self.shift)


def plan_tiles(
    edges: Sequence[Sequence[int]], query_chunks: Sequence[range], key_chunks: Sequence[range], window: int | None
) -> list[AttentionTile]:
    """The tiles between two shards, causal ones first. Fully masked ones are left out.

    `edges` holds each row's document starts and then its length. A shard is its chunks, in rising order.
    """
    tiles: list[AttentionTile] = []
    first = 0
    for row_edges, alike in groupby(edges):
        rows = slice(first, first + len(list(alike)))
        first = rows.stop
        for start, stop in pairwise(row_edges):
            queries, keys = _segments(range(start, stop), query_chunks), _segments(range(start, stop), key_chunks)
            if window is not None and stop - start > window:
                tiles += (tile for query in queries for key in keys for tile in _windowed(rows, query, key, window))
            elif queries and keys:
                tiles += _unwindowed(rows, queries, keys)
    return sorted(tiles, key=lambda tile: not tile.causal)


def visible_keys(
    edges: Sequence[Sequence[int]], query_chunks: Sequence[range], key_chunks: Sequence[range], window: int | None
) -> tuple[Tensor, Tensor]:
    """The same mask as the start and stop of the keys that each query sees, with each shard's rows end to end."""
    offsets = torch.arange(len(edges)).unsqueeze(1) * edges[0][-1]
    queries, keys = (
        (offsets + torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in chunks])).flatten()
        for chunks in (query_chunks, key_chunks)
    )
    starts = torch.cat([offset + torch.tensor(row[:-1]) for offset, row in zip(offsets, edges, strict=True)])
    earliest = starts[torch.searchsorted(starts, queries, right=True) - 1]
    if window is not None:
        earliest = earliest.maximum(queries - window + 1)
    return torch.searchsorted(keys, earliest), torch.searchsorted(keys, queries, right=True)


def _segments(document: range, chunks: Sequence[range]) -> list[_Segment]:
    offsets = accumulate(map(len, chunks), initial=0)
    segments = (
        _Segment(overlap(document, chunk), at - chunk.start) for chunk, at in zip(chunks, offsets, strict=False)
    )
    return [segment for segment in segments if segment.tokens]


def _joined(segments: Sequence[_Segment]) -> slice:
    # A shard keeps the order of the sequence, so a document's segments are neighbours in it.
    return slice(segments[0].tokens.start + segments[0].shift, segments[-1].tokens.stop + segments[-1].shift)


def _unwindowed(rows: slice, queries: list[_Segment], keys: list[_Segment]) -> Iterator[AttentionTile]:
    if queries == keys:
        yield AttentionTile(rows, _joined(queries), _joined(keys), causal=True)
        return
    for earlier, alike in groupby(queries, lambda query: [k for k in keys if k.tokens.stop <= query.tokens.start]):
        if earlier:
            yield AttentionTile(rows, _joined(list(alike)), _joined(earlier))


def _windowed(rows: slice, query: _Segment, key: _Segment, window: int) -> Iterator[AttentionTile]:
    queries, keys = query.tokens, key.tokens
    if query == key:
        yield AttentionTile(rows, _joined([query]), _joined([key]), True, window - 1 if len(keys) > window else None)
    elif keys.stop <= queries.start:
        sees_all = overlap(queries, range(keys.start + window))
        sees_some = overlap(queries, range(keys.start + window, keys.stop + window - 1))
        if sees_all:
            yield AttentionTile(rows, query.local(sees_all.start, sees_all.stop), _joined([key]))
        if sees_some:
            seen = key.local(sees_some.start - window + 1, keys.stop)
            yield AttentionTile(rows, query.local(sees_some.start, sees_some.stop), seen, window_left=0)
