"""Reading text and JSON files, compressed or not, in bounded memory."""

import bz2
import gzip
import json
import lzma
import re
import reprlib
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import ijson

from ds_tp.data.progress import Report
from ds_tp.data.sources.row import Row
from ds_tp.decoding import decoded, first_bad_byte
from ds_tp.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE = 2**25  # characters
BLOCK = 2**16  # characters

# Large corpora are packed with `zstd --long=31`, whose window the decoder refuses by default.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# The group is an escaped surrogate that lacks its pair, which ijson would turn into "?" without a word.
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)
_MAX_DEPTH = 500


def read_lines(path: Path, report: Report) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without their endings, each with its number."""
    with _open(path, report) as (file, tell):
        for number in count(1):
            if not (line := file.readline(MAX_LINE + 1)):
                return
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number}: the line is longer than the limit of {MAX_LINE:,} characters.")
            _check_decoded(line, path, number)
            tell()
            line = line.removeprefix("\ufeff")  # Joining files leaves their marks in the middle.
            if line.strip():
                yield number, line


def read_blocks(path: Path, report: Report) -> Iterator[str]:
    """The whole text, `BLOCK` characters at a time."""
    number = 1
    with _open(path, report) as (file, tell):
        while block := file.read(BLOCK):
            _check_decoded(block, path, number)
            tell()
            number += block.count("\n")
            yield block


@contextmanager
def _open(path: Path, report: Report) -> Iterator[tuple[TextIO, Callable[[], None]]]:
    try:
        size = max(path.stat().st_size, 1)
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        with path.open("rb") as raw, decoded(decompress(raw) if decompress else raw) as file:
            yield file, lambda: report(raw.tell() / size)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    if bad := first_bad_byte(text):
        raise UserError(
            f"{path}, line {first_line + bad[0]}: byte {bad[1]:#x} is not valid UTF-8. Save the file as UTF-8."
        )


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
