"""Deciding which tokens of a corpus each sample holds.

Plain text is cut every `seq_len` tokens. Rows with context tokens, such as chats, are packed by best fit so that none
is split. That packing is computed once, a window of rows at a time, and cached.

Stored runs resume on these samples, so they must never change. They depend only on the rows' lengths and on the `data`
settings.
"""

import heapq
import json
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from struct import Struct
from typing import NamedTuple

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data.cache.entries import Cache, reading
from ds_tp.data.corpus import Corpus, FileArray, Segment
from ds_tp.errors import UserError

_BLOCK = 2**7  # consecutive rows
_WINDOW = 2**7  # blocks that are packed together
_MIN_GAP = 1 / 64  # of a sample. A smaller gap is not worth splitting a document for.
_PART = Struct("<3q")

Part = tuple[int, int, int]
"""A row, and where some of its tokens start and stop in the corpus."""


class PackedSamples:
    """The samples of a corpus, each a list of segments.

    Attributes:
        texts_cut: how many rows of plain text are spread over several samples.
        mixes_rows: whether any sample holds several rows.
    """

    def __init__(self, corpus: Corpus, config: DataConfig) -> None:
        cache = Cache(config.cache_dir)
        entry = cache.entry("packing", corpus.fingerprint, config.seq_len, config.overlong, config.shuffle)
        cache.build_once(entry, lambda draft: _write(draft, corpus, config))
        with reading(entry):
            counts = json.loads((entry / "manifest.json").read_text())
            self._firsts = FileArray(entry / "samples.bin", "<i8", counts["samples"] + 1)
            self._parts = FileArray(entry / "parts.bin", "<i8", 3 * counts["parts"])
            self.texts_cut: int = counts["texts_cut"]
            self.mixes_rows: bool = counts["parts"] > counts["samples"]

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def __getitem__(self, index: int) -> list[Segment]:
        first, end = self._firsts[index : index + 2].tolist()
        parts = self._parts[3 * first : 3 * end].reshape(-1, 3).tolist()
        return [Segment(range(row, row + 1), start, stop) for row, start, stop in parts]


def _write(folder: Path, corpus: Corpus, config: DataConfig) -> None:
    texts, samples, parts = _TextStream(), 0, 0
    with (folder / "samples.bin").open("wb") as firsts, (folder / "parts.bin").open("wb") as file:
        for sample in _pack(corpus, config, texts):
            firsts.write(parts.to_bytes(8, "little"))
            file.writelines(_PART.pack(*part) for part in sample)
            samples, parts = samples + 1, parts + len(sample)
        firsts.write(parts.to_bytes(8, "little"))
    counts = {"samples": samples, "parts": parts, "texts_cut": texts.rows_cut}
    (folder / "manifest.json").write_text(json.dumps(counts) + "\n")


class _TextStream:
    """A queue of the plain-text rows that are not in a sample yet. They may be split anywhere."""

    def __init__(self) -> None:
        self._parts: deque[Part] = deque()
        self._last_cut = -1
        self.tokens = self.rows_cut = 0

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self.tokens += _length(part)

    def take(self, count: int) -> list[Part]:
        """Remove and return the next `count` tokens, or all that are left."""
        taken = []
        while count and self._parts:
            row, start, stop = self._parts.popleft()
            if stop - start > count:
                self._parts.appendleft((row, start + count, stop))
                self.rows_cut += row != self._last_cut
                self._last_cut, stop = row, start + count
            taken.append((row, start, stop))
            count -= stop - start
            self.tokens -= stop - start
        return taken

    def samples(self, seq_len: int, *, partial: bool) -> Iterator[list[Part]]:
        while self.tokens >= (1 if partial else seq_len):
            yield self.take(seq_len)


def _pack(corpus: Corpus, config: DataConfig, texts: _TextStream) -> Iterator[list[Part]]:
    """Pack the rows that have context by best fit. Plain text fills the gaps, and the rest of it makes new samples."""
    seq_len, waiting = config.seq_len, list[Part]()
    windows = _windows(len(corpus.bounds) - 1, spread=config.shuffle)
    for window in windows:
        for (row, start, stop), has_context in _rows(corpus, window):
            if not has_context:
                texts.add((row, start, stop))
            elif stop - start <= seq_len or config.overlong == "truncate":
                waiting.append((row, start, min(stop, start + seq_len)))
            else:
                waiting += ((row, cut, min(stop, cut + seq_len)) for cut in range(start, stop, seq_len))
        samples, is_last = best_fit(waiting, seq_len), window is windows[-1]
        waiting = samples.pop() if samples and not is_last else []  # the leftovers join the next window
        samples.sort()
        for sample in samples:
            if (gap := seq_len - sum(map(_length, sample))) >= max(2, _MIN_GAP * seq_len):
                sample += texts.take(gap)
        yield from heapq.merge(samples, texts.samples(seq_len, partial=is_last), key=itemgetter(0))


def best_fit(parts: Iterable[Part], seq_len: int) -> list[list[Part]]:
    """Pack the parts into samples. Looking ahead usually needs fewer samples, but not always, so both are tried."""
    by_length = sorted(parts, key=lambda part: (_length(part), -part[1]))  # of equal ones, the earliest is taken first
    return min((_fill(by_length.copy(), seq_len, look_ahead) for look_ahead in (False, True)), key=len)


def _fill(left: list[Part], seq_len: int, look_ahead: bool) -> list[list[Part]]:
    """Fill one sample after another, each time with the longest part that still fits.

    `look_ahead`: where that part would leave a gap too small for any other, take two shorter ones if they fit better.
    """
    lengths, samples = list(map(_length, left)), []
    while left:
        sample, room = list[Part](), seq_len
        while (best := bisect_right(lengths, room) - 1) >= 0:
            closes_sample = look_ahead and sample and room - lengths[best] < lengths[0]
            if closes_sample and (first := bisect_right(lengths, room - lengths[0]) - 1) > 0:
                second = bisect_right(lengths, room - lengths[first], hi=first) - 1
                best = first if lengths[first] + lengths[second] > lengths[best] else best
            room -= lengths.pop(best)
            sample.append(left.pop(best))
        samples.append(sorted(sample))
    return samples


def _windows(rows: int, *, spread: bool) -> list[range]:
    """Group the blocks of rows into windows, giving each block by its first row.

    `spread` draws each window from all over the corpus, so that long rows meet short ones even in a sorted file.
    """
    blocks = range(0, rows, _BLOCK)
    count = -(-len(blocks) // _WINDOW)
    return [blocks[n::count] if spread else blocks[n * _WINDOW : (n + 1) * _WINDOW] for n in range(count)]


def _rows(corpus: Corpus, blocks: range) -> Iterator[tuple[Part, bool]]:
    """Yield the rows of these blocks, and whether each has context tokens."""
    for first in blocks:
        _, starts, stops, has_context = corpus.row_block(first, _BLOCK)
        parts = zip(range(first, first + len(starts)), starts.tolist(), stops.tolist(), strict=True)
        yield from zip(parts, has_context.tolist(), strict=True)


def _length(part: Part) -> int:
    return part[2] - part[1]


class ConsecutiveSamples:
    """Sample `i` holds the tokens from `edges[i]` to `edges[i + 1]`, or the first `seq_len` of them."""

    def __init__(self, corpus: Corpus, edges: np.ndarray | FileArray | range, config: DataConfig) -> None:
        self._corpus, self._edges, self._seq_len, self._pack = corpus, edges, config.seq_len, config.pack

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> list[Segment]:
        start, stop = map(int, self._edges[index : index + 2])
        return [self._corpus.segment(start, min(stop, start + self._seq_len, len(self._corpus.tokens)))]

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether any sample holds several rows."""
        return self._pack and any((block.starts % self._seq_len).any() for block in self._corpus.row_blocks())


class Cut(NamedTuple):
    """The samples of a corpus, with counts of the rows that had to be split or truncated."""

    corpus: Corpus
    samples: ConsecutiveSamples | PackedSamples
    texts_cut: int  # rows of plain text that packing spread over several samples
    overlong: int  # rows to which `data.overlong` applied
    excess: int  # their tokens beyond `seq_len`


def cut_corpus(corpus: Corpus, config: DataConfig) -> Cut:
    """Cut a corpus into samples, as the `data` settings ask."""
    seq_len = config.seq_len
    crossing = crossing_with_context = overlong = excess = 0
    splits = []
    for first, starts, stops, has_context in corpus.row_blocks():
        crosses = starts % seq_len + (stops - starts) > seq_len
        crossing += int(crosses.sum())
        crossing_with_context += int((crosses & has_context).sum())
        rows = np.flatnonzero((stops - starts > seq_len) & (has_context | (not config.pack)))
        overlong, excess = overlong + len(rows), excess + int((stops - starts - seq_len)[rows].sum())
        if len(rows) and config.overlong == "refuse":
            raise _too_long(corpus, config, first + int(rows[0]))
        if config.overlong == "split" and not config.pack:
            splits += [np.arange(starts[row] + seq_len, stops[row], seq_len) for row in rows]
    if not config.pack:
        edges = np.sort(np.concatenate([corpus.bounds[:], *splits])) if splits else corpus.bounds
        return Cut(corpus, ConsecutiveSamples(corpus, edges, config), 0, overlong, excess)
    if crossing_with_context:
        packed = PackedSamples(corpus, config)
        return Cut(corpus, packed, packed.texts_cut, overlong, excess)
    return Cut(corpus, ConsecutiveSamples(corpus, _stream_edges(corpus, seq_len), config), crossing, 0, 0)


def cut_notices(cuts: list[Cut], config: DataConfig) -> list[str]:
    """Tell the user how many rows were split or truncated."""
    rows = sum(len(cut.corpus.bounds) - 1 for cut in cuts)
    if config.overlong == "split":
        outcome = f"are longer than {config.seq_len:,} tokens and were split into several samples"
    else:
        excess = sum(cut.excess for cut in cuts)
        outcome = f"were truncated to {config.seq_len:,} tokens, which leaves out {excess:,} tokens"
    counts = {
        "of plain text were split across samples; each part is a separate document": sum(c.texts_cut for c in cuts),
        outcome: sum(cut.overlong for cut in cuts),
    }
    return [f"{count:,} of {rows:,} rows {what}." for what, count in counts.items() if count]


def _stream_edges(corpus: Corpus, seq_len: int) -> range:
    """Cut every `seq_len` tokens. The remainder becomes a sample only if it has a token to train on."""
    total = len(corpus.tokens)
    full = total - total % seq_len
    keep_rest = full < total and corpus.span(corpus.segment(full, total)).has_target()
    return range(0, full + keep_rest * seq_len + 1, seq_len)


def _too_long(corpus: Corpus, config: DataConfig, row: int) -> UserError:
    longest = max(
        int((stops - starts).max(initial=0, where=has_context | (not config.pack)))
        for _, starts, stops, has_context in corpus.row_blocks()
    )
    why = ", and splitting it would separate its answer from its context" if config.pack else ""
    other = " For plain text, data.pack=true also works." if not config.pack and corpus.has_context is None else ""
    return UserError(
        f"{corpus.locate(row)}: the row has {corpus.bounds[row + 1] - corpus.bounds[row]:,} tokens, but data.seq_len "
        f"is {config.seq_len:,}{why}. Raise it to {longest:,}, or set data.overlong to truncate or split.{other}"
    )
