"""Rows that bring their own tokens."""

import reprlib

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.corpus import TokenSpan
from ds_tp.data.sources.row import Row, is_null

SAMPLE_FIELDS = ("input_ids", "labels", "position_ids", "attention_mask")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")
TOKEN_FIELDS = (*SAMPLE_FIELDS, *_LOSS_MASKS, "seq_lengths")


def given_tokens(row: Row, vocab_size: int) -> tuple[TokenSpan, np.ndarray]:
    """A row of `input_ids` less its padding, and which of the given tokens those are."""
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
    """The row's `field`: one value for each token, from 0 to below `limit` (the range called `name`), or `also`."""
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
