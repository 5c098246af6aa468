"""Writing and reading the files of a cached corpus. docs/data.md describes them."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data.cache.entries import FORMAT, reading
from ds_tp.data.corpus import Corpus, Extra, FileArray, token_dtype
from ds_tp.data.encode.extra_fields import ExtrasWriter
from ds_tp.data.encode.rows import EncodedRow, RowEncoder
from ds_tp.data.sources.row import Row

_DELTAS = ("label_deltas", "position_deltas")


def write_corpus(folder: Path, source_rows: Iterable[Row], encoder: RowEncoder, vocab_size: int, format: int) -> None:
    """Stream the tokens of the `source_rows` rows into `folder`."""
    dtype = np.dtype(token_dtype(vocab_size)).newbyteorder("<")
    hashes = {name: hashlib.sha256() for name in ("tokens", "bounds", *_DELTAS)}
    sources: list[tuple[int, str]] = []
    total = rows = context_rows = 0
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {
            name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in ("lines", "has_context", *hashes)
        }
        extras = ExtrasWriter(folder, stack)
        for piece in encoder.encode(source_rows):
            offset = total.to_bytes(8, "little")
            if piece.starts_row:
                if not sources or sources[-1][1] != piece.row.source:
                    sources.append((rows, piece.row.source))
                files["lines"].write(piece.row.line.to_bytes(8, "little"))
                files["bounds"].write(offset)
                hashes["bounds"].update(offset)
                extras.add(piece)
                has_context = piece.labels is not None and IGNORE_INDEX in piece.labels  # such a row is one piece
                files["has_context"].write(bytes([has_context]))
                rows, context_rows = rows + 1, context_rows + has_context
            files["tokens"].write(piece.tokens.astype(dtype).tobytes())
            hashes["tokens"].update(piece.tokens.astype("<u4").tobytes())
            for name, deltas in zip(_DELTAS, _deltas(piece), strict=True):
                if deltas is not None and deltas.any():
                    data = deltas.astype("<i4").tobytes()
                    files[name].seek(4 * total)  # The gap reads as zeros.
                    files[name].write(data)
                    hashes[name].update(offset + data)
            total += len(piece.tokens)
        files["bounds"].write(total.to_bytes(8, "little"))
        stored = [name for name in _DELTAS if files[name].tell()]
        for name in stored:
            files[name].truncate(4 * total)
    manifest = {
        "format": format,
        "dtype": dtype.str,
        "tokens": total,
        "rows": rows,
        "context_rows": context_rows,
        "deltas": stored,
        "sources": sources,
        "fingerprint": hashlib.sha256(b"".join(part.digest() for part in hashes.values())).hexdigest(),
        "notices": encoder.warnings.notices(),
        "stop_tokens": sorted(encoder.stop_tokens),
        **extras.manifest(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def read_corpus(folder: Path) -> Corpus:
    """Open the corpus that `write_corpus` left in `folder`."""

    def array(name: str, dtype: str, count: int) -> FileArray:
        return FileArray(folder / f"{name}.bin", dtype, count)

    def locate(row: int) -> str:
        _, source = manifest["sources"][bisect_right(manifest["sources"], row, key=lambda pair: pair[0]) - 1]
        return f"{source} {lines[row]}"

    def extra(name: str, per_token: bool, integers: bool, fingerprint: str) -> Extra:
        values = array(name, "<f8", manifest["tokens" if per_token else "rows"])
        return Extra(values, per_token, np.int64 if integers else np.float32, fingerprint)

    with reading(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        if manifest["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {manifest['format']}, and this ds_tp reads 1 to {FORMAT}")
        lines = array("lines", "<i8", manifest["rows"])
        return Corpus(
            tokens=array("tokens", manifest["dtype"], manifest["tokens"]),
            bounds=array("bounds", "<i8", manifest["rows"] + 1),
            has_context=array("has_context", "?", manifest["rows"]) if manifest.get("context_rows") else None,
            locate=locate,
            fingerprint=manifest["fingerprint"],
            notices=tuple(manifest["notices"]),
            stop_tokens=tuple(manifest.get("stop_tokens", ())),
            extras={field: extra(**stored) for field, stored in manifest.get("extras", {}).items()},
            extras_missing_at=manifest.get("extras_missing_at", {}),
            **{name: array(name, "<i4", manifest["tokens"]) for name in manifest["deltas"]},
        )


def _deltas(piece: EncodedRow) -> tuple[np.ndarray | None, np.ndarray | None]:
    return (
        None if piece.labels is None else piece.labels - piece.tokens,
        None if piece.positions is None else piece.positions - np.arange(len(piece.tokens)),
    )
