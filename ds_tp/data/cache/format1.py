"""How cache format 1 tokenised rows, bugs included, so that a run that started on those tokens can finish on them.

Nothing here may change. It is used only if the current rules do not reproduce a checkpoint's data fingerprint.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.encode.rows import EncodedRow, RowEncoder
from ds_tp.data.encode.shapes import SAMPLE_FIELDS, Shape
from ds_tp.data.encode.text import check_characters, tokens_with_places
from ds_tp.data.sources.row import Row

_MARKER = "\ue000ds_tp\ue001"

Message = dict[str, Any]


def is_read(file: Path) -> bool:
    return file.suffix.lower() not in (".zst", ".zstd", ".bz2", ".xz")


class Encoder(RowEncoder):
    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        read = {self._text_field, *SAMPLE_FIELDS, "messages", "tools"}
        return super().encode(row._replace(fields={k: v for k, v in row.fields.items() if k in read}) for row in rows)

    def _special_tokens(self, head: str, tail: str) -> tuple[np.ndarray, np.ndarray]:
        return self._text.opening, self._text.closing

    def _dialogue(self, row: Row, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        given, tools = row.fields["messages"], row.fields.get("tools")

        def render(messages: list[Message], prompt: bool = False) -> str:
            tokenizer: Any = self._tokenizer
            if self._chat and self._config.template_date:
                return self._chat.template.render(messages, {"tools": tools}, prompt=prompt)
            return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=prompt)

        try:
            messages = [{"content": ""} | {key: value for key, value in m.items() if value is not None} for m in given]
            text = render(messages)
            turns = [_find_turn(text, messages, i, render) for i, m in enumerate(messages) if m["role"] == "assistant"]
        except Exception as error:  # A template is a program, and may raise anything.
            raise row.error(f"format 1 has no tokens for this chat: {error}") from error
        check_characters(row, text)
        tokens, places = tokens_with_places(self._tokenizer, text)
        trained = np.zeros(len(tokens), dtype=bool)
        for turn in turns:
            if turn is None:
                raise row.error("format 1 has no labels for this chat.")
            trained |= (turn[0] < places) & (places <= turn[1])
        return tokens, np.where(trained, tokens, IGNORE_INDEX)


def _find_turn(text: str, messages: list[Message], index: int, render: Callable[..., str]) -> tuple[int, int] | None:
    """Return the range of `text` that the assistant writes for `messages[index]`, including the end of the turn."""
    before = messages[:index]
    content = _MARKER if isinstance(messages[index]["content"], str) else [{"type": "text", "text": _MARKER}]
    marked = [*before, {"role": "assistant", "content": content}]
    parts = render([*marked, *messages[index + 1 :]]).split(_MARKER)
    if len(parts) != 2:
        return None
    head, tail = parts
    # The model continues the generation prompt, so it also writes any text before the content, such as <think>.
    if before and head.startswith(prompt := render(before, prompt=True)) and prompt != render(before):
        head = prompt
    if not (text.startswith(head) and text[len(head) :].endswith(tail)):
        return None
    # The turn's end is the first line of what follows the content whether or not the conversation goes on.
    ending = commonprefix([tail, render(marked).partition(_MARKER)[2]])  # noqa: RUF071
    ending = re.split(r"(?<=\S)\s*(?:\n|$)", ending)[0]
    return len(head), len(text) - len(tail) + len(ending)
