"""Rows that would read as plain text or chats, but mean something that next-token training cannot give."""

import re

from ds_tp.data.encode.shapes import MEDIA_FIELDS, PREFERENCE_FIELDS, find_shape
from ds_tp.data.sources.row import Row, is_empty

_PLACEHOLDER = re.compile(r"<\|?(?:start_of_)?(?:image|video|audio)[\w ]*\|?>", re.IGNORECASE)


def check_trainable(row: Row, text_field: str) -> Row:
    """Refuse a row that shows the model an image, a video or a sound, and a chat that is half of a preference pair."""
    fields = row.fields
    given = {name for name in fields.keys() & (MEDIA_FIELDS | PREFERENCE_FIELDS) if _has_content(row, fields[name])}
    if not given or not (shape := find_shape(row, text_field)):
        return row
    is_text = shape == (text_field,)
    # Beside a document, an image may be metadata. A question is about it, whether or not a placeholder says where.
    found = _PLACEHOLDER.search(str([fields.get(name) for name in shape]))
    if (media := given & MEDIA_FIELDS) and (found or not is_text):
        problem = f"{found[0]} stands for the row's" if found else f"{shape[-1]!r} comes with"
        raise row.error(
            f"{problem} {min(media)!r}, but only text can be trained on. "
            "Leave out the rows that have images, video or sound, or remove that field if their text needs none."
        )
    answers = given & PREFERENCE_FIELDS
    if not is_text and shape != ("input_ids",) and answers - {"chosen"} and answers != {"rejected"}:
        raise row.error(
            f"with {' and '.join(map(repr, sorted(answers)))} this is a preference pair, of which only {shape[-1]!r} "
            "would be trained on. To train on the pair, use TRL's DPOTrainer with ds_tp.ParallelTrainerMixin. "
            f"If {shape[-1]!r} holds the answer to learn, as in an SFT split, load the rows with `datasets` and "
            f"train on the file that .remove_columns({sorted(answers)}).to_json('rows.jsonl') writes."
        )
    return row


def _has_content(row: Row, value: object) -> bool:
    """A number is a flag or a count, and a list or an object may hold only nulls."""
    value = row.structure(value)
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, int | float) or _has_content(row, item) for item in items)
    return not is_empty(value) and not isinstance(value, int | float)
