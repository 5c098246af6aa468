"""Decoding configs and data files, which may be UTF-8, or UTF-16 or UTF-32 with a byte-order mark."""

import io
import json
import re
from typing import IO, TextIO

SURROGATE = re.compile("[\ud800-\udfff]")


class InvalidByteError(ValueError):
    """A byte that cannot be decoded. The message starts with its line."""


def open_text(binary: IO[bytes]) -> TextIO:
    """Open a seekable file as text, with every line ending read as LF. Pass what you read to `check_decoded`."""
    head = binary.read(64)
    binary.seek(0)
    encoding = json.detect_encoding(head)
    if b"\0" in head and encoding not in ("utf-16", "utf-32"):  # NUL is valid UTF-8, so it would be trained on
        raise UnicodeError("it has NUL bytes, like binary data or UTF-16 without a byte-order mark; save it as UTF-8")
    # Invalid bytes become surrogates, because a UnicodeDecodeError would not know its line.
    return io.TextIOWrapper(binary, encoding, "surrogateescape")


def check_decoded(text: str, first_line: int = 1) -> str:
    """Return `text`, or raise an `InvalidByteError` that gives the line of its first invalid byte."""
    if not text.isascii() and (bad := SURROGATE.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        byte = ord(bad[0]) - 0xDC00
        raise InvalidByteError(f"line {line}: byte {byte:#x} is not valid UTF-8. Save the file as UTF-8.")
    return text
