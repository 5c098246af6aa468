"""The tokens with which a chat template ends the assistant's turn, found by rendering a few small chats."""

import re
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from ds_tp.data.chat.template import ChatTemplate, TemplateError, spellings
from ds_tp.data.chat.tracers import TracedChat, traced
from ds_tp.data.chat.turns import Turn, first_line
from ds_tp.data.encode.messages import Message
from ds_tp.data.encode.shapes import Chat

_QUESTION, _ANSWER = Message("user", "q"), Message("assistant", "a")
_CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "f", "arguments": {}}}


class Stops:
    """Tokens are given by their text.

    Attributes:
        inner: the tokens after which a turn may go on, as from its reasoning to its answer or from call to call.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, None)
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self.inner = self._inner(Message("assistant", "a", "r")) | self._inner(
            Message("assistant", tool_calls=(_CALL, _CALL))
        )
        eos, closer = tokenizer.eos_token, self._closer()
        self._stops = [token for token in dict.fromkeys((closer, eos)) if token]
        self._pattern = re.compile("|".join(map(re.escape, ("".join(self._stops), *self._stops))))

    def close(self, turn: Turn, text: str) -> tuple[Turn, list[int]]:
        """`turn` up to the stop tokens in its ending or right after it, and their numbers. As it is if it has none."""
        found = self._pattern.search(text, turn.ending, turn.stop + sum(map(len, self._stops)))
        if not (found and found[0] and found.start() <= turn.stop):
            return turn, []
        stops = [token for token in self._stops if token in found[0]]
        return turn._replace(stop=found.end()), self._tokenizer.convert_tokens_to_ids(stops)

    def _closer(self) -> str | None:
        """The last token of an answer that the chat goes on from."""
        going_on, ended = self._probe(_ANSWER, _QUESTION), self._probe(_ANSWER)
        if not (going_on and ended):
            return None
        region = going_on.regions[1]
        # Some templates open the next turn whether or not there is one.
        header = [token for token in self._tokens(going_on.text[: region.before]) if token != self._tokenizer.bos_token]
        following, last = (
            list(takewhile(lambda token: token not in header[:1], self._tokens(first_line(text))))
            for text in (going_on.text[region.stop : region.after], ended.tail)
        )
        if shared := commonprefix([following, last]):  # noqa: RUF071
            return shared[-1]
        # The last answer has a token of its own, such as EOS.
        return following[0] if following and last and following[0] not in {*self.inner, *header[-1:]} else None

    def _inner(self, answer: Message) -> set[str]:
        if not (trace := self._probe(answer)):
            return set()
        region = trace.regions[1]
        return {*self._tokens(trace.text[region.start : region.stop])} - {*self._tokens(trace.tail)[-1:]}

    def _probe(self, answer: Message, *following: Message) -> TracedChat | None:
        """A question and these messages, in the first spelling in which all of the answer arrives."""
        chat = Chat([_QUESTION, answer, *following])
        messages, said = zip(*(traced(message, index) for index, message in enumerate(chat.messages)), strict=True)
        for spelling in spellings(chat):
            with suppress(TemplateError):
                trace = TracedChat(self._template.render_as(spelling, messages, {}))
                if all(trace.copies(1, number) for number in range(len(said[1]))):
                    return trace
        return None

    def _tokens(self, text: str) -> list[str]:
        """The added tokens of `text`, but for white space."""
        numbers = self._tokenizer.encode(text, add_special_tokens=False)
        return [self._added[number] for number in numbers if self._added.get(number, "").strip()]
