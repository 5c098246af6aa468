"""Which characters of a rendered chat the assistant writes.

A trace shows where a turn's statements lie. What is left to find is where its header stops and where its ending does.
Rendering a few messages around the turn shows both, so the time grows only with the length of the chat.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

from ds_tp.data.chat.template import TemplateError
from ds_tp.data.chat.tracers import TracedChat, traced
from ds_tp.data.encode.messages import Message

_FIRST_LINE = re.compile(r"(?<=\S)\s*(?:\n|$)")
_HALF_TAG = re.compile(r"[<\[][^>\]\s]*$")


class Turn(NamedTuple):
    start: int
    ending: int  # where what closes the turn starts
    stop: int


def first_line(text: str) -> str:
    """Up to the end of the first line that is not blank."""
    return _FIRST_LINE.split(text)[0]


class TurnFinder:
    """`render` takes messages and `prompt`, and `trace` is of its output for all the `messages`, which are traced."""

    def __init__(self, messages: Sequence[Message], trace: TracedChat, render: Callable[..., str]) -> None:
        self._messages, self._trace, self._render = messages, trace, render
        self._spare = len(messages)  # an index for a message of our own
        self._answer = traced(Message("assistant", "a"), self._spare)[0]
        self._question = traced(Message("user", "q"), self._spare + 1)[0]
        # The text between messages is the same for most turns of a chat, and then so is the result.
        self._headers: dict[str, int | None] = {}
        self._endings: dict[str, tuple[int, int] | None] = {}
        self._questions, question = [], 0
        for index, message in enumerate(messages):
            self._questions.append(question := index if message.role == "user" else question)

    def find(self, index: int) -> Turn | None:
        if index not in self._trace.regions or index in self._trace.scattered:
            return None
        text, region = self._trace.text, self._trace.regions[index]
        before, after = text[region.before : region.start], text[region.stop : region.after]
        if before not in self._headers:
            self._headers[before] = self._header(index, before)
        if after not in self._endings:
            endings = (self._ending(context, index, after) for context in self._contexts(index))
            self._endings[after] = next(filter(None, endings), None)
        header, ending = self._headers[before], self._endings[after]
        if header is None or ending is None:
            return None
        return Turn(region.before + header, region.stop + ending[0], region.stop + ending[1])

    def _contexts(self, index: int) -> Iterator[list[Message]]:
        """What leads up to message `index`: its question and the last round of tools, and else all that is before."""
        messages, question = self._messages, self._questions[index]
        last_round = next((i for i in range(index - 1, question, -1) if messages[i].role == "assistant"), question + 1)
        system = [0] if messages[0].role == "system" else []
        few = sorted({i for i in (*system, question, *range(last_round, index)) if i < index})
        yield [messages[i] for i in few]
        if len(few) < index:
            yield list(messages[:index])

    def _header(self, index: int, before: str) -> int | None:
        """How much of `before` precedes the turn."""
        shared = ""
        for context in self._contexts(index):
            for header in self._possible_headers(context):
                if before.startswith(header):
                    return len(header)
                shared = max(shared, commonprefix([before, header]), key=len)  # noqa: RUF071
        # Calls and reasoning may have a header that parts from that of a plain answer.
        return len(_HALF_TAG.sub("", shared)) or None

    def _possible_headers(self, context: list[Message]) -> Iterator[str]:
        """What may stand between the context's last statement and the turn, the most telling first."""
        prompted = self._traced(context, prompt=True) if context else None
        unprompted = self._traced(context) if prompted else None
        # The model goes on from the generation prompt, so all that follows it, like <think>, is the model's own.
        if prompted and not (unprompted and unprompted.text == prompted.text):
            yield prompted.tail
        for following in ([], [self._question]):
            trace = self._traced([*context, self._answer, *following])
            if trace and (region := trace.regions.get(self._spare)):
                yield trace.text[region.before : region.start]

    def _ending(self, context: list[Message], index: int, after: str) -> tuple[int, int] | None:
        """Where in `after` the turn's ending starts and stops. It is there whether or not the chat goes on."""
        own, plain = self._traced([*context, self._messages[index]]), self._traced([*context, self._answer])
        if not (own and plain):
            return None
        if not own.tail.endswith(plain.tail):  # a call with an ending of its own
            ending = own.tail.rstrip()
            return (len(ending) - 1, len(ending)) if ending and after.startswith(ending) else None
        rest = own.tail.removesuffix(plain.tail)  # of the turn itself, such as a call's arguments
        rest = rest if after.startswith(rest) else rest.rstrip()
        if not after.startswith(rest):
            return None
        ending = first_line(commonprefix([after[len(rest) :], plain.tail]))  # noqa: RUF071
        return len(rest), len(rest) + len(ending)

    def _traced(self, messages: list[Message], *, prompt: bool = False) -> TracedChat | None:
        try:
            return TracedChat(self._render(messages, prompt=prompt))
        except TemplateError:
            return None
