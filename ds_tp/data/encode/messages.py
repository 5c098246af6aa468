"""Converting messages from OpenAI's, TRL's and ShareGPT's formats to one normal form."""

import json
from dataclasses import dataclass, field
from typing import Any

from ds_tp.data.sources.row import Row, is_empty, is_null

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_SHAREGPT_ROLES = _ROLES | {"observation": "tool"}  # in the key `role` it is kept, for GLM's template
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# For each mark, the value that means "train on this".
TRAINING_MARKS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_PARTIAL_MARKS = ("train_detail", "training_detail")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_KEYS, *TRAINING_MARKS}


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # each has a name and parsed arguments, in `function` or by itself
    train: bool | None = None  # as the row marks it
    other: dict[str, Any] = field(default_factory=dict)  # such as `name`; the template gets them as they are
    parts: tuple[str, ...] = field(default=(), compare=False)  # of the content, if the row gives several

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and self.train is not False


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a tool call, or of a tool, that holds its name."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def read_messages(row: Row, name: str) -> list[Message]:
    """Return the messages in the row's field `name`."""
    turns = row.structure(row.fields[name])
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list):
        raise row.wrong(name, turns, "a list of messages")
    return [
        _message(row, f"message {number}", turn)
        for number, turn in enumerate(turns, 1)
        if not _is_null_system_turn(turn)
    ]


def first_role(row: Row, name: str) -> str | None:
    """Return the role of the first message in the row's field `name`, or None unless it clearly holds messages."""
    turns = row.structure(row.fields[name])
    roles = []
    for turn in map(row.structure, turns if isinstance(turns, list) else [turns]):
        is_message = isinstance(turn, dict) and turn.keys() & {"content", "value", "tool_calls", "function_call"}
        roles.append(_SHAREGPT_ROLES.get(str(turn.get("role", turn.get("from"))).lower()) if is_message else "")
    return roles[0] if roles and "" not in roles else None


def _is_null_system_turn(turn: Any) -> bool:
    """Whether this is a system turn with null content, which means that the chat has no system message."""
    if not isinstance(turn, dict) or _ROLES.get(str(turn.get("role") or turn.get("from")).lower()) != "system":
        return False
    has_content = not all(is_null(turn.get(key)) for key in ("content", "value"))
    return not has_content and all(is_empty(turn[key]) for key in turn.keys() - {"role", "from", *TRAINING_MARKS})


def _message(row: Row, name: str, given: Any) -> Message:
    turn = row.structure(given)
    turn = {key: value for key, value in turn.items() if not is_null(value)} if isinstance(turn, dict) else {}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if is_empty(content):
        content = turn.pop("refusal", content)
    calls = turn.get("tool_calls") or turn.get("function_call")
    reasoning = next((turn[key] for key in REASONING_KEYS if turn.get(key)), "")
    if not isinstance(role, str) or (content is None and not calls and not reasoning):
        raise row.wrong(name, given, "an object with a role and a content")
    if not isinstance(reasoning, str):
        raise row.wrong(f"the reasoning of {name}", reasoning, "a string")
    if any(turn.get(key) for key in _PARTIAL_MARKS):
        raise row.error(f"{name} marks parts of its text for training. Give rows of input_ids and labels for that.")
    role = (_ROLES if "role" in turn else _SHAREGPT_ROLES).get(role.lower(), role)
    if role == "call":
        role, content, calls = "assistant", None, content
    if "tool_calls" not in turn:  # the older forms give the function alone
        calls = [
            call if "function" in call else {"type": "function", "function": call}
            for call in _call_objects(row, name, calls)
        ]
    parts, thoughts = _content(row, name, role, content)
    text = "".join(parts)
    return Message(
        role,
        text,
        reasoning + thoughts,
        tuple(_call(row, name, call) for call in _call_objects(row, name, calls)),
        _training_mark(row, name, turn),
        {key: value for key, value in turn.items() if key not in _READ and value != []},
        tuple(parts) if len(parts) > 1 and text.strip() else (),
    )


def _content(row: Row, name: str, role: str, content: Any) -> tuple[list[str], str]:
    """Return the text parts and the reasoning of a message's content, which may be a string or a list of parts."""
    if content is None or isinstance(content, str):
        return [content or ""], ""
    parts = content if isinstance(content, list) else [content]
    if role in ("tool", "ipython") and not (parts and all(_is_part(part) for part in parts)):
        return [json.dumps(content, ensure_ascii=False, default=str)], ""  # a result as the function returned it
    text: list[str] = []
    reasoning: list[str] = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            expected = "text; images need examples/trl_images.py, and sound and files cannot be trained on"
            raise row.wrong(f"a part of {name}", part, expected)
        if _training_mark(row, name, part) is False:
            raise row.error(f"{name} marks parts of its text for training. Give rows of input_ids and labels for that.")
        words = next((part[key] for key in ("text", kind, "content", "value") if part.get(key) is not None), None)
        if not isinstance(words, str):
            raise row.wrong(f"a part of {name}", part, "an object with a text")
        (text if kind in _TEXT_PARTS else reasoning).append(words)
    return text, "".join(reasoning)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, "image", "image_url")


def _call_objects(row: Row, name: str, calls: Any) -> list[dict[str, Any]]:
    found = [] if is_empty(calls) else row.structure(calls)
    found = [row.structure(call) for call in found] if isinstance(found, list) else [found]
    if not all(isinstance(call, dict) for call in found):
        raise row.wrong(f"a tool call of {name}", calls, 'of the form {"name": "...", "arguments": {...}}')
    return found


def _call(row: Row, name: str, call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    if not isinstance(function.get("name"), str):
        raise row.wrong(f"a tool call of {name}", call, "an object with a name")
    key = "parameters" if "parameters" in function and "arguments" not in function else "arguments"
    arguments = {} if is_empty(function.get(key)) else row.structure(function[key])
    return with_function(
        call, {k: v for k, v in function.items() if k != key or k == "arguments"} | {"arguments": arguments}
    )


def with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """Return `call` with its function replaced."""
    return function if function_of(call) is call else call | {"function": function}


def _training_mark(row: Row, name: str, turn: dict[str, Any]) -> bool | None:
    """Return whether the turn is marked to be trained on, or None if it has no mark."""
    marks = {key: turn[key] for key in TRAINING_MARKS if not is_null(turn.get(key))}
    for key, value in marks.items():
        if value not in (0, 1):
            raise row.wrong(f"the {key} of {name}", value, "0 or 1: a turn is trained on or not")
    return all(value == TRAINING_MARKS[key] for key, value in marks.items()) if marks else None
