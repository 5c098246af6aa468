"""The rows of a JSON file: one object per line, or one array of objects."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from ds_tp.data.progress import Report
from ds_tp.data.sources.row import Row
from ds_tp.data.sources.textfile import MAX_LINE, read_blocks, read_lines
from ds_tp.errors import UserError

# The group is an escaped surrogate that lacks its pair, which ijson would turn into "?" without a word.
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)
_MAX_DEPTH = 500


def holds_array(path: Path) -> bool:
    return next(filter(None, map(str.lstrip, read_blocks(path, lambda _: None))), "").startswith("[")


def json_values(path: Path, report: Report) -> Iterator[Row]:
    """The array's items or the file's lines, whether or not they are objects."""
    return _array(path, report) if holds_array(path) else _lines(path, report)


def json_rows(path: Path, report: Report) -> Iterator[Row]:
    for row in json_values(path, report):
        if not isinstance(row.fields, dict):
            raise row.error(f'{reprlib.repr(row.fields)} is not an object. A row must be one, like {{"text": "..."}}.')
        yield row


def _lines(path: Path, report: Report) -> Iterator[Row]:
    source = f"{path}, line"
    for number, line in read_lines(path, report):
        try:
            yield Row(source, number, json.loads(line))
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{source} {number}: {reprlib.repr(line)} is not valid JSON ({reason}). "
                "The file must hold one whole object per line, or one array of objects."
            ) from error


class _ItemBuilder:
    """Builds an array's items from ijson's events. Its own builder takes memory in the square of an item's depth."""

    def __init__(self) -> None:
        self.items: list[Any] = []  # those that are complete
        self._open: list[tuple[Any, str]] = []  # each unfinished list or object, and the key that it will go under
        self._key = ""

    def send(self, event: tuple[str, Any]) -> None:
        kind, value = event
        if kind == "map_key":
            self._key = value
        elif kind in ("start_map", "start_array"):
            if len(self._open) > _MAX_DEPTH:
                raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
            self._open.append(({} if kind == "start_map" else [] if self._open else self.items, self._key))
        elif kind in ("end_map", "end_array"):
            value, self._key = self._open.pop()
            if self._open:
                self._add(value)
        else:  # ijson's own option for floats refuses integers beyond 64 bits, such as hashes
            self._add(float(value) if isinstance(value, Decimal) else value)

    def _add(self, value: Any) -> None:
        if isinstance(parent := self._open[-1][0], list):
            parent.append(value)
        else:
            parent[self._key] = value


def _array(path: Path, report: Report) -> Iterator[Row]:
    builder = _ItemBuilder()
    items, parser = builder.items, ijson.basic_parse_coro(builder)
    source, line, rows, row_length = f"{path}, row", 1, 0, 0
    try:
        # The parser knows no line numbers, so it is fed a line at a time.
        for text in _line_parts(read_blocks(path, report)):
            if ("\\ud" in text or "\\uD" in text) and (half := max(_ESCAPE.findall(text), default="")):
                raise ValueError(f"\\{half} is half a character")
            if (row_length := row_length + len(text)) > MAX_LINE:
                raise ValueError(f"the row is longer than the limit of {MAX_LINE:,} characters")
            parser.send(text.encode())
            for item in items:
                rows, row_length = rows + 1, 0
                yield Row(source, rows, item)
            items.clear()
            line += text.endswith("\n")
        parser.close()
    except UserError:
        raise
    except (ijson.JSONError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{path}, line {line}, in row {rows + len(items) + 1}: the array is not valid JSON ({reason})."
        ) from error


def _line_parts(blocks: Iterable[str]) -> Iterator[str]:
    """The text in parts, of which none is empty, spans two lines or ends within an escape."""
    held = ""
    for block in blocks:
        *lines, held = (held + block).split("\n")
        yield from (f"{line}\n" for line in lines)
        if cut := len(held) if len(held) > MAX_LINE else held.rfind(",") + 1:
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held
