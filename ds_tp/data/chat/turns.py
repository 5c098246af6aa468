"""Finding the characters of a rendered chat that the assistant writes, and the tokens that end each turn.

The tracers show where a turn's text lies, but not where its header or its ending stops. Rendering a few messages around
the turn shows both, so the time is linear in the length of the chat.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from ds_tp.data.chat.template import ChatTemplate, TemplateError, message_formats
from ds_tp.data.chat.tracers import TracedChat, traced
from ds_tp.data.encode.messages import Message
from ds_tp.data.encode.shapes import Chat

_FIRST_LINE = re.compile(r"(?<=\S)\s*(?:\n|$)")
_HALF_TAG = re.compile(r"[<\[][^>\]\s]*$")
_QUESTION, _ANSWER = Message("user", "q"), Message("assistant", "a")
_CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "f", "arguments": {}}}


class Turn(NamedTuple):
    start: int
    ending: int  # where the text that closes the turn starts
    stop: int


def first_line(text: str) -> str:
    """Return the text up to the end of its first line that is not blank."""
    return _FIRST_LINE.split(text)[0]


class TurnFinder:
    """Finds each assistant turn in a rendered chat.

    `messages` have tracers in them, and `trace` is their rendering. `render` takes messages and `prompt`.
    """

    def __init__(self, messages: Sequence[Message], trace: TracedChat, render: Callable[..., str]) -> None:
        self._messages, self._trace, self._render = messages, trace, render
        self._spare_index = len(messages)  # the index of a probe message, which is not in the chat
        self._answer = traced(Message("assistant", "a"), self._spare_index)[0]
        self._question = traced(Message("user", "q"), self._spare_index + 1)[0]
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
        """Yield contexts for message `index`: first only its question and the last tool round, then all of it."""
        messages, question = self._messages, self._questions[index]
        last_round = next((i for i in range(index - 1, question, -1) if messages[i].role == "assistant"), question + 1)
        system = [0] if messages[0].role == "system" else []
        few = sorted({i for i in (*system, question, *range(last_round, index)) if i < index})
        yield [messages[i] for i in few]
        if len(few) < index:
            yield list(messages[:index])

    def _header(self, index: int, before: str) -> int | None:
        """Return how many characters of `before` are the header, and so not part of the turn."""
        shared = ""
        for context in self._contexts(index):
            for header in self._possible_headers(context):
                if before.startswith(header):
                    return len(header)
                shared = max(shared, commonprefix([before, header]), key=len)  # noqa: RUF071
        # Calls and reasoning may have a header that differs from that of a plain answer.
        return len(_HALF_TAG.sub("", shared)) or None

    def _possible_headers(self, context: list[Message]) -> Iterator[str]:
        """Yield the texts that may lie between the context and the turn, the most reliable first."""
        prompted = self._traced(context, prompt=True) if context else None
        unprompted = self._traced(context) if prompted else None
        # The model continues the generation prompt, so it writes everything after that, such as <think>.
        if prompted and not (unprompted and unprompted.text == prompted.text):
            yield prompted.tail
        for following in ([], [self._question]):
            trace = self._traced([*context, self._answer, *following])
            if trace and (region := trace.regions.get(self._spare_index)):
                yield trace.text[region.before : region.start]

    def _ending(self, context: list[Message], index: int, after: str) -> tuple[int, int] | None:
        """Return the range of the turn's ending in `after`: the text that follows even if the chat stops here."""
        actual, plain = self._traced([*context, self._messages[index]]), self._traced([*context, self._answer])
        if not (actual and plain):
            return None
        if not actual.tail.endswith(plain.tail):  # a tool call that ends differently from an answer
            ending = actual.tail.rstrip()
            return (len(ending) - 1, len(ending)) if ending and after.startswith(ending) else None
        rest = actual.tail.removesuffix(plain.tail)  # of the turn itself, such as a call's arguments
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


class Stops:
    """The tokens that end an assistant turn, found by rendering a few small chats. Tokens are held as text.

    Attributes:
        inner: the tokens after which a turn may go on, as from its reasoning to its answer or from call to call.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, None)
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self.inner = self._inner(Message("assistant", "a", "r")) | self._inner(
            Message("assistant", tool_calls=(_CALL, _CALL))
        )
        eos, closing = tokenizer.eos_token, self._closing_token()
        self._stops = [token for token in dict.fromkeys((closing, eos)) if token]
        self._pattern = re.compile("|".join(map(re.escape, ("".join(self._stops), *self._stops))))

    def close(self, turn: Turn, text: str) -> tuple[Turn, list[int]]:
        """Extend `turn` to the stop tokens in or right after its ending, if it has any, and return their ids too."""
        found = self._pattern.search(text, turn.ending, turn.stop + sum(map(len, self._stops)))
        if not (found and found[0] and found.start() <= turn.stop):
            return turn, []
        stops = [token for token in self._stops if token in found[0]]
        return turn._replace(stop=found.end()), self._tokenizer.convert_tokens_to_ids(stops)

    def _closing_token(self) -> str | None:
        """Find the last token of an answer that is followed by another message."""
        continued, ended = self._probe(_ANSWER, _QUESTION), self._probe(_ANSWER)
        if not (continued and ended):
            return None
        region = continued.regions[1]
        # Some templates open the next turn whether or not there is one.
        header = [
            token for token in self._tokens(continued.text[: region.before]) if token != self._tokenizer.bos_token
        ]
        following, last = (
            list(takewhile(lambda token: token not in header[:1], self._tokens(first_line(text))))
            for text in (continued.text[region.stop : region.after], ended.tail)
        )
        if shared := commonprefix([following, last]):  # noqa: RUF071
            return shared[-1]
        # The last answer ends with a different token, such as EOS.
        return following[0] if following and last and following[0] not in {*self.inner, *header[-1:]} else None

    def _inner(self, answer: Message) -> set[str]:
        if not (trace := self._probe(answer)):
            return set()
        region = trace.regions[1]
        return {*self._tokens(trace.text[region.start : region.stop])} - {*self._tokens(trace.tail)[-1:]}

    def _probe(self, answer: Message, *following: Message) -> TracedChat | None:
        """Render a question and these messages, in the first format that keeps all of the answer."""
        chat = Chat([_QUESTION, answer, *following])
        messages, statements = zip(
            *(traced(message, index) for index, message in enumerate(chat.messages)), strict=True
        )
        for message_format in message_formats(chat):
            with suppress(TemplateError):
                trace = TracedChat(self._template.render_as(message_format, messages, {}))
                if all(trace.copies(1, number) for number in range(len(statements[1]))):
                    return trace
        return None

    def _tokens(self, text: str) -> list[str]:
        """Return the added tokens in `text`, except for white space."""
        numbers = self._tokenizer.encode(text, add_special_tokens=False)
        return [self._added[number] for number in numbers if self._added.get(number, "").strip()]
