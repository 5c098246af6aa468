"""From rows of text, messages or token ids to checked tokens."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.chat import encode_chat
from ds_tp.data.corpus import Span, start_at_zero
from ds_tp.data.readers import Row
from ds_tp.data.text import NoCutError, TextEncoder
from ds_tp.data.textfile import BLOCK, SURROGATE
from ds_tp.data.tokenizer import BYTES, load_tokenizer

_BATCH_CHARACTERS = 2**19
_BATCH_ROWS = 1024
_EMPTY = "Empty rows, left out"


class Piece(NamedTuple):
    """The tokens of a row, or of a part of a long one. None stands for the usual labels or positions."""

    row: Row
    tokens: np.ndarray
    labels: np.ndarray | None = None
    positions: np.ndarray | None = None
    starts_row: bool = True


class RowEncoder:
    """Encodes rows in order, and loads the tokenizer only when one needs it.

    Attributes:
        used_tokenizer: whether the tokens so far depend on the tokenizer.
        notes: how many rows each remark applies to.
    """

    def __init__(self, tokenizer: str | None, text_field: str, vocab_size: int) -> None:
        self._tokenizer_name, self._text_field, self._vocab_size = tokenizer, text_field, vocab_size
        # Rows often hold several forms. The most worked-out one wins, unless the user has named a field.
        self._fields = (
            ("input_ids", "messages", "text") if text_field == "text" else (text_field, "input_ids", "messages")
        )
        self.used_tokenizer = False
        self.notes: Counter[str] = Counter()

    def encode(self, rows: Iterable[Row]) -> Iterator[Piece]:
        """The pieces of the rows that are not empty."""
        batch: list[Row] = []
        characters = 0
        for row in rows:
            field = self._field(row)
            if field is None:
                self.notes[_EMPTY] += 1
                continue
            value = row.fields[field]
            is_short_text = field == self._text_field and isinstance(value, str) and len(value) <= BLOCK
            if is_short_text:
                batch.append(row._replace(fields={field: value}))
                characters += len(value)
            if not is_short_text or characters > _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield from self._short_texts(batch)
                batch, characters = [], 0
            if field != self._text_field:
                yield from self._labelled(row, field)
            elif not is_short_text:
                yield from self._long_text(row)
        yield from self._short_texts(batch)

    def _field(self, row: Row) -> str | None:
        """The field to train on, or None if the row is empty."""
        if not any(name in row.fields for name in self._fields):
            raise row.error(
                f"{reprlib.repr(row.fields)} has no {self._text_field!r}, 'messages' or 'input_ids'. "
                "If its text has another name, set data.text_field."
            )
        field = next((name for name in self._fields if not _is_empty(row.fields.get(name))), None)
        if field not in (None, "input_ids"):
            if self._tokenizer_name is None:
                raise row.error(f"{field!r} needs a tokenizer, and the model has none. Name one, or use {BYTES!r}.")
            self.used_tokenizer = True
        if field == self._text_field:
            text = row.fields[field]
            if not isinstance(text, str | Iterator):
                raise row.error(f"{field} is {reprlib.repr(text)}, but must be a string.")
            if isinstance(text, str) and not text.isascii() and (bad := SURROGATE.search(text)):
                raise row.error(f"{field} holds {bad.group()!r}, which is half a character.")
        return field

    @cached_property
    def _tokenizer(self) -> Any | None:
        return None if self._tokenizer_name in (None, BYTES) else load_tokenizer(str(self._tokenizer_name))

    @cached_property
    def _text(self) -> TextEncoder:
        return TextEncoder(self._tokenizer)

    def _short_texts(self, rows: list[Row]) -> Iterator[Piece]:
        if not rows:
            return
        for row, tokens in zip(rows, self._text.encode([row.fields[self._text_field] for row in rows]), strict=True):
            yield from self._checked(Piece(row, np.concatenate([self._text.opening, tokens, self._text.closing])))

    def _long_text(self, row: Row) -> Iterator[Piece]:
        text = row.fields[self._text_field]
        blocks = (text[i : i + BLOCK] for i in range(0, len(text), BLOCK)) if isinstance(text, str) else text
        first = next(blocks, "")
        if len(first) < BLOCK and not first.strip():
            self.notes[_EMPTY] += 1
            return
        parts = chain([self._text.opening], self._text.encode_long(chain([first], blocks)), [self._text.closing])
        try:
            for index, tokens in enumerate(filter(len, parts)):
                yield from self._checked(Piece(row, tokens, starts_row=index == 0))
        except NoCutError as error:
            raise row.error(str(error)) from error

    def _labelled(self, row: Row, field: str) -> Iterator[Piece]:
        if field == "messages":
            tokens, labels = encode_chat(row, self._tokenizer)
            span = Span(tokens, labels, np.arange(len(tokens)))
        else:
            span = _given_tokens(row, self._vocab_size)
        if span.position_ids[:1].any():
            self.notes["Rows whose first document was numbered again, from position 0"] += 1
        span = span._replace(position_ids=start_at_zero(span.position_ids))
        if not span.has_target():
            self.notes["Rows with no token to train on"] += 1
        yield from self._checked(Piece(row, *span))

    def _checked(self, piece: Piece) -> Iterator[Piece]:
        if not len(piece.tokens):
            return
        if (highest := int(piece.tokens.max())) >= self._vocab_size:
            raise piece.row.error(
                f"the tokenizer {self._tokenizer_name!r} gives token {highest}, which is outside the model's "
                f"vocabulary (0 to {self._vocab_size - 1}). Use the model's own tokenizer."
            )
        yield piece


def _is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _given_tokens(row: Row, vocab_size: int) -> Span:
    """A row of `input_ids`, less the padding that its `attention_mask` marks."""
    tokens = _integers(row, "input_ids", vocab_size, "the model's vocabulary")
    span = Span(tokens, tokens, np.arange(len(tokens)))
    if row.fields.get("labels") is not None:
        span = span._replace(labels=_integers(row, "labels", vocab_size, "the model's vocabulary", IGNORE_INDEX))
    if row.fields.get("position_ids") is not None:
        span = span._replace(position_ids=_integers(row, "position_ids", 2**31, "the positions"))
    if row.fields.get("attention_mask") is not None:
        kept = _integers(row, "attention_mask", 2, "a mask's values") == 1
        positions = np.arange(kept.sum()) if row.fields.get("position_ids") is None else span.position_ids[kept]
        span = Span(span.input_ids[kept], span.labels[kept], positions)
    return span


def _integers(row: Row, field: str, limit: int, name: str, also: int | None = None) -> np.ndarray:
    """The row's `field`: one value for each token, from 0 to below `limit` (the range called `name`), or `also`."""
    values = row.fields[field]
    if not isinstance(values, list):
        raise row.error(f"{field} is {reprlib.repr(values)}, but must be a list of integers.")
    if len(values) != len(row.fields["input_ids"]):
        raise row.error(f"{field} has {len(values)} values, but input_ids has {len(row.fields['input_ids'])}.")
    for index, value in enumerate(values):
        # isinstance would let true and false in. Data frames write 65 as 65.0.
        if type(value) is not int and not (type(value) is float and value.is_integer()):
            raise row.error(f"{field}[{index}] is {reprlib.repr(value)}, but must be an integer.")
        if not 0 <= value < limit and value != also:
            raise row.error(f"{field}[{index}] is {reprlib.repr(value)}, outside {name} (0 to {limit - 1}).")
    return np.array(values, dtype=np.int64)
