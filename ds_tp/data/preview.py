"""Showing samples as the model sees them, for `ds-tp tokenize --show`."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Literal, NamedTuple

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.corpus import TokenSpan
from ds_tp.data.dataset import Dataset

Decode = Callable[[Sequence[int]], str]

_TOKENS_COUNTED = 2**24
_SAMPLES_COUNTED = 2**14
_DECODED_BEHIND = 4  # tokens of context, or the first token might lose its space or part of a character
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class Line(NamedTuple):
    kind: Literal["document", "trained", "context", "labels", "padding"]
    text: str


def describe_shares(dataset: Dataset, seq_len: int) -> str:
    """Say how much of the data is trained on, context and padding. For a large data set, this is an estimate."""
    count = min(len(dataset), _SAMPLES_COUNTED, max(_TOKENS_COUNTED // seq_len, 1))
    indices = np.random.default_rng(0).choice(len(dataset), count, replace=False)
    trained = tokens = 0
    for span in map(dataset.span, indices):
        trained, tokens = trained + int(span.targets().sum()), tokens + len(span.input_ids)
    total = count * seq_len
    counts = {"trained on": trained, "context": tokens - trained, "padding": total - tokens}
    shares = ", ".join(f"{number / total:.1%} {name}" for name, number in counts.items())
    return shares if count == len(dataset) else f"{shares} (in {count:,} samples drawn at random)"


def sample_lines(dataset: Dataset, index: int, seq_len: int, decode: Decode) -> Iterator[Line]:
    """Yield the lines that show sample `index`: each document, its trained and context text, and the padding."""
    span = dataset.span(index)
    for start, stop in pairwise([*np.flatnonzero(span.position_ids == 0).tolist(), len(span.input_ids)]):
        yield Line("document", f"{dataset.locate(index, range(start, start + 1))[0]}; {stop - start:,} tokens")
        yield from _document_lines(TokenSpan(*(values[start:stop] for values in span)), decode)
    if padding := seq_len - len(span.input_ids):
        yield Line("padding", f"{padding:,} tokens")


def _document_lines(document: TokenSpan, decode: Decode) -> Iterator[Line]:
    tokens, start = document.input_ids.tolist(), 0
    for is_trained, run in groupby(document.targets().tolist()):
        stop = start + len(list(run))
        behind = max(start - _DECODED_BEHIND, 0)
        text = decode(tokens[behind:stop])
        text = text[len(commonprefix([text, decode(tokens[behind:start])])) :]  # noqa: RUF071
        yield from _lines("trained" if is_trained else "context", text.rstrip("\ufffd") if stop < len(tokens) else text)
        labels = document.labels[start:stop].tolist()
        if is_trained and labels != tokens[start:stop]:
            yield from _lines("labels", decode([label for label in labels if label != IGNORE_INDEX]))
        start = stop


def _lines(kind: Literal["trained", "context", "labels"], text: str) -> Iterator[Line]:
    """Split text into lines, and escape line breaks and control characters so that they cannot affect the terminal."""
    text = _CONTROL.sub(lambda control: ascii(control[0])[1:-1], text)
    *complete, rest = text.split("\n")
    yield from (Line(kind, f"{line}\\n") for line in complete)
    if rest:
        yield Line(kind, rest)
