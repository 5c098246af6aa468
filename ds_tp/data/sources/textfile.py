"""Text files, compressed or not, read a line or a block at a time."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ds_tp.data.progress import Report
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
