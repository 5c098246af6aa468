"""Samples of a fixed length, read from one source or from a mixture of several."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.corpus import Corpus, Segment, TokenSpan
from ds_tp.data.sampling.order import Interleaving, samples_at
from ds_tp.data.sampling.packing import Cut, PackedSamples, cut_corpus, cut_notices
from ds_tp.data.sources.token_files import TokenFile

_MAX_SHARES_LISTED = 20


class Dataset:
    """Samples of `seq_len` tokens, read on demand from files. `open_dataset` makes one.

    Attributes:
        fingerprint: a hash of the rows' tokens, labels and positions, whatever files they came from.
        extras_fingerprints: a hash of each extra numeric field that all rows have.
        tokens: the number of tokens in the rows.
        notices: messages for the user, such as how many rows were split.
        stop_tokens: the tokens that end documents and answers, at which generation should stop.
        is_best_fit: whether packing changed the order of any rows, to avoid splitting those with context tokens.
    """

    def __init__(
        self, corpora: Sequence[Corpus], config: DataConfig, notices: Sequence[str] = (), *, cuts: Sequence[Cut] = ()
    ) -> None:
        """Cut the corpora into samples, unless their `cuts` are given."""
        self._seq_len, self.corpora = config.seq_len, corpora
        self.cuts = list(cuts) or [cut_corpus(corpus, config) for corpus in corpora]
        self._firsts = [0, *accumulate(len(cut.samples) for cut in self.cuts)]
        self.is_best_fit = any(isinstance(cut.samples, PackedSamples) for cut in self.cuts)
        self.fingerprint = hashlib.sha256("".join(corpus.fingerprint for corpus in corpora).encode()).hexdigest()
        self.extras_fingerprints = {
            name: " ".join(corpus.extras[name].fingerprint for corpus in corpora)
            for name in corpora[0].extras
            if all(name in corpus.extras for corpus in corpora)
        }
        self.tokens = sum(len(corpus.tokens) for corpus in corpora)
        self.stop_tokens = tuple(token for corpus in corpora for token in corpus.stop_tokens)
        self.notices = (*notices, *(n for corpus in corpora for n in corpus.notices), *cut_notices(self.cuts, config))

    def __len__(self) -> int:
        return self._firsts[-1]

    def order(self, first: int, count: int, *, shuffle: bool, seed: int) -> np.ndarray:
        """Return the indices of the next `count` samples, after training has read `first` of them."""
        return samples_at(np.arange(first, first + count), len(self), shuffle=shuffle, seed=seed)

    def read(self, indices: Sequence[int] | np.ndarray, *, extras: bool = False) -> dict[str, np.ndarray]:
        """Return the samples' `input_ids`, `labels` and `position_ids`, each int64 and `[len(indices), seq_len]`.

        Labels are not shifted, and -100 is not counted. A position of 0 starts a document. Padding is a separate
        document, of token 0 and label -100. `extras` adds the rows' extra numeric fields.
        """
        input_ids, labels, position_ids = np.zeros((3, len(indices), self._seq_len), dtype=np.int64)
        labels[:] = IGNORE_INDEX
        for slot, index in enumerate(indices):
            span = self.span(int(index))
            length = len(span.input_ids)
            input_ids[slot, :length], labels[slot, :length], position_ids[slot, :length] = span
            position_ids[slot, length:] = np.arange(self._seq_len - length)
        samples = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
        return samples | self._read_extras(indices) if extras else samples

    def span(self, index: int) -> TokenSpan:
        """Return sample `index`, without its padding."""
        corpus, segments = self._segments_of(index)
        return TokenSpan(*map(np.concatenate, zip(*map(corpus.span, segments), strict=True)))

    def document_lengths(self, index: int) -> list[int]:
        """Return the length of each document in sample `index`. As in `read`, any padding is the last."""
        corpus, segments = self._segments_of(index)
        lengths = [length for segment in segments for length in corpus.document_lengths(segment).tolist()]
        return [*lengths, padding] if (padding := self._seq_len - sum(lengths)) else lengths

    def locate(self, index: int, tokens: range | None = None) -> list[str]:
        """Return the file and line of each row in sample `index`, or only in these `tokens` of it."""
        corpus, segments = self._segments_of(index)
        rows = np.concatenate([np.repeat(segment.rows, corpus.row_lengths(segment)) for segment in segments])
        rows = rows if tokens is None else rows[tokens.start : tokens.stop]
        return [corpus.locate(row) for row in dict.fromkeys(rows.tolist())]

    def has_target(self) -> bool:
        """Whether the loss would count any token of any sample."""
        return any(self.span(index).has_target() for index in range(len(self)))

    def check_unchanged(self) -> None:
        """Raise `RunError` if a token file no longer holds the tokens that it was opened with."""
        for corpus in self.corpora:
            if isinstance(corpus.tokens, TokenFile):
                corpus.tokens.check_unchanged()

    def _read_extras(self, indices: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
        """Read the extra fields, each of shape `[len(indices)]`, or `[len(indices), seq_len]` if it is per token.

        A row's one number is repeated for each of its tokens if packing puts several rows in a sample.
        """
        places, batch = [self._segments_of(int(index)) for index in indices], {}
        for name, (per_token, dtype) in self._extras_kinds.items():
            batch[name] = np.zeros((len(indices), self._seq_len) if per_token else len(indices), dtype=dtype)
            for slot, (corpus, segments) in enumerate(places):
                if per_token:
                    values = np.concatenate([corpus.extra_per_token(name, segment) for segment in segments])
                    batch[name][slot, : len(values)] = values
                else:
                    batch[name][slot] = corpus.extras[name].values[segments[0].rows.start]
        return batch

    @cached_property
    def _extras_kinds(self) -> dict[str, tuple[bool, np.dtype]]:
        """For each extra field, whether samples have one value per token, and its dtype."""
        kinds = {}
        for name in self.extras_fingerprints:
            extras = [corpus.extras[name] for corpus in self.corpora]
            per_token = any(extra.per_token for extra in extras) or any(cut.samples.mixes_rows for cut in self.cuts)
            kinds[name] = per_token, np.result_type(*{extra.dtype for extra in extras})
        return kinds

    def extras_notices(self) -> list[str]:
        """Return warnings about the extra row fields that a `loss_fn` receives."""
        extras = [name for corpus in self.corpora for name in corpus.extras]
        missing_at = dict.fromkeys((name for name in extras if name not in self.extras_fingerprints), "every source")
        missing_at |= {name: place for corpus in self.corpora for name, place in corpus.extras_missing_at.items()}
        return [
            f"The field {name!r} is not passed to loss_fn, because it is not a number, or one per token, in {place}."
            for name, place in missing_at.items()
        ] + [
            f"loss_fn gets {name!r} once per token, because samples hold several rows. With data.pack=false it gets "
            "one per sample."
            for name, (per_token, _) in self._extras_kinds.items()
            if per_token and not any(corpus.extras[name].per_token for corpus in self.corpora)
        ]

    def _segments_of(self, index: int) -> tuple[Corpus, list[Segment]]:
        if not 0 <= index < len(self):
            raise IndexError(f"no sample {index} in a data set of {len(self)}")
        part = bisect_right(self._firsts, index) - 1
        return self.corpora[part], self.cuts[part].samples[index - self._firsts[part]]


class Concatenation(Dataset):
    """The samples of `data.sources`, one source after another. An epoch reads each once."""

    def __init__(self, parts: Sequence[Dataset], config: DataConfig) -> None:
        cuts = [cut for part in parts for cut in part.cuts]
        super().__init__([cut.corpus for cut in cuts], config, cuts=cuts)
        self.notices = tuple(
            f"{path}: {notice}" for path, part in zip(config.paths, parts, strict=True) for notice in part.notices
        )


class Mixture(Concatenation):
    """Several sources, interleaved so that each supplies samples in proportion to its weight."""

    def __init__(self, parts: Sequence[Dataset], config: DataConfig) -> None:
        super().__init__(parts, config)
        weights = [Fraction(str(source.weight or 1)) for source in config.sources or ()]
        total = sum(weights)
        shares = [weight / total for weight in weights]
        self._interleaving = Interleaving(shares)
        self._lengths = np.array([len(part) for part in parts])
        self._starts = self._lengths.cumsum() - self._lengths
        if len(parts) > 1:
            recipe = [f"{part.fingerprint} {share}" for part, share in zip(parts, shares, strict=True)]
            self.fingerprint = hashlib.sha256(" ".join(recipe).encode()).hexdigest()
        self.notices = (*self._describe_shares(config.paths, shares), *self.notices)

    def order(self, first: int, count: int, *, shuffle: bool, seed: int) -> np.ndarray:
        """Interleave the sources. Each is shuffled separately, and starts a new epoch when it runs out."""
        sources, places = self._interleaving.at(range(first, first + count))
        seeds = sources.astype(np.uint64) + np.uint64(seed % 2**64)
        return self._starts[sources] + samples_at(places, self._lengths[sources], shuffle=shuffle, seed=seeds)

    def _describe_shares(self, paths: list[str], shares: list[Fraction]) -> list[str]:
        passes = np.array(shares, dtype=float) * len(self) / self._lengths
        lines = [
            f"{path}: {float(share):.1%} of the samples, which is {count:.3g} passes over its {length:,} per epoch."
            for path, share, count, length in zip(paths, shares, passes, self._lengths, strict=True)
        ]
        if len(lines) <= _MAX_SHARES_LISTED:
            return lines
        extremes = lines[passes.argmin()], lines[passes.argmax()]
        return [f"Of {len(lines):,} sources, these get the fewest and the most passes:", *extremes]
