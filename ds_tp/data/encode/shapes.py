"""The shapes that a row may have (text, a chat, a question and its answer, or tokens), and how each is read."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.corpus import TokenSpan
from ds_tp.data.encode.messages import TRAINING_MARKS, Message, first_role, read_messages
from ds_tp.data.sources.row import Row, is_empty, is_null

SAMPLE_FIELDS = ("input_ids", "labels", "position_ids", "attention_mask")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")
TOKEN_FIELDS = (*SAMPLE_FIELDS, *_LOSS_MASKS, "seq_lengths")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"), ("prompt", "response"))
_CHAT_FIELDS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_INSTRUCTION_FIELDS = ("input", "context", "history")
_VERDICTS = ("label", "kto_tag")  # false on an answer that the model should not give
_ROW_MARKS = dict.fromkeys(_VERDICTS, True) | TRAINING_MARKS
_TRUTHS = {**dict.fromkeys(("true", "1", "1.0", "yes"), True), **dict.fromkeys(("false", "0", "0.0", "no"), False)}
MEDIA_FIELDS = frozenset(
    {
        medium + ending
        for medium in ("image", "video", "audio")
        for ending in ("", "s", "_path", "_paths", "_url", "_urls")
    }
    | {"pixel_values", "pixel_values_videos", "input_features"}
)
PREFERENCE_FIELDS = frozenset({"chosen", "rejected", "rejected_response", "rejected_messages"})
# The fields that can change a row's tokens or labels.
KNOWN_FIELDS = frozenset(
    (*TOKEN_FIELDS, *_CONVERSATIONS, *sum(_PAIRS, ()), *_CHAT_FIELDS, *_INSTRUCTION_FIELDS, *TRAINING_MARKS, *_VERDICTS)
)

Shape = tuple[str, ...]
"""The field that holds a row's content, or the fields of its question and its answer."""
_PLACEHOLDER = re.compile(r"<\|?(?:start_of_)?(?:image|video|audio)[\w ]*\|?>", re.IGNORECASE)


def read_token_row(row: Row, vocab_size: int) -> tuple[TokenSpan, np.ndarray]:
    """Read a row that has `input_ids`. Return it without its padding, and a mask of the tokens that were kept."""
    has = {name for name in TOKEN_FIELDS if not is_null(row.fields.get(name))}
    tokens = labels = _integers(row, "input_ids", vocab_size, "the model's vocabulary")
    if "labels" in has:
        labels = _integers(row, "labels", vocab_size, "the model's vocabulary", IGNORE_INDEX)
    for name in _LOSS_MASKS:
        if name in has:
            labels = np.where(_mask(row, name), labels, IGNORE_INDEX)
    kept = _mask(row, "attention_mask") if "attention_mask" in has else np.ones(len(tokens), dtype=bool)
    if "position_ids" in has:
        positions = _integers(row, "position_ids", 2**31, "the positions")[kept]
    else:
        positions = _packed_positions(row, int(kept.sum())) if "seq_lengths" in has else np.arange(kept.sum())
    return TokenSpan(tokens[kept], labels[kept], positions), kept


def _packed_positions(row: Row, total: int) -> np.ndarray:
    lengths = row.fields["seq_lengths"]
    if not (isinstance(lengths, list) and all(type(n) is int and n >= 0 for n in lengths) and sum(lengths) == total):
        raise row.wrong("seq_lengths", lengths, f"the lengths of its documents, which add up to {total}")
    return np.concatenate([np.arange(length) for length in (0, *lengths)])


def _mask(row: Row, field: str) -> np.ndarray:
    if isinstance(values := row.fields[field], list):
        row = row._replace(fields=row.fields | {field: [int(v) if type(v) is bool else v for v in values]})
    return _integers(row, field, 2, "a mask's values") == 1


def _integers(row: Row, field: str, limit: int, name: str, also: int | None = None) -> np.ndarray:
    """Read a field with one integer per token. Each must be `also`, or in `range(limit)`, which errors call `name`."""
    values = row.fields[field]
    if not isinstance(values, list):
        raise row.wrong(field, values, "a list of integers")
    if len(values) != len(row.fields["input_ids"]):
        raise row.error(f"{field} has {len(values)} values, but input_ids has {len(row.fields['input_ids'])}.")
    for index, value in enumerate(values):
        # isinstance would let true and false in. Data frames write 65 as 65.0.
        if type(value) is not int and not (type(value) is float and value.is_integer()):
            raise row.wrong(f"{field}[{index}]", value, "an integer")
        if not 0 <= value < limit and value != also:
            raise row.error(f"{field}[{index}] is {reprlib.repr(value)}, outside {name} (0 to {limit - 1}).")
    return np.array(values, dtype=np.int64)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    # What else the template is given: `tools`, `documents` and the row's `chat_template_kwargs`.
    variables: dict[str, Any] = field(default_factory=dict)


class Completion(NamedTuple):
    """A prompt and a completion as plain text, with no chat template. Only the completion is trained on."""

    prompt: str
    completion: str


@cache
def shapes_by_rank(text_field: str) -> list[Shape]:
    """Return the shapes in order of preference: the user's `text_field` if set, then the most processed first."""
    first = ("input_ids", "messages", "text") if text_field == "text" else (text_field, "input_ids", "messages")
    return [*((name,) for name in (*first, *_CONVERSATIONS[1:])), *_PAIRS]


def find_shape(row: Row, text_field: str) -> Shape | None:
    """Return the first shape whose fields the row fills, or None if the row is empty."""
    fields, shapes = row.fields, shapes_by_rank(text_field)
    for shape in shapes:
        if not is_empty(fields.get(shape[-1])) and _has_start(fields, shape[0]):
            return shape
    if not any(set(shape) <= fields.keys() for shape in shapes):
        raise row.error(f"the row has no field {explain_missing_fields(list(fields), text_field)}")
    return None


def _has_start(fields: dict[str, Any], name: str) -> bool:
    if name == "instruction" and name in fields and not all(is_empty(fields.get(n)) for n in ("input", "context")):
        return True
    return not is_null(fields.get(name))


def explain_missing_fields(names: list[str], text_field: str) -> str:
    """Finish the message for a row with these field `names`, which match no shape."""
    problem = f"{text_field!r}, 'messages', 'input_ids' or the like, only {names[:12]}."
    if {"chosen", "rejected"} <= set(names):
        return (
            f"{problem} These are preference pairs. To train on the better answer, rename 'chosen': to 'messages' if "
            "it holds the question too, and else to 'completion'. To train on the pairs, use TRL's DPOTrainer with "
            "ds_tp.ParallelTrainerMixin, as examples/trl_sft.py uses its SFTTrainer."
        )
    return (
        f"{problem} Name a question and its answer 'instruction' and 'output', or 'prompt' and 'completion'; a chat "
        "'messages'; and tokens 'input_ids'. For whole documents under another name than 'text', set data.text_field."
    )


def is_undesirable(row: Row) -> bool:
    """Whether the row is marked as a bad answer. A `label` must be JSON's false: 0 could be a class, for example."""
    return row.fields.get("label") is False or _truth(row.fields.get("kto_tag")) is False


def exclusion_marks(row: Row) -> Iterator[str]:
    """Describe each field of the row that may mean "do not train on this row"."""
    for name in sorted(row.fields.keys() & _ROW_MARKS.keys()):
        if _truth(value := row.fields[name]) is (not _ROW_MARKS[name]):
            yield f"{name!r} is {json.dumps(value)}"


def _truth(value: object) -> bool | None:
    return _TRUTHS.get(str(value).lower()) if isinstance(value, str | int | float) else None


def normal_form(row: Row, shape: Shape, *, has_template: bool) -> tuple[Chat | Completion, set[str]]:
    """Convert a row with a chat, or a question and an answer, to normal form. Also return the fields that were read."""
    fields = row.fields
    used = {*shape, *(name for name in _VERDICTS if _truth(fields.get(name)) is not None)}
    if len(shape) == 1:
        messages = read_messages(row, shape[0])
    elif shape[0] == "instruction":
        messages, used = _instruction(row, shape[1]), {*used, *_INSTRUCTION_FIELDS}
    elif not isinstance(fields["prompt"], str) or first_role(row, "prompt"):
        # A string is the text to train on, even if it is JSON, unless it holds the assistant's next turn.
        is_turn = first_role(row, shape[1]) in ("assistant", "call")
        answers = read_messages(row, shape[1]) if is_turn else _answers(row, shape[1])
        messages = [*(replace(message, train=False) for message in read_messages(row, "prompt")), *answers]
    elif shape[1] == "completion" and isinstance(fields["completion"], str):
        return Completion(fields["prompt"], fields["completion"]), used
    else:
        messages = [Message("user", fields["prompt"]), *_answers(row, shape[1])]
    if isinstance(system := fields.get("system"), str) and system.strip():
        if not any(message.role == "system" for message in messages):
            messages = [Message("system", system), *messages]
        if messages[0].content == system:
            used.add("system")
    variables, read = _variables(row)
    if not has_template and len(shape) == 2 and not variables:
        *context, answer = messages
        if answer == Message("assistant", answer.content) and all(m.role in ("system", "user") for m in context):
            return Completion("".join(f"{message.content}\n\n" for message in context), answer.content), used
    return Chat(messages, variables), used | read


def _instruction(row: Row, answer: str) -> list[Message]:
    history = [] if is_empty(row.fields.get("history")) else row.structure(row.fields["history"])
    if not isinstance(history, list) or not all(_is_exchange(pair) for pair in history):
        raise row.wrong("history", history, "a list of [question, answer] pairs")
    question = "\n".join(filter(None, (_string(row, name) for name in ("instruction", "input", "context"))))
    exchanges = [*history, [question, _string(row, answer)]]
    return [Message(role, text) for pair in exchanges for role, text in zip(("user", "assistant"), pair, strict=True)]


def _is_exchange(pair: object) -> bool:
    return isinstance(pair, list) and [type(text) for text in pair] == [str, str]


def _answers(row: Row, name: str) -> list[Message]:
    return [Message("assistant", row.fields[name])] if isinstance(row.fields[name], str) else read_messages(row, name)


def _string(row: Row, name: str) -> str:
    if is_empty(value := row.fields.get(name)):
        return ""
    if not isinstance(value, str):
        raise row.wrong(name, value, "a string")
    return value


def _variables(row: Row) -> tuple[dict[str, Any], set[str]]:
    """Return the row's template variables, and the fields they came from. A field in an unexpected form is skipped."""
    given = {name: row.structure(value) for name in _CHAT_FIELDS[1:] if not is_empty(value := row.fields.get(name))}
    variables, read = {}, set()
    if isinstance(settings := given.pop("chat_template_kwargs", None), dict):
        variables, read = dict(settings), {"chat_template_kwargs"}
    for name, items in given.items():
        items = [row.structure(item) for item in items] if isinstance(items, list) else [items]
        if not all(isinstance(item, dict) for item in items):
            if name == "tools":
                raise row.wrong(name, row.fields[name], "a list of objects")
            continue
        read.add(name)
        if name == "functions":  # the older form of `tools`
            name, items = "tools", [{"type": "function", "function": item} for item in items]
        if items:  # given an empty list, some templates still print their preamble
            variables[name] = [*variables.get(name, ()), *items]
    return variables, read


def check_trainable(row: Row, text_field: str) -> Row:
    """Return the row, unless it needs an image, a video or a sound, or is a preference pair. Those are refused."""
    fields = row.fields
    given = {name for name in fields.keys() & (MEDIA_FIELDS | PREFERENCE_FIELDS) if _has_content(row, fields[name])}
    if not given or not (shape := find_shape(row, text_field)):
        return row
    is_text = shape == (text_field,)
    # A document's image may be mere metadata. A question is assumed to need its image, even without a placeholder.
    found = _PLACEHOLDER.search(str([fields.get(name) for name in shape]))
    if (media := given & MEDIA_FIELDS) and (found or not is_text):
        problem = f"{found[0]} stands for the row's" if found else f"{shape[-1]!r} comes with"
        raise row.error(
            f"{problem} {min(media)!r}, but only text can be trained on here. To train on images, start from "
            "examples/trl_images.py. Otherwise leave out the rows that have images, video or sound, or remove that "
            "field if their text needs none."
        )
    answers = given & PREFERENCE_FIELDS
    if not is_text and shape != ("input_ids",) and answers - {"chosen"} and answers != {"rejected"}:
        raise row.error(
            f"with {' and '.join(map(repr, sorted(answers)))} this is a preference pair, of which only {shape[-1]!r} "
            "would be trained on. To train on the pair, use TRL's DPOTrainer with ds_tp.ParallelTrainerMixin, as "
            "examples/trl_sft.py uses its SFTTrainer. "
            f"If {shape[-1]!r} holds the answer to learn, as in an SFT split, load the rows with `datasets` and "
            f"train on the file that .remove_columns({sorted(answers)}).to_json('rows.jsonl') writes."
        )
    return row


def _has_content(row: Row, value: object) -> bool:
    """Whether a media or preference field is really filled. A bare number is a flag or a count, and is not content."""
    value = row.structure(value)
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, int | float) or _has_content(row, item) for item in items)
    return not is_empty(value) and not isinstance(value, int | float)
