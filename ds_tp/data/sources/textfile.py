"""Reading text and JSON files, compressed or not, in bounded memory."""

import bz2
import gzip
import json
import lzma
import re
import reprlib
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from ds_tp.data.progress import Report
from ds_tp.data.sources.row import Row
from ds_tp.decoding import InvalidByteError, check_decoded, open_text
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
_BEFORE_ITEM = re.compile(r"\s*[\[,]?\s*")
_SPACE = re.compile(r"\s*")


def read_lines(path: Path, report: Report) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank, without its ending."""
    with _open(path, report) as (file, report_position):
        for number in count(1):
            if not (line := file.readline(MAX_LINE + 1)):
                return
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number}: the line is longer than the limit of {MAX_LINE:,} characters.")
            report_position()
            # Concatenated files have a byte-order mark at the start of each part.
            line = check_decoded(line, number).removeprefix("\ufeff")
            if line.strip():
                yield number, line


def read_blocks(path: Path, report: Report) -> Iterator[str]:
    """Yield the file's text, `BLOCK` characters at a time."""
    number = 1
    with _open(path, report) as (file, report_position):
        while block := file.read(BLOCK):
            report_position()
            yield check_decoded(block, number)
            number += block.count("\n")


@contextmanager
def _open(path: Path, report: Report) -> Iterator[tuple[TextIO, Callable[[], None]]]:
    try:
        size = max(path.stat().st_size, 1)
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        with path.open("rb") as raw, open_text(decompress(raw) if decompress else raw) as file:
            yield file, lambda: report(raw.tell() / size)
    except InvalidByteError as error:
        raise UserError(f"{path}, {error}") from error
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def holds_array(path: Path) -> bool:
    return next(filter(None, map(str.lstrip, read_blocks(path, lambda _: None))), "").startswith("[")


def json_values(path: Path, report: Report) -> Iterator[Row]:
    """Yield the items of a JSON array, or the value on each line, whether or not they are objects."""
    return _array_items(path, report) if holds_array(path) else _json_lines(path, report)


def json_rows(path: Path, report: Report) -> Iterator[Row]:
    """Yield the rows of a JSON file, each of which must be an object."""
    for row in json_values(path, report):
        if not isinstance(row.fields, dict):
            raise row.error(f'{reprlib.repr(row.fields)} is not an object. A row must be one, like {{"text": "..."}}.')
        yield row


def _json_lines(path: Path, report: Report) -> Iterator[Row]:
    source = f"{path}, line"
    for number, line in read_lines(path, report):
        try:
            yield Row(source, number, json.loads(line))
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{source} {number}: {reprlib.repr(line)} is not valid JSON ({reason}). "
                "The file must hold one complete object per line, or one array of objects."
            ) from error


def _array_items(path: Path, report: Report) -> Iterator[Row]:
    """Parse an array one item at a time. An item that fails to parse may just be incomplete, so more is read first."""
    blocks, decode = read_blocks(path, report), json.JSONDecoder().raw_decode
    text, line, row = "", 1, 1  # `text` starts in this line
    start = end = 0  # of the next item in `text`, from the bracket or comma before it to the one after it
    while not text.startswith("]", end):
        try:
            end = _skip(_BEFORE_ITEM, text, start)
            if row == 1 and text.startswith("]", end):
                break
            item, end = decode(text, end)
            if not text.startswith((",", "]"), end := _skip(_SPACE, text, end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except (ValueError, RecursionError) as error:
            size = len(text) - start
            # Doubling the text keeps the time linear in the length of an item.
            more = "".join(islice(blocks, size // BLOCK + 1)) if size <= MAX_LINE else ""
            if not more:
                line += text.count("\n", 0, getattr(error, "pos", end))
                reason = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
                too_long = f", or the row is longer than the limit of {MAX_LINE:,} characters" * (size > MAX_LINE)
                raise UserError(
                    f"{path}, line {line}, in row {row}: the array is not valid JSON ({reason}){too_long}."
                ) from error
            text, line, start, end = text[start:] + more, line + text.count("\n", 0, start), 0, 0
        else:
            yield Row(f"{path}, row", row, item)
            start, row = end, row + 1
    line += text.count("\n", 0, end)
    for rest in chain([text[end + 1 :]], blocks):
        line += rest.count("\n", 0, _skip(_SPACE, rest, 0))
        if rest.strip():
            raise UserError(f"{path}, line {line}: there is trailing text after the array. Put all rows in one array.")


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
