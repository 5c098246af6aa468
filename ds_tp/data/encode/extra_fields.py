"""Storing the rows' extra numeric fields, such as a reward, for a user's `loss_fn`."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from struct import pack
from typing import Any, BinaryIO

import numpy as np

from ds_tp.data.encode.rows import EncodedRow
from ds_tp.data.encode.shapes import SAMPLE_FIELDS

_NUMBERS = (int, float, bool)


@dataclass
class _Column:
    path: Path
    file: BinaryIO
    per_token: bool
    integers: bool = True
    hash: "hashlib._Hash" = field(default_factory=hashlib.sha256)


class ExtrasWriter:
    """Stores the fields that are, in every row, one number or one number per token of `input_ids`."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._columns: dict[str, _Column] | None = None
        self._gaps: dict[str, str] = {}
        self._first_place = ""

    def add(self, piece: EncodedRow) -> None:
        """Store the extra fields of a row. For a long row, call it only with the first piece."""
        values = _numeric_fields(piece)
        if self._columns is None:
            self._first_place = piece.row.place
            self._columns = {name: self._new(number, value) for number, (name, value) in enumerate(values.items())}
        for name in values:
            if name not in self._columns:
                self._gaps.setdefault(name, self._first_place)
        for name, column in list(self._columns.items()):
            value = values.get(name)
            if value is None or isinstance(value, np.ndarray) != column.per_token:
                self._gaps[name] = piece.row.place
                self._columns.pop(name).path.unlink()
            else:
                column.integers &= value.dtype.kind != "f" if column.per_token else type(value) is not float
                data = value.astype("<f8").tobytes() if column.per_token else pack("<d", value)
                column.file.write(data)
                column.hash.update(data)

    def manifest(self) -> dict[str, Any]:
        stored = {
            name: {
                "name": column.path.stem,
                "per_token": column.per_token,
                "integers": column.integers,
                "fingerprint": column.hash.hexdigest(),
            }
            for name, column in (self._columns or {}).items()
        }
        return {"extras": stored, "extras_missing_at": self._gaps}

    def _new(self, number: int, value: Any) -> _Column:
        path = self._folder / f"extra-{number}.bin"  # the field's name may not be a valid file name
        return _Column(path, self._stack.enter_context(path.open("wb")), isinstance(value, np.ndarray))


def _numeric_fields(piece: EncodedRow) -> dict[str, Any]:
    found = {}
    for name, value in piece.row.fields.items():
        if name in SAMPLE_FIELDS:
            continue
        if _is_number(value):
            found[name] = value
        elif piece.kept is not None and _are_numbers(value, len(piece.kept)):
            found[name] = np.array(value)[piece.kept]
    return found


def _are_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(map(_is_number, value))


def _is_number(value: Any) -> bool:
    """Whether `value` is a number that float64 holds exactly. NaN is not: data frames use it for missing values."""
    return type(value) in _NUMBERS and (abs(value) <= 2**53 or (type(value) is float and value == value))
