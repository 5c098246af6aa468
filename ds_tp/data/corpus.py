"""A corpus: rows of tokens, stored end to end in files. Every source becomes one before it is cut into samples."""

import os
import resource
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import RunError

_KEPT_OPEN: "weakref.WeakSet[FileArray]" = weakref.WeakSet()
_ROWS_AT_ONCE = 2**14


class DataFileError(RunError):
    """A data file changed or vanished during a run. The run's state is still valid, and can be saved."""


class FileArray:
    """An array of `size` values of `dtype`, starting at byte `offset` of a file, and read on demand.

    It does not use mmap, which holds a descriptor, and kills the process if the file shrinks. Files stay open until
    they take a quarter of `ulimit -n`. Any others are opened for each read.
    """

    def __init__(self, path: Path, dtype: str | np.dtype, size: int | None = None, offset: int = 0) -> None:
        self.path, self.dtype, self._offset = path, np.dtype(dtype), offset
        self._absolute_path = path.absolute()
        self._kept: int | None = None
        stored = (path.stat().st_size - offset) // self.dtype.itemsize
        self._size = stored if size is None else size
        if stored < self._size:
            raise ValueError(f"{path.name} holds {stored:,} values, not {size:,}")
        if len(_KEPT_OPEN) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            self._kept = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._kept)
            _KEPT_OPEN.add(self)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> np.ndarray: ...
    def __getitem__(self, index: int | slice) -> int | np.ndarray:
        indices = range(self._size)[index]
        if isinstance(indices, int):
            return self._read(indices, indices + 1).item()
        return self._read(indices.start, indices.start + len(indices))

    def _read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        with self._descriptor() as descriptor:
            data = os.pread(descriptor, (stop - start) * size, self._offset + start * size)
        if len(data) < (stop - start) * size:
            raise self._changed()
        return np.frombuffer(data, self.dtype)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            if self._kept is not None:
                yield self._kept
            else:
                with self._absolute_path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise DataFileError(f"{self.path} can no longer be read: {error}") from error

    def _changed(self) -> DataFileError:
        return DataFileError(f"{self.path} was cut short during the run. Delete its folder to have it rebuilt.")


class TokenSpan(NamedTuple):
    """Consecutive tokens, with labels and positions that line up with them."""

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray

    def targets(self) -> np.ndarray:
        """Return a mask of the tokens that the loss counts. The first token of a document never is one."""
        return (self.labels != IGNORE_INDEX) & (self.position_ids != 0)

    def has_target(self) -> bool:
        return bool(self.targets().any())


class Segment(NamedTuple):
    """The tokens of a corpus from `start` to `stop`, and the rows that they belong to."""

    rows: range
    start: int
    stop: int


class RowBlock(NamedTuple):
    """The bounds of consecutive rows, starting with row `first`, and whether each has context tokens."""

    first: int
    starts: np.ndarray
    stops: np.ndarray
    has_context: np.ndarray


class Extra(NamedTuple):
    """An extra numeric field of the rows, such as a reward."""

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
    extras_missing_at: Mapping[str, str] = field(default_factory=dict)  # for a dropped field, a row that lacks it

    def span(self, segment: Segment) -> TokenSpan:
        """Read a segment. If it starts in the middle of a document, that document's positions restart at 0."""
        rows, start, stop = segment
        input_ids = self.tokens[start:stop].astype(np.int64)
        labels = input_ids if self.label_deltas is None else input_ids + self.label_deltas[start:stop]
        row_starts = np.asarray(self.bounds[rows.start : rows.stop])
        indices = np.arange(start, stop)
        positions = indices - row_starts[np.searchsorted(row_starts, indices, side="right") - 1]
        if self.position_deltas is not None:
            positions += self.position_deltas[start:stop]
        return TokenSpan(input_ids, labels, start_at_zero(positions))

    def segment(self, start: int, stop: int) -> Segment:
        """Return the segment of the tokens from `start` to `stop`."""
        first = bisect_right(self.bounds, start) - 1
        most = min(first + stop - start, len(self.bounds))  # no row is empty
        return Segment(range(first, bisect_left(self.bounds, stop, first, most)), start, stop)

    def row_lengths(self, segment: Segment) -> np.ndarray:
        """Return the number of the segment's tokens in each of its rows."""
        rows, start, stop = segment
        return np.diff(np.clip(self.bounds[rows.start : rows.stop + 1], start, stop))

    def document_lengths(self, segment: Segment) -> np.ndarray:
        """Return the length of each document in the segment. Only rows that give their own positions are read."""
        if self.position_deltas is None:
            return self.row_lengths(segment)
        return np.diff(np.flatnonzero(self.span(segment).position_ids == 0), append=segment.stop - segment.start)

    def extra_per_token(self, name: str, segment: Segment) -> np.ndarray:
        """Return an extra field's value for each token of the segment. A value per row is repeated."""
        extra = self.extras[name]
        if extra.per_token:
            return extra.values[segment.start : segment.stop]
        return np.repeat(extra.values[segment.rows.start : segment.rows.stop], self.row_lengths(segment))

    def row_block(self, first: int, count: int) -> RowBlock:
        bounds = np.asarray(self.bounds[first : first + count + 1])
        marks = np.zeros(len(bounds) - 1, bool) if self.has_context is None else self.has_context[first : first + count]
        return RowBlock(first, bounds[:-1], bounds[1:], marks)

    def row_blocks(self) -> Iterator[RowBlock]:
        """Yield all the rows, in blocks to limit memory."""
        return (self.row_block(first, _ROWS_AT_ONCE) for first in range(0, len(self.bounds) - 1, _ROWS_AT_ONCE))


def start_at_zero(positions: np.ndarray) -> np.ndarray:
    """Renumber the tokens before the first position 0, so that they form a document that starts at 0."""
    return np.where(np.logical_or.accumulate(positions == 0), positions, np.arange(len(positions)))


def token_dtype(vocab_size: int) -> str:
    """Return the dtype that token files usually have for a vocabulary of this size."""
    return "uint16" if vocab_size <= 2**16 else "uint32"
