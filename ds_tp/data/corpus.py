"""Rows of tokens laid end to end: what every kind of source becomes before it is cut into samples."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.file_array import FileArray

_ROWS_AT_ONCE = 2**14


class TokenSpan(NamedTuple):
    """Consecutive tokens, with labels and positions that line up with them."""

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray

    def targets(self) -> np.ndarray:
        """Which tokens the loss counts. Nothing predicts the first token of a document."""
        return (self.labels != IGNORE_INDEX) & (self.position_ids != 0)

    def has_target(self) -> bool:
        return bool(self.targets().any())


class Segment(NamedTuple):
    """The tokens of a corpus from `start` to `stop`, and the rows that they belong to."""

    rows: range
    start: int
    stop: int


class RowBlock(NamedTuple):
    """Consecutive rows, from row `first` on."""

    first: int
    starts: np.ndarray
    stops: np.ndarray
    has_context: np.ndarray


class Extra(NamedTuple):
    """A further numeric field of the rows."""

    values: FileArray  # one per row, or one per token
    per_token: bool
    dtype: type[np.generic]  # in a sample
    fingerprint: str


@dataclass(frozen=True)
class Corpus:
    """Row `i` is `tokens[bounds[i]:bounds[i + 1]]`.

    Labels are kept as their difference from the tokens, and positions as their difference from 0, 1, 2... within the
    row, so that the usual corpus, in which both are zero, stores neither.
    """

    tokens: FileArray
    bounds: FileArray | range
    locate: Callable[[int], str]  # the file and line of a row, for messages
    fingerprint: str
    label_deltas: FileArray | None = None
    position_deltas: FileArray | None = None
    has_context: FileArray | None = None  # for each row, whether any of its labels is -100. None if no row's is
    notices: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    extras: Mapping[str, Extra] = field(default_factory=dict)
    extras_missing_at: Mapping[str, str] = field(default_factory=dict)  # a row that lacks a field which others have

    def span(self, segment: Segment) -> TokenSpan:
        """A document that began before the segment begins again at its start."""
        rows, start, stop = segment
        input_ids = self.tokens[start:stop].astype(np.int64)
        labels = input_ids if self.label_deltas is None else input_ids + self.label_deltas[start:stop]
        row_starts = np.asarray(self.bounds[rows.start : rows.stop])
        places = np.arange(start, stop)
        positions = places - row_starts[np.searchsorted(row_starts, places, side="right") - 1]
        if self.position_deltas is not None:
            positions += self.position_deltas[start:stop]
        return TokenSpan(input_ids, labels, start_at_zero(positions))

    def segment(self, start: int, stop: int) -> Segment:
        first = bisect_right(self.bounds, start) - 1
        most = min(first + stop - start, len(self.bounds))  # no row is empty
        return Segment(range(first, bisect_left(self.bounds, stop, first, most)), start, stop)

    def row_lengths(self, segment: Segment) -> np.ndarray:
        """How many of the segment's tokens each of its rows has."""
        rows, start, stop = segment
        return np.diff(np.clip(self.bounds[rows.start : rows.stop + 1], start, stop))

    def extra_per_token(self, name: str, segment: Segment) -> np.ndarray:
        """A further field for each of the segment's tokens. A row's one number is repeated."""
        extra = self.extras[name]
        if extra.per_token:
            return extra.values[segment.start : segment.stop]
        return np.repeat(extra.values[segment.rows.start : segment.rows.stop], self.row_lengths(segment))

    def row_block(self, first: int, count: int) -> RowBlock:
        bounds = np.asarray(self.bounds[first : first + count + 1])
        marks = np.zeros(len(bounds) - 1, bool) if self.has_context is None else self.has_context[first : first + count]
        return RowBlock(first, bounds[:-1], bounds[1:], marks)

    def row_blocks(self) -> Iterator[RowBlock]:
        """All rows, in blocks to bound the memory."""
        return (self.row_block(first, _ROWS_AT_ONCE) for first in range(0, len(self.bounds) - 1, _ROWS_AT_ONCE))


def start_at_zero(positions: np.ndarray) -> np.ndarray:
    """Number from 0 the tokens that come before the first start of a document."""
    return np.where(np.logical_or.accumulate(positions == 0), positions, np.arange(len(positions)))


def token_dtype(vocab_size: int) -> str:
    """The narrowest type that token files commonly use for such a vocabulary."""
    return "uint16" if vocab_size <= 2**16 else "uint32"
