"""Finding out what a chat template does with each part of a chat.

A pair of markers, the tracers, is put around each piece of text before rendering. The output then shows where each
piece lies, and whether it appears once and unchanged.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from ds_tp.data.chat.template import MessageFormat, arguments_text, has_inline_reasoning
from ds_tp.data.encode.messages import Message, function_of, with_function
from ds_tp.data.encode.shapes import Chat

# No escaping and no change of case alters these characters.
_TRACER = re.compile(r"~730514([()])(\d+)\.(\d+)~")
# Templates look for tags such as </think> and trim the text around them, so both stay outside the tracers.
_TAG = re.compile(r"(<[^<>\s]{1,30}>|\[/?[A-Z_]{2,30}\]|◁/?\w{1,30}▷)")
REASONING_TAG = re.compile(r"([<\[◁][\w/|｜:]{0,12}(?:think|thought|reason|channel)[\w|｜]{0,12}[>\]▷])", re.IGNORECASE)  # noqa: RUF001

Kind = Literal["content", "reasoning", "tool call"]
_BOOKKEEPING = ("id", "tool_call_id", "type", "status")
_WORD = re.compile(r"\w+")


class Statement(NamedTuple):
    """A piece of a message's text, enclosed by one pair of tracers."""

    kind: Kind
    text: str
    tags: tuple[str, ...] = ()  # that must be rendered along with it
    may_be_reasoning: bool = False  # content before a reasoning tag, which templates drop with the reasoning


class Region(NamedTuple):
    """Where a message's text starts and stops, between the previous one's end (`before`) and the next (`after`)."""

    before: int
    start: int
    stop: int
    after: int


def traced(message: Message, index: int) -> tuple[Message, list[Statement]]:
    """Return message `index` of a chat with tracers inserted, and the statement that each pair encloses."""
    statements: list[Statement] = []

    def enclose(statement: Statement) -> str:
        name, text, core = f"{index}.{len(statements)}", statement.text, statement.text.strip()
        statements.append(statement._replace(text=core))
        start = text.index(core)
        return f"{text[:start]}~730514({name}~{core}~730514){name}~{text[start + len(core) :]}"

    def enclose_between_tags(section: Statement) -> str:
        parts = _TAG.split(section.text)
        if not (with_text := [place for place in range(0, len(parts), 2) if parts[place].strip()]):
            return enclose(section)
        for place in with_text:
            tags = (*parts[1::2], *section.tags) if place == with_text[0] else ()
            parts[place] = enclose(section._replace(text=parts[place], tags=tags))
        return "".join(parts)

    def enclose_sections(kind: Kind, text: str) -> str:
        parts = REASONING_TAG.split(text)
        if not (with_text := [place for place in range(0, len(parts), 2) if parts[place].strip()]):
            return enclose(Statement(kind, text))
        for place in with_text:
            closing = tuple(parts[place + 1 : place + 2])
            before_tag = bool(closing) and message.role == "assistant"
            is_reasoning = before_tag and place == with_text[0] == 2 and "/" not in parts[1]
            section = Statement("reasoning" if is_reasoning else kind, parts[place], closing, before_tag)
            parts[place] = enclose_between_tags(section)
        return "".join(parts)

    reasoning, content = message.reasoning, message.content
    if reasoning.strip():
        reasoning = enclose_sections("reasoning", reasoning)
    if parts := tuple(enclose_sections("content", part) if part.strip() else part for part in message.parts):
        content = "".join(parts)
    # Trace empty content too, so that the turn is found; but not where templates test for it (calls, system turns).
    elif content.strip() or not (message.tool_calls or message.role == "system"):
        content = enclose_sections("content", content)
    calls = tuple(
        with_function(call, function_of(call) | {"name": enclose(Statement("tool call", function_of(call)["name"]))})
        for call in message.tool_calls
    )
    return replace(message, content=content, parts=parts, reasoning=reasoning, tool_calls=calls), statements


class TracedChat:
    """A template's output for traced messages.

    Attributes:
        text: the output without the tracers.
        regions: by index, the region of each message of which any text was rendered.
        scattered: the messages whose text is interrupted by another message's.
    """

    def __init__(self, output: str) -> None:
        self._parts = parts = _TRACER.split(output)
        self.text = "".join(parts[::4])
        self._places: defaultdict[tuple[int, int, str], list[int]] = defaultdict(list)
        place = 0
        for text, side, index, number in zip(parts[::4], parts[1::4], parts[2::4], parts[3::4], strict=False):
            place += len(text)
            self._places[int(index), int(number), side].append(place)
        # Only first occurrences count. A function's name, for example, may be repeated in its result's header.
        firsts = ((key[0], places[0]) for key, places in self._places.items())
        runs = [(index, [place for _, place in run]) for index, run in groupby(firsts, lambda first: first[0])]
        stops, starts = [0, *(run[-1] for _, run in runs)], [*(run[0] for _, run in runs), len(self.text)]
        self.regions: dict[int, Region] = {}
        self.scattered: set[int] = set()
        for number, (index, run) in enumerate(runs):
            if index in self.regions:
                self.scattered.add(index)
            self.regions[index] = Region(stops[number], run[0], run[-1], starts[number + 1])
        self.tail = self.text[stops[-1] :]

    @cached_property
    def frame(self) -> str:
        """The text that the template itself wrote: `text`, with every statement replaced by blanks."""
        sides = zip([")", *self._parts[1::4]], self._parts[::4], strict=True)
        return "".join(" " * len(text) if side == "(" else text for side, text in sides)

    def copies(self, index: int, number: int) -> Sequence[str]:
        """Return the rendered text of statement `number` of message `index`, once for each occurrence."""
        starts, stops = self._places.get((index, number, "("), []), self._places.get((index, number, ")"), [])
        return [self.text[start:stop] for start, stop in zip(starts, stops, strict=False)]


class Fault(NamedTuple):
    """Something that the template `does`, such as "leaves out", to `what`. If it is `fatal`, the row is refused."""

    does: str
    what: str
    fatal: bool = False
    message: int | None = None


def find_faults(
    chat: Chat, statements: Sequence[list[Statement]], trace: TracedChat, message_format: MessageFormat
) -> Iterator[Fault]:
    """Yield each part of the chat that the template did not render exactly once and unchanged."""
    last_answer = max((i for i, message in enumerate(chat.messages) if message.trained), default=None)
    for index, message in enumerate(chat.messages):
        arrived = []
        for number, statement in enumerate(statements[index]):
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
            yield from (
                fault._replace(message=index) for fault in _untraced_faults(message, arrived, frame, message_format)
            )
    # A call may supply a tool's name, but not its description.
    tools = map(function_of, chat.variables.get("tools", ()))
    if not _contains(trace.frame, [[tool.get("name"), tool.get("description")] for tool in tools]):
        yield Fault("leaves out", "the tools")
    texts = [document.get("text", list(document.values())) for document in chat.variables.get("documents", ())]
    if not _contains(trace.frame, texts):
        yield Fault("leaves out", "the documents")


def _untraced_faults(
    message: Message, arrived: list[Statement], frame: str, message_format: MessageFormat
) -> Iterator[Fault]:
    """Check the parts that cannot hold tracers, such as tags and arguments, by searching the `frame` for them."""
    tags = Counter(tag for statement in arrived for tag in statement.tags)
    if message_format.reasoning_apart:  # The template then writes the reasoning tags itself.
        tags = Counter(tag for tag in tags.elements() if not REASONING_TAG.match(tag))
    if any(frame.count(tag) < count for tag, count in tags.items()):
        yield Fault("escapes or leaves out", f"a tag in {_article(message.role)} turn", message.trained)
    if has_inline_reasoning(message) and frame.count("</think>") > message.content.count("</think>"):
        yield Fault("repeats", "the tags around the reasoning", True)
    for call in message.tool_calls:
        if does := _compare_arguments(function_of(call)["arguments"], frame, message_format):
            yield Fault(does, "the arguments of a tool call", True)
    for key, value in message.other.items():
        is_echo = key in _BOOKKEEPING or (key == "name" and message.role == "tool")
        if not is_echo and not _contains(frame, value):
            yield Fault("leaves out", f"the field {key!r} of a message")


def _compare(statement: Statement, copies: Sequence[str]) -> str | None:
    """Say what the template did to a statement, or return None if it rendered it correctly."""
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
    # Many templates cannot render text together with a tool call.
    is_aside = does == "leaves out" and statement.kind == "content" and bool(message.tool_calls)
    return not is_aside and does != "changes the white space in"


def _compare_arguments(arguments: Any, text: str, message_format: MessageFormat) -> str | None:
    if message_format.arguments_as_text or isinstance(arguments, str):
        plain = arguments_text(arguments)
        if plain in text and json.dumps(plain, ensure_ascii=False) not in text:
            return None
        return "escapes or leaves out"
    if repr(arguments) != arguments_text(arguments) and repr(arguments) in text:
        return "prints Python in place of JSON for"
    return None if _contains(text, arguments) else "leaves out"


def _contains(text: str, value: Any) -> bool:
    """Whether `text` has every key and value of `value` as complete words, whatever syntax surrounds them."""
    leaves = list(_leaves(value))
    words = set(_WORD.findall(text)) if leaves else set()
    return all(any(form in text and words.issuperset(_WORD.findall(form)) for form in forms) for forms in leaves)


def _leaves(value: Any) -> Iterator[tuple[str, ...]]:
    """Yield the possible renderings of each key and each non-null value."""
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
