"""Tracers around each thing that a chat says, and where a template puts them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from ds_tp.data.encode.messages import Message, function_of, with_function

# No escaping and no change of case alters these characters.
_TRACER = re.compile(r"~730514([()])(\d+)\.(\d+)~")
# Templates look for tags such as </think> and trim the text around them, so both stay outside the tracers.
_TAG = re.compile(r"(<[^<>\s]{1,30}>|\[/?[A-Z_]{2,30}\]|◁/?\w{1,30}▷)")
REASONING_TAG = re.compile(r"([<\[◁][\w/|｜:]{0,12}(?:think|thought|reason|channel)[\w|｜]{0,12}[>\]▷])", re.IGNORECASE)  # noqa: RUF001

Kind = Literal["content", "reasoning", "tool call"]


class Statement(NamedTuple):
    """A run of text that a message says."""

    kind: Kind
    text: str
    tags: tuple[str, ...] = ()  # that must arrive if it does
    may_be_reasoning: bool = False  # content before a reasoning tag, which templates drop with the reasoning


class Region(NamedTuple):
    """Where a message's statements start and stop, between the stop of the message before and the next one's start."""

    before: int
    start: int
    stop: int
    after: int


def traced(message: Message, index: int) -> tuple[Message, list[Statement]]:
    """Message `index` of a chat with tracers in it, and what each pair of them encloses."""
    statements: list[Statement] = []

    def enclose(statement: Statement) -> str:
        name, text, core = f"{index}.{len(statements)}", statement.text, statement.text.strip()
        statements.append(statement._replace(text=core))
        start = text.index(core)
        return f"{text[:start]}~730514({name}~{core}~730514){name}~{text[start + len(core) :]}"

    def enclose_between_tags(section: Statement) -> str:
        parts = _TAG.split(section.text)
        if not (said := [place for place in range(0, len(parts), 2) if parts[place].strip()]):
            return enclose(section)
        for place in said:
            tags = (*parts[1::2], *section.tags) if place == said[0] else ()
            parts[place] = enclose(section._replace(text=parts[place], tags=tags))
        return "".join(parts)

    def enclose_sections(kind: Kind, text: str) -> str:
        parts = REASONING_TAG.split(text)
        if not (said := [place for place in range(0, len(parts), 2) if parts[place].strip()]):
            return enclose(Statement(kind, text))
        for place in said:
            closing = tuple(parts[place + 1 : place + 2])
            before_tag = bool(closing) and message.role == "assistant"
            is_reasoning = before_tag and place == said[0] == 2 and "/" not in parts[1]
            section = Statement("reasoning" if is_reasoning else kind, parts[place], closing, before_tag)
            parts[place] = enclose_between_tags(section)
        return "".join(parts)

    reasoning, content = message.reasoning, message.content
    if reasoning.strip():
        reasoning = enclose_sections("reasoning", reasoning)
    if parts := tuple(enclose_sections("content", part) if part.strip() else part for part in message.parts):
        content = "".join(parts)
    # An empty turn is traced too, to be found. Beside calls or as the system's, templates act on its being empty.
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
        regions: by index, those of the messages of which anything arrived.
        scattered: the messages that have another's text in their middle.
    """

    def __init__(self, output: str) -> None:
        self._parts = parts = _TRACER.split(output)
        self.text = "".join(parts[::4])
        self._places: defaultdict[tuple[int, int, str], list[int]] = defaultdict(list)
        place = 0
        for text, side, index, number in zip(parts[::4], parts[1::4], parts[2::4], parts[3::4], strict=False):
            place += len(text)
            self._places[int(index), int(number), side].append(place)
        # A later mention, as of a function's name in the header of its result, is no part of the message.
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
        """`text` with blanks in the place of all statements."""
        sides = zip([")", *self._parts[1::4]], self._parts[::4], strict=True)
        return "".join(" " * len(text) if side == "(" else text for side, text in sides)

    def copies(self, index: int, number: int) -> Sequence[str]:
        """What the output holds in the place of statement `number` of message `index`, each time that it does."""
        starts, stops = self._places.get((index, number, "("), []), self._places.get((index, number, ")"), [])
        return [self.text[start:stop] for start, stop in zip(starts, stops, strict=False)]
