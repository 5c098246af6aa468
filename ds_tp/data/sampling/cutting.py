"""Which tokens of a corpus each sample holds."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data.corpus import Corpus, Segment
from ds_tp.data.file_array import FileArray
from ds_tp.data.sampling.packing import PackedSamples
from ds_tp.errors import UserError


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
    """A corpus as samples, and what that did to its rows."""

    corpus: Corpus
    samples: ConsecutiveSamples | PackedSamples
    texts_cut: int  # rows of plain text that packing spread over several samples
    overlong: int  # rows to which `data.overlong` applied
    excess: int  # their tokens beyond `seq_len`


def cut_corpus(corpus: Corpus, config: DataConfig) -> Cut:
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
    rows = sum(len(cut.corpus.bounds) - 1 for cut in cuts)
    if config.overlong == "split":
        outcome = f"are longer than {config.seq_len:,} tokens and were split into several samples"
    else:
        excess = sum(cut.excess for cut in cuts)
        outcome = f"were truncated to {config.seq_len:,} tokens, which leaves out {excess:,} tokens"
    counts = {
        "cross a sample's end as plain text, and continue in another as a new document": sum(c.texts_cut for c in cuts),
        outcome: sum(cut.overlong for cut in cuts),
    }
    return [f"{count:,} of {rows:,} rows {what}." for what, count in counts.items() if count]


def _stream_edges(corpus: Corpus, seq_len: int) -> range:
    """Every `seq_len` tokens. What is left at the end is a sample only if it has a target."""
    total = len(corpus.tokens)
    full = total - total % seq_len
    keep_rest = full < total and corpus.span(corpus.segment(full, total)).has_target()
    return range(0, full + keep_rest * seq_len + 1, seq_len)


def _too_long(corpus: Corpus, config: DataConfig, row: int) -> UserError:
    longest = max(
        int((stops - starts).max(initial=0, where=has_context | (not config.pack)))
        for _, starts, stops, has_context in corpus.row_blocks()
    )
    why = ", and a cut would part its answer from its context" if config.pack else ""
    other = " For plain text, data.pack=true also works." if not config.pack and corpus.has_context is None else ""
    return UserError(
        f"{corpus.locate(row)}: the row has {corpus.bounds[row + 1] - corpus.bounds[row]:,} tokens, but data.seq_len "
        f"is {config.seq_len:,}{why}. Raise it to {longest:,}, or set data.overlong to truncate or split.{other}"
    )
