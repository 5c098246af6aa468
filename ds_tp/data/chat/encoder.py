"""Rendering a chat, checking that nothing was lost, and labelling the assistant's turns."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.chat.template import ChatTemplate, MessageFormat, TemplateError, message_formats
from ds_tp.data.chat.tracers import Fault, Statement, TracedChat, find_faults, traced
from ds_tp.data.chat.turns import Stops, Turn, TurnFinder
from ds_tp.data.encode.messages import Message
from ds_tp.data.encode.shapes import Chat
from ds_tp.data.encode.text import check_characters, tokens_with_places
from ds_tp.data.sources.row import Row
from ds_tp.errors import UserError

_FIX = "Use a tokenizer with another template, or give rows of input_ids and labels."
_ROLES = ("system", "user", "assistant", "tool", "ipython", "observation")
_HEADER_CHARACTERS = 16  # of a turn's header, by which the turn is found in the untraced text
_PRINTED_PART = re.compile(r"""['"]type['"]: ?['"]text""")


class EncodedChat(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray
    stop_tokens: list[int]  # that end its trained turns
    warnings: list[str]  # for the user, each of the form "Rows that ..."


class _Rendering(NamedTuple):
    render: Callable[..., str]
    trace: TracedChat
    faults: list[Fault]


class ChatEncoder:
    """Encodes chats with a fast tokenizer's chat template. `date` is what the template prints as today's date."""

    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        self._tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, date)
        self._added = tokenizer.added_tokens_decoder
        special = [re.escape(token.content) for token in self._added.values() if token.special]
        self._special_token = re.compile("|".join(special) or "(?!)")

    def encode(self, row: Row, chat: Chat) -> EncodedChat:
        if not self._tokenizer.is_fast:
            raise row.error(f"a chat needs a fast tokenizer, which gives each token's offset. {_FIX}")
        messages, statements = zip(
            *(traced(message, index) for index, message in enumerate(chat.messages)), strict=True
        )
        render, trace, faults = self._render(row, chat, messages, statements)
        try:
            text = render(chat.messages)
        except TemplateError as error:
            raise _refusal(row, error) from error
        check_characters(row, text)
        tokens, places = tokens_with_places(self._tokenizer, text)
        warnings = [f"Rows in which the chat template {fault.does} {fault.what}" for fault in faults]
        trained, stop_tokens = np.zeros(len(text) + 1, dtype=bool), []
        for turn in _trained_turns(row, TurnFinder(messages, trace, render), chat, trace.text, text):
            turn, stops = self._stops.close(turn, text)
            trained[turn.start + 1 : turn.stop + 1] = True
            stop_tokens += (stops := stops or self._special_stop_token(turn, tokens, places))
            if not stops:
                warnings.append(
                    "Rows in which the chat template ends an answer with no stop token, so nothing teaches it to stop"
                )
        warnings += self._warnings(chat.messages)
        return EncodedChat(tokens, np.where(trained[places], tokens, IGNORE_INDEX), stop_tokens, warnings)

    @cached_property
    def answer_header(self) -> str:
        """The text between a question and its answer, or "" if it is unknown or has no added token."""
        exchange = [traced(Message(role, "a"), index)[0] for index, role in enumerate(("user", "assistant", "user"))]
        try:
            trace = TracedChat(self.template.render([{"role": m.role, "content": m.content} for m in exchange], {}))
        except TemplateError:
            return ""
        region = trace.regions.get(1)
        header = trace.text[region.before : region.start].strip() if region else ""
        return header if any(token.content in header for token in self._added.values()) else ""

    @cached_property
    def _stops(self) -> Stops:
        return Stops(self._tokenizer)

    def _special_stop_token(self, turn: Turn, tokens: np.ndarray, places: np.ndarray) -> list[int]:
        """Return the added token at the end of a turn that lacks the usual ending, as a tool call may."""
        last = int(np.searchsorted(places, turn.stop, side="right")) - 1
        added = self._added.get(int(tokens[last])) if last >= 0 and places[last] > turn.ending else None
        return [int(tokens[last])] if added and added.content not in self._stops.inner else []

    def _render(
        self, row: Row, chat: Chat, messages: Sequence[Message], statements: Sequence[list[Statement]]
    ) -> _Rendering:
        """Render the traced messages in the first format in which nothing essential is lost."""
        errors, losses = [], []
        for message_format in message_formats(chat):
            render = partial(self.template.render_as, message_format, variables=chat.variables)
            try:
                trace = TracedChat(render(messages))
            except TemplateError as error:
                errors += [] if message_format.parts_apart else [error]
                continue
            faults = list(find_faults(chat, statements, trace, message_format))
            fatal = [fault for fault in faults if fault.fatal]
            if _misreads_parts(chat, message_format, trace, faults):
                continue
            if not fatal:
                return _Rendering(render, trace, faults)
            losses.append(fatal)
        if not losses:
            raise _refusal(row, errors[0])
        fault = min(losses, key=len)[0]
        number = (fault.message or 0) + 1
        if fault.does == "repeats" and "content" in fault.what:
            raise row.error(f"cannot tell where the chat template puts message {number}, as it repeats it. {_FIX}")
        inline = " Reasoning that stands in the content needs no more of a template than to print it."
        hint = inline if chat.messages[number - 1].reasoning and "reasoning" in fault.what else ""
        raise row.error(f"the chat template {fault.does} {fault.what} (message {number}). {_FIX}{hint}")

    def _warnings(self, messages: Sequence[Message]) -> Iterator[str]:
        for first, second in pairwise(messages):
            if first.role == "assistant" and not (first.trained or first.tool_calls) and second.trained:
                yield "Rows whose answer follows an assistant turn as a new turn, and does not continue it"
        for message in messages:
            if message.role not in _ROLES:
                yield f"Rows with a turn of the role {message.role!r}, which is not trained on"
            elif message.train and not message.trained:
                yield "Rows that mark a turn for training that is not the assistant's, which is not trained on"
            if message.trained and not (message.content.strip() or message.tool_calls):
                yield "Rows with an empty answer"
            if found := self._special_token.search(message.content):
                yield f"Rows whose messages contain the special token {found[0]}, which is read as that token"


def end_of_turn_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens with which the chat template ends an answer, or [] if they cannot be found."""
    if not tokenizer.chat_template:
        return []
    chat = Chat([Message("user", "q"), Message("assistant", "a")])
    try:
        return ChatEncoder(tokenizer).encode(Row("", 0, {}), chat).stop_tokens
    except UserError:
        return []


def _refusal(row: Row, error: TemplateError) -> UserError:
    return row.error(f"the chat template refuses these messages: {error}")


def _misreads_parts(chat: Chat, message_format: MessageFormat, trace: TracedChat, faults: list[Fault]) -> bool:
    """Whether the template expects a string, and so printed a list of parts literally or dropped some."""
    if (message_format.content_as_parts or message_format.parts_apart) and _PRINTED_PART.search(trace.frame):
        return True
    affected = (chat.messages[fault.message or 0] for fault in faults if fault.what.startswith("the content of"))
    return message_format.parts_apart and any(message.parts for message in affected)


def _trained_turns(row: Row, finder: TurnFinder, chat: Chat, traced_text: str, text: str) -> Iterator[Turn]:
    """Yield the position in `text` of each turn that is trained on."""
    is_unchanged, done = traced_text == text, 0
    last = max((index for index, message in enumerate(chat.messages) if message.trained), default=-1)
    for index, message in enumerate(chat.messages[: last + 1]):
        # A search must pass the untrained answers too, since one may read the same as a trained one.
        if message.trained or (message.role == "assistant" and not is_unchanged):
            turn = finder.find(index)
            if not (turn := _find_untraced_turn(turn, traced_text, text, done) if turn and not is_unchanged else turn):
                raise row.error(f"cannot tell where the chat template puts message {index + 1}. {_FIX}")
            done = turn.stop
            if message.trained:
                yield turn


def _find_untraced_turn(turn: Turn, traced_text: str, text: str, done: int) -> Turn | None:
    """Find a turn of `traced_text` in `text`, after offset `done`, ignoring white space.

    The two differ if the tracers affected the template, for example by keeping it from trimming.
    """

    def loosely(start: int, stop: int) -> str:
        return "".join(rf"\s*{re.escape(word)}" for word in traced_text[start:stop].split())

    header = traced_text[max(turn.start - _HEADER_CHARACTERS, 0) : turn.start]
    body, ending = loosely(turn.start, turn.ending), loosely(turn.ending, turn.stop)
    pattern = re.compile(f"{re.escape(header.rstrip())}({body})({ending})")
    if not (found := pattern.search(text, max(done - _HEADER_CHARACTERS, 0))):
        return None
    header_space = len(header) - len(header.rstrip())
    return Turn(min(found.start(1) + header_space, found.end(1)), found.end(1), found.end(2))
