"""Turning rows of any shape into checked tokens and labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.chat import ChatEncoder
from ds_tp.data.corpus import TokenSpan, start_at_zero
from ds_tp.data.encode.shapes import (
    KNOWN_FIELDS,
    TOKEN_FIELDS,
    Chat,
    Completion,
    Shape,
    exclusion_marks,
    find_shape,
    is_undesirable,
    normal_form,
    read_token_row,
)
from ds_tp.data.encode.text import NoCutError, TextEncoder, check_characters
from ds_tp.data.encode.tokenizer import BYTES, LazyTokenizer
from ds_tp.data.sources.row import Row, is_empty
from ds_tp.data.sources.textfile import BLOCK

_MAX_NAMES = 12
_BATCH_CHARACTERS = 2**19
_BATCH_ROWS = 1024
_EMPTY = "Empty rows, left out"


class RowWarnings:
    """Counts the rows that each warning applies to, while they are encoded."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._unused: set[str] = set()

    def add(self, warning: str, row: Row | None = None) -> None:
        """Count one row for this warning. If `row` is given, the notice names the first such row."""
        self._counts[warning] += 1
        if row and warning not in self._firsts:
            self._firsts[warning] = f" The first is {row.place}."

    def add_unused(self, field: str) -> None:
        if len(self._unused) < _MAX_NAMES:
            self._unused.add(field)

    def notices(self) -> list[str]:
        notices = [f"{warning}: {count:,}.{self._firsts.get(warning, '')}" for warning, count in self._counts.items()]
        if self._unused:
            notices.append(
                f"Fields that change neither tokens nor labels: {', '.join(map(repr, sorted(self._unused)))}."
            )
        return notices


class EncodedRow(NamedTuple):
    """The tokens of a row, or one piece of a long row. By default, labels equal tokens and positions count from 0."""

    row: Row
    tokens: np.ndarray
    labels: np.ndarray | None = None
    positions: np.ndarray | None = None
    starts_row: bool = True
    kept: np.ndarray | None = None  # which of the row's `input_ids` these are


class RowEncoder:
    """Encodes rows in order, and loads the tokenizer only when one needs it.

    Attributes:
        used_tokenizer: whether the tokens so far depend on the tokenizer.
        warnings: the warnings about the rows so far.
        stop_tokens: the tokens that have ended documents and answers so far.
    """

    def __init__(self, config: DataConfig, tokenizer: LazyTokenizer, vocab_size: int) -> None:
        self._config, self._lazy_tokenizer, self._vocab_size = config, tokenizer, vocab_size
        self._text_field = config.text_field
        self.used_tokenizer = False
        self.warnings = RowWarnings()
        self.stop_tokens: set[int] = set()

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        """Yield the tokens of each row that is not empty. A long text comes in several pieces."""
        batch: list[Row] = []
        characters = 0
        for row in rows:
            if not (shape := find_shape(row, self._text_field)):
                self.warnings.add(_EMPTY)
                continue
            if shape != ("input_ids",):
                self._need_tokenizer(row, shape)
            text = self._text_of(row) if shape == (self._text_field,) else None
            is_short_text = isinstance(text, str) and len(text) <= BLOCK
            if is_short_text:
                batch.append(row)
                characters += len(row.fields[self._text_field])
            if not is_short_text or characters > _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield from self._short_texts(batch)
                batch, characters = [], 0
            if text is None:
                yield from self._labelled(row, shape)
            elif not is_short_text:
                yield from self._long_text(row, text)
        yield from self._short_texts(batch)

    def _need_tokenizer(self, row: Row, shape: Shape) -> None:
        if self._lazy_tokenizer.name is None:
            raise row.error(f"{shape[0]!r} needs a tokenizer, and the model has none. Name one, or use {BYTES!r}.")
        self.used_tokenizer = True

    @property
    def _tokenizer(self) -> Any | None:
        return self._lazy_tokenizer.loaded

    @cached_property
    def _text(self) -> TextEncoder:
        self.stop_tokens.update((encoder := TextEncoder(self._tokenizer)).closing[-1:].tolist())
        return encoder

    @cached_property
    def _chat(self) -> ChatEncoder | None:
        has_template = self._tokenizer is not None and self._tokenizer.chat_template
        return ChatEncoder(self._tokenizer, self._config.template_date) if has_template else None

    def _text_of(self, row: Row) -> str | Iterator[str]:
        text = row.fields[self._text_field]
        if isinstance(text, str):
            check_characters(row, text)
            if self._chat and self._chat.answer_header and self._chat.answer_header in text:
                self.warnings.add("Rows of text with an already rendered chat, whose questions are trained on too", row)
        elif not isinstance(text, Iterator):
            raise row.wrong(self._text_field, text, "a string")
        if len(row.fields) > 1:  # A document's other fields are usually metadata, so only known ones get a warning.
            self._warn_of_unused(row, {name: row.fields[name] for name in KNOWN_FIELDS.intersection(row.fields)}, ())
        return text

    def _special_tokens(self, head: str, tail: str) -> tuple[np.ndarray, np.ndarray]:
        return self._text.missing_special_tokens(head, tail)

    def _short_texts(self, rows: list[Row]) -> Iterator[EncodedRow]:
        if not rows:
            return
        texts = [row.fields[self._text_field] for row in rows]
        for row, text, tokens in zip(rows, texts, self._text.encode(texts), strict=True):
            opening, closing = self._special_tokens(text, text)
            yield from self._checked(EncodedRow(row, np.concatenate([opening, tokens, closing])))

    def _long_text(self, row: Row, text: str | Iterator[str]) -> Iterator[EncodedRow]:
        blocks = (text[i : i + BLOCK] for i in range(0, len(text), BLOCK)) if isinstance(text, str) else text
        head = tail = next(blocks, "")
        if len(head) < BLOCK and not head.strip():
            self.warnings.add(_EMPTY)
            return

        def rest() -> Iterator[str]:
            nonlocal tail
            for block in blocks:
                tail = tail[-BLOCK:] + block
                yield block

        def parts() -> Iterator[np.ndarray]:
            yield self._special_tokens(head, "")[0]
            yield from self._text.encode_long(chain([head], rest()))
            yield self._special_tokens("", tail)[1]

        try:
            for index, tokens in enumerate(filter(len, parts())):
                yield from self._checked(EncodedRow(row, tokens, starts_row=index == 0))
        except NoCutError as error:
            raise row.error(str(error)) from error

    def _labelled(self, row: Row, shape: Shape) -> Iterator[EncodedRow]:
        kept = None
        if shape == ("input_ids",):
            span, kept = read_token_row(row, self._vocab_size)
            per_token = {k: v for k, v in row.fields.items() if isinstance(v, list) and len(v) == len(kept)}
            self._warn_of_unused(row, per_token, (*TOKEN_FIELDS, "messages"))
        elif is_undesirable(row):
            self.warnings.add("Rows labelled false (undesirable answers), left out", row)
            return
        else:
            tokens, labels = self._dialogue(row, shape)
            span = TokenSpan(tokens, labels, np.arange(len(tokens)))
        if span.position_ids[:1].any():
            self.warnings.add("Rows whose first document was renumbered from position 0")
        span = span._replace(position_ids=start_at_zero(span.position_ids))
        if not span.has_target():
            self.warnings.add("Rows with no token to train on")
        yield from self._checked(EncodedRow(row, *span, kept=kept))

    def _dialogue(self, row: Row, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        form, used = normal_form(row, shape, has_template=self._chat is not None)
        self._warn_of_unused(row, row.fields, used)
        if isinstance(form, Chat):
            return self._conversation(row, form)
        if shape[1] != "completion":
            self.warnings.add("Rows whose question and answer were joined by a blank line, for lack of a chat template")
        return self._completion(row, form)

    def _conversation(self, row: Row, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        if not self._chat:
            raise row.error(
                "a chat needs a tokenizer with a chat template. Set model.tokenizer to an instruct model's."
            )
        encoded = self._chat.encode(row, chat)
        self.stop_tokens.update(encoded.stop_tokens)
        for warning in dict.fromkeys(encoded.warnings):
            self.warnings.add(warning, row)
        if self._chat.template.printed_date and not self._config.template_date:
            self.warnings.add(
                f"Rows whose chat template prints {self._chat.template.date} as today's date (data.template_date)"
            )
        return encoded.tokens, encoded.labels

    def _completion(self, row: Row, form: Completion) -> tuple[np.ndarray, np.ndarray]:
        check_characters(row, text := form.prompt + form.completion)
        opening, closing = self._special_tokens(text, text)
        prompt, completion = self._text.encode_pair(*form)
        tokens = np.concatenate([opening, prompt, completion, closing])
        return tokens, np.where(np.arange(len(tokens)) < len(opening) + len(prompt), IGNORE_INDEX, tokens)

    def _warn_of_unused(self, row: Row, fields: Mapping[str, Any], used: Iterable[str]) -> None:
        for mark in exclusion_marks(row):
            self.warnings.add(f"Rows whose {mark}, which are still trained on", row)
        for name in sorted(fields.keys() - {*used, self._text_field}):
            if not is_empty(fields[name]):
                self.warnings.add_unused(name)

    def _checked(self, piece: EncodedRow) -> Iterator[EncodedRow]:
        if not len(piece.tokens):
            return
        if (highest := int(piece.tokens.max())) >= self._vocab_size:
            raise piece.row.error(
                f"the tokenizer {self._lazy_tokenizer.name!r} gives token {highest}, which is outside the model's "
                f"vocabulary (0 to {self._vocab_size - 1}). Use the model's tokenizer."
            )
        yield piece
