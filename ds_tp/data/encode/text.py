"""Tokenising text, in bounded memory however long a document is."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ds_tp.data.sources.row import Row
from ds_tp.data.sources.textfile import MAX_LINE
from ds_tp.decoding import SURROGATE

_CONTEXT = 256  # characters on each side of a cut that are assumed to affect its tokens
_CUTS_TRIED = 32
_PIECES_AT_ONCE = 8
_WORD_END = re.compile(r"(?<=\w)\W")


class NoCutError(Exception):
    """A very long run of text has no place where it can be cut without changing its tokens."""


class TextEncoder:
    """Tokenises with a transformers tokenizer, or as UTF-8 bytes given None.

    Attributes:
        opening, closing: the special tokens that go before and after each document.
    """

    def __init__(self, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        opening, closing = ([], []) if tokenizer is None else _special_tokens(tokenizer)
        self.opening, self.closing = np.array(opening, dtype=np.int64), np.array(closing, dtype=np.int64)
        self._has_template = bool(tokenizer and tokenizer.chat_template)
        self._first, self._last = (tokenizer.decode(part) if tokenizer else "" for part in (opening, closing[-1:]))

    def missing_special_tokens(self, head: str, tail: str) -> tuple[np.ndarray, np.ndarray]:
        """Return `opening` and `closing`, except for those that the text's `head` or `tail` already has."""
        is_open = bool(self._first) and head.startswith(self._first)
        is_closed = bool(self._last) and tail.rstrip().endswith(self._last)
        # Without a chat template, several EOS tokens separate documents, and the text still gets a final one.
        is_closed = is_closed and (self._has_template or tail.count(self._last) == 1)
        return self.opening[:0] if is_open else self.opening, self.closing[:0] if is_closed else self.closing

    def encode_pair(self, prompt: str, completion: str) -> list[np.ndarray]:
        """Tokenise the joined texts, and split the result. A token that spans both goes to the completion."""
        if self._tokenizer is None or not self._tokenizer.is_fast:
            return self.encode([prompt, completion])
        tokens, places = tokens_with_places(self._tokenizer, prompt + completion)
        return np.split(tokens, [int((places <= len(prompt)).sum())])

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Tokenise each text, without special tokens. A fast tokenizer does this on several cores."""
        if self._tokenizer is None:
            return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]
        batch = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, dtype=np.int64) for tokens in batch["input_ids"]]

    def encode_long(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the tokens of the joined blocks, a piece at a time."""
        pieces = self._pieces(blocks)
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            texts, skips = zip(*batch, strict=True)
            yield from (tokens[skip:] for tokens, skip in zip(self.encode(list(texts)), skips, strict=True))

    def _pieces(self, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Yield overlapping pieces of the text, each with the number of tokens that overlap the previous one.

        They overlap because many tokenizers treat the start of a text specially, as by adding a space.
        """
        if self._tokenizer is None:
            yield from ((block, 0) for block in blocks)
            return
        held: list[str] = []
        skip = 0
        for block in blocks:
            if found := self._find_cut(block):
                cut, overlap = found
                yield "".join([*held, block[:cut]]), skip
                held, skip = [block[cut - _CONTEXT :]], overlap
            else:
                held.append(block)
                if sum(map(len, held)) > MAX_LINE:
                    raise NoCutError(f"the text runs for over {MAX_LINE:,} characters without the end of a word.")
        yield "".join(held), skip

    def _find_cut(self, block: str) -> tuple[int, int] | None:
        """Find the end of a word where cutting changes no earlier token. Return it, and the overlap in tokens."""
        for match in islice(_WORD_END.finditer(block, _CONTEXT, len(block) - _CONTEXT), _CUTS_TRIED):
            cut = match.start()
            before, across = self.encode([block[cut - _CONTEXT : cut], block[cut - _CONTEXT : cut + _CONTEXT]])
            if np.array_equal(before, across[: len(before)]):
                return cut, len(before)
        return None


def check_characters(row: Row, text: str) -> None:
    """Refuse text with an unpaired surrogate, which tokenizers cannot encode."""
    if not text.isascii() and (bad := SURROGATE.search(text)):
        raise row.error(f"the text holds {bad.group()!r}, which is half a character.")


def tokens_with_places(tokenizer: Any, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens of a text, and the offset at which each ends, not counting its trailing white space."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    places = [start + (len(text[start:stop].rstrip()) or stop - start) for start, stop in encoded["offset_mapping"]]
    return np.array(encoded["input_ids"], dtype=np.int64), np.array(places, dtype=np.int64)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer adds before and after a text. EOS is appended if it is missing."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    tokens, added = probe["input_ids"], probe["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(added)
    opening, closing = tokens[:start], tokens[start + added.count(0) :]
    if tokenizer.eos_token_id is not None and closing[-1:] != [tokenizer.eos_token_id]:
        closing.append(tokenizer.eos_token_id)
    return opening, closing
