"""The test of a rendered chat: did each thing that it says arrive, once, as plain text?"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ds_tp.data.chat.template import Spelling, arguments_text, has_inline_reasoning
from ds_tp.data.chat.tracers import REASONING_TAG, Statement, TracedChat
from ds_tp.data.encode.messages import Message, function_of
from ds_tp.data.encode.shapes import Chat

_BOOKKEEPING = ("id", "tool_call_id", "type", "status")
_WORD = re.compile(r"\w+")


class Fault(NamedTuple):
    """What the template does, such as "leaves out", to what. If that is `fatal`, the row would teach something else."""

    does: str
    what: str
    fatal: bool = False
    message: int | None = None


def find_faults(chat: Chat, said: Sequence[list[Statement]], trace: TracedChat, spelling: Spelling) -> Iterator[Fault]:
    last_answer = max((i for i, message in enumerate(chat.messages) if message.trained), default=None)
    for index, message in enumerate(chat.messages):
        arrived = []
        for number, statement in enumerate(said[index]):
            if not (does := _compare(statement, trace.copies(index, number))):
                arrived.append(statement)
                continue
            # Reasoning models are served without their earlier thoughts, too.
            is_forgotten = does == "leaves out" and message.role == "assistant" and index != last_answer
            if is_forgotten and statement.kind == "reasoning":
                continue
            turn = f"{_article(message.role)} turn"
            if statement.kind == "content" and statement.may_be_reasoning and index in trace.regions:
                fatal = not is_forgotten and _is_fatal(does, statement, message, arrived=True)
                yield Fault(does, f"the content before a reasoning tag in {turn}", fatal, index)
            else:
                fatal = _is_fatal(does, statement, message, arrived=index in trace.regions)
                yield Fault(does, f"the {statement.kind} of {turn}", fatal, index)
        if (region := trace.regions.get(index)) and index not in trace.scattered:
            frame = trace.frame[region.before : region.after]
            yield from (fault._replace(message=index) for fault in _untraced_faults(message, arrived, frame, spelling))
    # A call may supply a tool's name, but not its description.
    tools = map(function_of, chat.variables.get("tools", ()))
    if not _holds(trace.frame, [[tool.get("name"), tool.get("description")] for tool in tools]):
        yield Fault("leaves out", "the tools")
    texts = [document.get("text", list(document.values())) for document in chat.variables.get("documents", ())]
    if not _holds(trace.frame, texts):
        yield Fault("leaves out", "the documents")


def _untraced_faults(message: Message, arrived: list[Statement], frame: str, spelling: Spelling) -> Iterator[Fault]:
    """What can hold no tracer is looked for in the `frame` around the message's statements."""
    tags = Counter(tag for statement in arrived for tag in statement.tags)
    if spelling.reasoning_apart:  # The template writes its own around the reasoning.
        tags = Counter(tag for tag in tags.elements() if not REASONING_TAG.match(tag))
    if any(frame.count(tag) < count for tag, count in tags.items()):
        yield Fault("escapes or leaves out", f"a tag in {_article(message.role)} turn", message.trained)
    if has_inline_reasoning(message) and frame.count("</think>") > message.content.count("</think>"):
        yield Fault("repeats", "the tags around the reasoning", True)
    for call in message.tool_calls:
        if does := _compare_arguments(function_of(call)["arguments"], frame, spelling):
            yield Fault(does, "the arguments of a tool call", True)
    for key, value in message.other.items():
        is_echo = key in _BOOKKEEPING or (key == "name" and message.role == "tool")
        if not is_echo and not _holds(frame, value):
            yield Fault("leaves out", f"the field {key!r} of a message")


def _compare(statement: Statement, copies: Sequence[str]) -> str | None:
    if not copies:
        return "leaves out" if statement.text else None
    if len(copies) > 1 and statement.kind != "tool call":
        return "repeats"
    if copies[0] == statement.text:
        return None
    return "changes the white space in" if copies[0].split() == statement.text.split() else "escapes or changes"


def _is_fatal(does: str, statement: Statement, message: Message, *, arrived: bool) -> bool:
    if not message.trained:  # An answer whose question is gone teaches the model to make things up.
        return not arrived and message.role != "system"
    # Many formats have no place for words beside a call.
    is_aside = does == "leaves out" and statement.kind == "content" and bool(message.tool_calls)
    return not is_aside and does != "changes the white space in"


def _compare_arguments(arguments: Any, text: str, spelling: Spelling) -> str | None:
    if spelling.arguments_as_text or isinstance(arguments, str):
        plain = arguments_text(arguments)
        if plain in text and json.dumps(plain, ensure_ascii=False) not in text:
            return None
        return "escapes or leaves out"
    if repr(arguments) != arguments_text(arguments) and repr(arguments) in text:
        return "prints Python in place of JSON for"
    return None if _holds(text, arguments) else "leaves out"


def _holds(text: str, value: Any) -> bool:
    """Whether `text` has each key and value in `value`, in whole words. Each format has its own syntax around them."""
    leaves = list(_leaves(value))
    words = set(_WORD.findall(text)) if leaves else set()
    return all(any(form in text and words.issuperset(_WORD.findall(form)) for form in forms) for forms in leaves)


def _leaves(value: Any) -> Iterator[tuple[str, ...]]:
    """For each key and value but null, the ways to write it."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str):
        quoted = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value))
        yield value.strip(), *(form[1:-1] for form in quoted)
    elif value is not None:
        yield str(value), str(value).lower()


def _article(role: str) -> str:
    return f"an {role}" if role[:1] in "aeio" else f"a {role}"
