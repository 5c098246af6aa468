"""Rendering messages with a tokenizer's chat template."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from ds_tp.data.encode.messages import REASONING_KEYS, Message, function_of, with_function
from ds_tp.data.encode.shapes import Chat

DEFAULT_DATE = "2025-01-01"
_INLINE_REASONING = re.compile(r"\s*<think>\s*(.*?)\s*</think>\s*", re.DOTALL)


class TemplateError(Exception):
    """The template raised an error."""


class MessageFormat(NamedTuple):
    """One way to pass messages to a template. Each template understands only some of them."""

    parts_apart: bool = False  # a content of several parts stays a list, for the template to join
    content_as_parts: bool = False
    reasoning_apart: bool = False  # moved from the content's <think> tags to its own field
    other_tool_nesting: bool = False  # a tool's name in `function` if the row has it outside, and the reverse
    other_call_nesting: bool = False
    no_content: str = "empty"  # of a turn that only calls tools: empty, null or absent
    arguments_as_text: bool = False


def message_formats(chat: Chat) -> Iterator[MessageFormat]:
    """Return the formats that make a difference for this chat, the most common first."""
    callers = [message for message in chat.messages if message.tool_calls]
    both, usual = (False, True), (False,)
    choices = product(
        (True, False) if any(message.parts for message in chat.messages) else usual,
        both,
        both if any(map(has_inline_reasoning, chat.messages)) else usual,
        both if "tools" in chat.variables else usual,
        both if callers else usual,
        ("empty", "null", "absent") if any(not message.content for message in callers) else ("empty",),
        both if callers else usual,
    )
    return map(MessageFormat._make, choices)


class ChatTemplate:
    """Renders as `apply_chat_template` does, but also accepts a null content and a fixed date.

    Attributes:
        printed_date: whether any rendering so far asked for the date.
    """

    def __init__(self, tokenizer: Any, date: str | None) -> None:
        self._tokenizer, self._special_tokens = tokenizer, tokenizer.special_tokens_map
        self.date = date or DEFAULT_DATE
        self.printed_date = False

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any], *, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        given |= {"messages": messages, "add_generation_prompt": prompt, "strftime_now": self._strftime}
        try:
            return _compile_jinja_template(self._tokenizer.get_chat_template(None, given["tools"])).render(given)
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(str(error)) from error

    def render_as(
        self,
        message_format: MessageFormat,
        messages: Sequence[Message],
        variables: dict[str, Any],
        *,
        prompt: bool = False,
    ) -> str:
        if message_format.other_tool_nesting:
            variables = variables | {"tools": [_renested(tool) for tool in variables["tools"]]}
        return self.render([_format_message(message, message_format) for message in messages], variables, prompt=prompt)

    def _strftime(self, pattern: str) -> str:
        self.printed_date = True
        return datetime.fromisoformat(self.date).strftime(pattern)


def has_inline_reasoning(message: Message) -> bool:
    return message.role == "assistant" and not message.reasoning and bool(_INLINE_REASONING.match(message.content))


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _format_message(message: Message, message_format: MessageFormat) -> dict[str, Any]:
    if message_format.reasoning_apart and has_inline_reasoning(message):
        _, reasoning, answer = _INLINE_REASONING.split(message.content, maxsplit=1)
        message = replace(message, content=answer, parts=(), reasoning=reasoning)
    parts = message.parts if message_format.parts_apart else ()
    content: Any = message.content
    if parts or message_format.content_as_parts:
        content = [{"type": "text", "text": text} for text in parts or [content]]
    formatted: dict[str, Any] = {"role": message.role, "content": content, **message.other}
    if message.reasoning:
        formatted |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.tool_calls:
        formatted["tool_calls"] = [_format_call(call, message_format) for call in message.tool_calls]
        if not message.content and message_format.no_content == "null":
            formatted["content"] = None
        elif not message.content and message_format.no_content == "absent":
            del formatted["content"]
    return formatted


def _format_call(call: dict[str, Any], message_format: MessageFormat) -> dict[str, Any]:
    if message_format.arguments_as_text:
        function = function_of(call)
        call = with_function(call, function | {"arguments": arguments_text(function["arguments"])})
    return _renested(call) if message_format.other_call_nesting else call


def _renested(item: dict[str, Any]) -> dict[str, Any]:
    """Wrap a tool or a call in a `function` key if it has none, and unwrap it if it has."""
    identity = {"id": item["id"]} if "id" in item else {}
    if (function := function_of(item)) is not item:
        return identity | function
    return identity | {"type": "function", "function": {k: v for k, v in item.items() if k not in ("id", "type")}}
