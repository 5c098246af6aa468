"""A raw row of a source, before it is tokenised."""

import json
import reprlib
from typing import Any, NamedTuple

from ds_tp.errors import UserError


class Row(NamedTuple):
    """A row's fields, and where it came from. If the row is an entire .txt file, its text is an iterator of blocks."""

    source: str  # such as "a.jsonl, line" or "b.parquet, row"
    line: int
    fields: dict[str, Any]
    from_table: bool = False

    @property
    def place(self) -> str:
        return f"{self.source} {self.line}"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.place}: {problem}")

    def wrong(self, name: str, value: object, expected: str) -> UserError:
        return self.error(f"{name} is {reprlib.repr(value)}, but must be {expected}.")

    def structure(self, value: Any) -> Any:
        """Return `value` as a list or an object, parsing it if it is JSON text. Other values are returned unchanged."""
        if not isinstance(value, str):
            return _without_nulls(value) if self.from_table else value
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            return value
        if isinstance(parsed, str):  # encoded twice
            parsed = self.structure(parsed)
        return parsed if isinstance(parsed, list | dict) else value


def is_null(value: object) -> bool:
    """Whether a value is None or NaN, which is how data frames write a missing value."""
    return value is None or value != value


def is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else is_null(value) or value == []


def _without_nulls(value: Any) -> Any:
    """Remove the nulls that a table adds, to give all the objects in a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
