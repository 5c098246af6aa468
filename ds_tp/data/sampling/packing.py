"""Packing rows into samples so that no row with context tokens, such as a chat, is cut.

Stored runs resume on these samples, so they must never change. They depend on the rows' lengths and on the data's
settings alone. They are worked out once, a window of rows at a time, and kept in the cache.
"""

import heapq
import json
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from struct import Struct

from ds_tp.config import DataConfig
from ds_tp.data.cache.entries import Cache, publish, reading
from ds_tp.data.corpus import Corpus, Segment
from ds_tp.data.file_array import FileArray

_BLOCK = 2**7  # consecutive rows
_WINDOW = 2**7  # blocks that are packed together
_LEAST_GAP = 1 / 64  # of a sample. To fill a smaller one is not worth cutting a text.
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
        if not entry.exists():
            with cache.building(entry) as draft:
                if not entry.exists():
                    _write(draft, corpus, config)
                    publish(draft, entry)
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
    """The rows of plain text that wait for a sample. They may be cut anywhere."""

    def __init__(self) -> None:
        self._parts: deque[Part] = deque()
        self._last_cut = -1
        self.tokens = self.rows_cut = 0

    def add(self, part: Part) -> None:
        self._parts.append(part)
        self.tokens += _length(part)

    def take(self, count: int) -> list[Part]:
        """The next `count` tokens, or all that are left."""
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
    """Rows with context are placed by best fit. Text fills the gaps between them, and then samples of its own."""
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
            if (gap := seq_len - sum(map(_length, sample))) >= max(2, _LEAST_GAP * seq_len):
                sample += texts.take(gap)
        yield from heapq.merge(samples, texts.samples(seq_len, partial=is_last), key=itemgetter(0))


def best_fit(parts: Iterable[Part], seq_len: int) -> list[list[Part]]:
    """Samples that hold the parts, each sorted. Looking ahead mostly needs fewer, but not always, so both are tried."""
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
    """The first row of each block, by window.

    `spread` draws each window from all over the corpus, so that long rows meet short ones even in a sorted file.
    """
    blocks = range(0, rows, _BLOCK)
    count = -(-len(blocks) // _WINDOW)
    return [blocks[n::count] if spread else blocks[n * _WINDOW : (n + 1) * _WINDOW] for n in range(count)]


def _rows(corpus: Corpus, blocks: range) -> Iterator[tuple[Part, bool]]:
    """The rows of these blocks, and whether each has context tokens."""
    for first in blocks:
        _, starts, stops, has_context = corpus.row_block(first, _BLOCK)
        parts = zip(range(first, first + len(starts)), starts.tolist(), stops.tolist(), strict=True)
        yield from zip(parts, has_context.tolist(), strict=True)


def _length(part: Part) -> int:
    return part[2] - part[1]
