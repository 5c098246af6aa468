"""From a conversation to tokens, with labels on the assistant's turns alone.

Few chat templates mark those turns, and those that do differ on whether the role's header belongs to them. So we find
each turn by putting a marker in its place and seeing which part of the rendered conversation changes.
"""

import re
import reprlib
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.readers import Row
from ds_tp.data.textfile import SURROGATE

_MARKER = "\ue000ds_tp\ue001"  # private-use characters, which no filter trims or changes
_OWN_LABELS = "Use another template, or give rows of input_ids and labels."

Message = dict[str, Any]


def encode_chat(row: Row, tokenizer: Any | None) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the labels of a row that has `messages`."""
    if tokenizer is None or not tokenizer.chat_template:
        raise row.error("a row of messages needs a tokenizer with a chat template, such as an instruct model's.")
    if not tokenizer.is_fast:
        raise row.error(f"the tokenizer cannot say where its tokens lie in the text. {_OWN_LABELS}")

    def render(messages: list[Message], prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages, tools=row.fields.get("tools"), tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise row.error(f"the chat template refuses these messages: {error}") from error

    messages = _messages(row)
    text = render(messages)
    if bad := SURROGATE.search(text):
        raise row.error(f"the messages hold {bad.group()!r}, which is half a character.")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = np.array(encoded["input_ids"], dtype=np.int64)
    # A token belongs where its last visible character lies: some take in the white space next to them.
    ends = np.array([a + (len(text[a:b].rstrip()) or b - a) for a, b in encoded["offset_mapping"]])
    trained = np.zeros(len(tokens), dtype=bool)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if not (turn := _find_turn(text, messages, index, render)):
                raise row.error(f"cannot tell where the chat template puts message {index + 1}. {_OWN_LABELS}")
            trained |= (turn[0] < ends) & (ends <= turn[1])
    return tokens, np.where(trained, tokens, IGNORE_INDEX)


def _messages(row: Row) -> list[Message]:
    messages = row.fields["messages"]
    if not isinstance(messages, list):
        raise row.error(f"messages is {reprlib.repr(messages)}, but must be a list.")
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))):
            raise row.error(f"message {number} is {reprlib.repr(message)}, but must have a role and a content.")
    # Tables give every message the keys of all the others, as nulls, which templates take for values.
    return [{"content": ""} | {key: value for key, value in m.items() if value is not None} for m in messages]


def _find_turn(text: str, messages: list[Message], index: int, render: Callable[..., str]) -> tuple[int, int] | None:
    """The characters of `text` that the assistant writes for `messages[index]`, the end of the turn included."""
    before = messages[:index]
    content = _MARKER if isinstance(messages[index]["content"], str) else [{"type": "text", "text": _MARKER}]
    marked = [*before, {"role": "assistant", "content": content}]
    parts = render([*marked, *messages[index + 1 :]]).split(_MARKER)
    if len(parts) != 2:
        return None
    head, tail = parts
    # The model goes on from the generation prompt, so what lies between that and the content, like <think>, is its own.
    if before and head.startswith(prompt := render(before, prompt=True)) and prompt != render(before):
        head = prompt
    if not (text.startswith(head) and text[len(head) :].endswith(tail)):
        return None
    # The turn's end is the first line of what follows the content whether or not the conversation goes on.
    ending = commonprefix([tail, render(marked).partition(_MARKER)[2]])  # noqa: RUF071
    ending = re.split(r"(?<=\S)\s*(?:\n|$)", ending)[0]
    return len(head), len(text) - len(tail) + len(ending)
