"""Rows that would read as plain text or chats, but mean something that next-token training cannot give."""

import re

from ds_tp.data.row import Row, is_empty
from ds_tp.data.shapes import PREFERENCE_FIELDS, find_shape

_MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios"})
_PLACEHOLDER = re.compile(r"<\|?(?:start_of_)?(?:image|video|audio)[\w ]*\|?>", re.IGNORECASE)


def check_trainable(row: Row, text_field: str) -> Row:
    """Refuse a row that shows the model an image, a video or a sound, and a chat that is half of a preference pair."""
    fields = row.fields
    given = {name for name in fields.keys() & (_MEDIA | PREFERENCE_FIELDS) if not is_empty(fields[name])}
    if not given or not (shape := find_shape(row, text_field)):
        return row
    if (media := given & _MEDIA) and (found := _PLACEHOLDER.search(str([fields.get(name) for name in shape]))):
        raise row.error(
            f"{found[0]} stands for the row's {min(media)!r}, but only text can be trained on. "
            "Leave out the rows that have images, video or sound."
        )
    answers = {name for name in given - _MEDIA if isinstance(fields[name], str | list | dict)}
    if shape not in ((text_field,), ("input_ids",)) and answers - {"chosen"} and answers != {"rejected"}:
        raise row.error(
            f"with {' and '.join(map(repr, sorted(answers)))} this is a preference pair, of which only {shape[-1]!r} "
            "would be trained on. Use TRL's DPOTrainer with ds_tp.ParallelTrainerMixin, "
            f"or put the better answer in {shape[-1]!r} and remove those fields."
        )
    return row
