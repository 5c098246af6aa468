"""The zigzag order of ring attention, and which of its hops carry keys that some query attends to."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise


def zigzag_chunks(length: int, ring: int, place: int) -> list[range]:
    """Of 2n equal chunks, rank i of a ring of n holds i and 2n-1-i, which evens out causal attention's work."""
    if ring == 1:
        return [range(length)]
    size = length // (2 * ring)
    return [range(index * size, (index + 1) * size) for index in (place, 2 * ring - 1 - place)]


def attended_pairs(edges: Iterable[Sequence[int]], chunks: Sequence[range], window: int | None) -> float:
    """Count the query-key pairs that the queries in these chunks of each row attend to."""

    def in_prefix(tokens: int) -> float:
        span = min(window or tokens, tokens)
        return span * (tokens - (span - 1) / 2)

    return sum(
        in_prefix(min(stop, chunk.stop) - start) - in_prefix(max(start, chunk.start) - start)
        for row in edges
        for start, stop in pairwise(row)
        for chunk in chunks
        if start < chunk.stop and chunk.start < stop
    )


def live_hops(edges: Iterable[Sequence[int]], ring: int, window: int | None) -> list[int]:
    """The distances around the ring, from 0 up, at which some rank attends to some key.

    `edges` holds each row's document starts and then its length. Short documents and windows leave most hops empty.
    """
    hops, places = {0}, [*range(ring), *reversed(range(ring))]
    for row in edges if ring > 1 else ():
        size = row[-1] // (2 * ring)
        for chunk, place in enumerate(places):
            first = chunk * size  # of a chunk's tokens, this one sees furthest back
            earliest = max(row[bisect_right(row, first) - 1], 0 if window is None else first - window + 1)
            hops.update((place - source) % ring for source in places[earliest // size : chunk])
            if len(hops) == ring:
                return list(range(ring))
    return sorted(hops)
