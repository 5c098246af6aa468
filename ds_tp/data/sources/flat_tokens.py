"""Token files (.npy, .bin and Megatron's .bin with its .idx), which are checked once and read where they lie."""

import hashlib
from pathlib import Path

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data.cache.entries import Cache, publish, reading
from ds_tp.data.corpus import Corpus, token_dtype
from ds_tp.data.file_array import FileArray
from ds_tp.data.progress import Report, progress_bar
from ds_tp.data.sources.megatron import MegatronIndex
from ds_tp.data.sources.paths import index_of, stamp
from ds_tp.data.sources.token_file import TokenFile
from ds_tp.errors import UserError

# Files that are called .bin, but start with a header that would be read as tokens.
_HEADERS = {
    b"\x93NUMPY": "was saved by numpy.save. Rename it to end in .npy",
    b"PK\x03\x04": "is a zip archive, as torch.save writes. Save its tokens with numpy.save",
    **dict.fromkeys(
        (magic.to_bytes(4, "little") for magic in (20240520, 20240801)),
        "starts with llm.c's header. Cut off its first 1,024 bytes",
    ),
}


def open_flat(path: Path, config: DataConfig, vocab_size: int, cache: Cache, progress: bool) -> Corpus:
    """The corpus of one token file. The cache remembers that its tokens have been checked, and their hash."""
    index = MegatronIndex(found) if cache.format > 1 and (found := index_of(path)) else None
    if index and config.token_dtype and np.dtype(config.token_dtype).itemsize != index.dtype.itemsize:
        raise UserError(
            f"data.token_dtype is {config.token_dtype}, but {index.path} says {index.dtype}. Remove the key."
        )
    tokens = TokenFile(path, index.dtype if index else config.token_dtype or token_dtype(vocab_size))
    if cache.format > 1 and path.suffix.lower() == ".bin" and not index:
        _check_raw(tokens, is_guess=not config.token_dtype)
    entry = cache.entry(stamp(path), tokens.dtype.str, vocab_size, *([stamp(index.path)] if index else []))
    if not entry.exists():
        with cache.building(entry) as draft:
            if not entry.exists():
                with progress_bar(f"Checking {path.name}", progress) as report:
                    (draft / "fingerprint").write_text(_scan(tokens, vocab_size, report))
                if index:
                    _write_bounds(index, draft)
                publish(draft, entry)
    bounds: FileArray | range
    with reading(entry):
        fingerprint = tokens.digest = (entry / "fingerprint").read_text()
        if index:
            bounds = FileArray(entry / "bounds.bin", "<i8")
            fingerprint += (entry / "bounds_fingerprint").read_text()
        elif len(tokens.shape) == 2:
            bounds = range(0, len(tokens) + 1, tokens.shape[1])
        else:  # A row for each sample, but none for a last token alone, which is no target.
            bounds = range(0, len(tokens) + config.seq_len - 1, config.seq_len)
    unit = "document" if index else "row"
    return Corpus(tokens, bounds, lambda row: f"{path}, {unit} {row + 1}", fingerprint)


def _check_raw(tokens: TokenFile, *, is_guess: bool) -> None:
    """Refuse what would pass for tokens of this type, though it is something else."""
    first = tokens[:8]
    head = first.tobytes()
    for magic, problem in _HEADERS.items():
        if head.startswith(magic):
            raise UserError(f"{tokens.path} {problem}.")
    # Wider integers read as narrower ones show their upper parts as zeros.
    for count in (4, 2) if is_guess else ():
        bits = 8 * count * first.itemsize
        if bits <= 64 and len(tokens) > count and len(tokens) % count == 0 and _is_wider(tokens, count):
            raise UserError(
                f"{tokens.path}, read as {tokens.dtype}, gives {', '.join(map(str, first))}: it seems to hold "
                f"{bits}-bit integers. Set data.token_dtype to its type, such as int{bits}."
            )


def _is_wider(tokens: TokenFile, count: int) -> bool:
    """Whether only the first of every `count` values is ever other than zero, in the whole file."""
    has_token = False
    for _, block in tokens.blocks():
        if block.reshape(-1, count)[:, 1:].any():
            return False
        has_token |= bool(block.any())
    return has_token


def _scan(tokens: TokenFile, vocab_size: int, report: Report) -> str:
    """Check every token, and return their hash."""
    path, digest = tokens.path, tokens.new_hash()
    for start, block in tokens.blocks():
        if int(block.min()) < 0 or int(block.max()) >= vocab_size:
            values = block.astype(np.int64)
            bad = int(np.argmax((values < 0) | (values >= vocab_size)))
            index = [int(i) for i in np.unravel_index(start + bad, tokens.shape)]
            is_raw = path.suffix.lower() == ".bin" and not index_of(path)
            hint = f" If the file is not {tokens.dtype}, set data.token_dtype." if is_raw else ""
            raise UserError(
                f"{path}, index {index}: token {block[bad]} is outside the model's vocabulary "
                f"(0 to {vocab_size - 1}).{hint}"
            )
        digest.update(block.astype("<u4").tobytes())
        report((start + len(block)) / len(tokens))
    return digest.hexdigest()


def _write_bounds(index: MegatronIndex, folder: Path) -> None:
    digest = hashlib.sha256()
    with (folder / "bounds.bin").open("wb") as file:
        for block in index.bounds():
            file.write(data := block.astype("<i8").tobytes())
            digest.update(data)
    (folder / "bounds_fingerprint").write_text(digest.hexdigest())
