"""Token files (.npy, .bin, and Megatron's .bin with its .idx), which are checked once and then read in place."""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data.cache.entries import Cache, reading
from ds_tp.data.corpus import Corpus, DataFileError, FileArray, token_dtype
from ds_tp.data.progress import Report, progress_bar
from ds_tp.data.sources.paths import index_of, stamp
from ds_tp.errors import UserError

_TOKENS_AT_ONCE = 2**22
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, the sequences and the document edges
# From 6 on, DeepSpeed's copy of the format numbers the types in another way. The size of the .bin tells which it is.
_TYPES = {1: ["u1"], 2: ["i1"], 3: ["i2"], 4: ["i4"], 5: ["i8"], 6: ["u2"], 7: ["u4"], 8: ["u2", "u8"]}
_SEQUENCES_AT_ONCE = 2**20
# Files that are called .bin, but start with a header that would be read as tokens.
_HEADERS = {
    b"\x93NUMPY": "was saved by numpy.save. Rename it to end in .npy",
    b"PK\x03\x04": "is a zip archive, as torch.save writes. Save its tokens with numpy.save",
    **dict.fromkeys(
        (magic.to_bytes(4, "little") for magic in (20240520, 20240801)),
        "starts with llm.c's header. Cut off its first 1,024 bytes",
    ),
}


class TokenFile(FileArray):
    """A user's .npy file, or raw tokens of `dtype`, as a flat array. It notices if the file is rewritten.

    Attributes:
        digest: the hash of the tokens. Once it is set, reading fails if the file no longer has it.
    """

    def __init__(self, path: Path, dtype: str | np.dtype) -> None:
        self.digest = ""
        is_npy = path.suffix.lower() == ".npy"
        try:
            self._version = _version(path.stat())
            array = np.lib.format.open_memmap(path, "r") if is_npy else np.memmap(path, dtype, "r")
        except (OSError, ValueError) as error:
            expected = "an array saved by numpy" if is_npy else f"{dtype} tokens (data.token_dtype)"
            raise UserError(f"Cannot read {path} as {expected}: {error}") from error
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.size:
            raise UserError(
                f"{path} holds {array.dtype} values of shape {array.shape}. "
                "It must hold integers in one or two dimensions, and not be empty."
            )
        if not array.flags.c_contiguous:
            raise UserError(f"{path} is stored column by column. Save numpy.ascontiguousarray(tokens) instead.")
        super().__init__(path, array.dtype, array.size, array.offset)
        self.shape = array.shape

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, self._size, _TOKENS_AT_ONCE):
            yield start, super()._read(start, min(start + _TOKENS_AT_ONCE, self._size))

    def new_hash(self) -> "hashlib._Hash":
        """Start the hash of the tokens. Update it with each block, as `<u4`."""
        return hashlib.sha256(repr(self.shape).encode())

    def check_unchanged(self) -> None:
        """Raise if the tokens changed. This costs one `fstat`, unless the file's times changed.

        Then the tokens are hashed again, because a `touch` or a `chmod` must not end a run.
        """
        with self._descriptor() as descriptor:
            version = _version(os.fstat(descriptor))
        if version == self._version:
            return
        digest = self.new_hash()
        for _, block in self.blocks():
            digest.update(block.astype("<u4").tobytes())
        if version[0] != self._version[0] or digest.hexdigest() != self.digest:
            raise self._changed()
        self._version = version

    def _read(self, start: int, stop: int) -> np.ndarray:
        tokens = super()._read(start, stop)
        self.check_unchanged()  # afterwards, so that it covers this read
        return tokens

    def _changed(self) -> DataFileError:
        return DataFileError(
            f"{self.path} was changed while it was being read. None of its new tokens were trained on. "
            "Put the old file back to resume, or train on the new one in another train.output_dir."
        )


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class MegatronIndex:
    """The .idx file that Megatron writes beside a .bin: the tokens' dtype, and where each document starts."""

    def __init__(self, path: Path) -> None:
        self.path, self._bin = path, path.with_suffix(".bin")
        try:
            with path.open("rb") as file:
                magic, version, code, sequences, edges = _HEADER.unpack(file.read(_HEADER.size))
            if (magic, version) != (_MAGIC, 1):
                raise ValueError("it is not of version 1 of the mmap format")
            self._lengths = np.memmap(path, "<i4", "r", _HEADER.size, sequences)
            self._offsets = np.memmap(path, "<i8", "r", _HEADER.size + 4 * sequences, sequences)
            self._edges = np.memmap(path, "<i8", "r", _HEADER.size + 12 * sequences, edges)
        except (OSError, ValueError, OverflowError, struct.error) as error:
            raise UserError(
                f"Cannot read {path} as Megatron's index of {self._bin.name}: {error}. If it is unrelated, rename it."
            ) from error
        self._bytes = self._bin.stat().st_size
        last_offset, last_length = int(self._offsets[-1]), int(self._lengths[-1])
        types = [np.dtype(f"<{name}") for name in _TYPES.get(code, ())]
        types = [dtype for dtype in types if last_offset + last_length * dtype.itemsize == self._bytes]
        if not types:
            raise self._mismatch(f"no integers of its type {code} fill {self._bytes:,} bytes")
        self.dtype = types[0]

    def bounds(self) -> Iterator[np.ndarray]:
        """Yield, in blocks, the first token of each non-empty document, and then the number of tokens."""
        size, sequences, end = self.dtype.itemsize, len(self._offsets), 0
        for first in range(0, sequences, _SEQUENCES_AT_ONCE):
            offsets, lengths = (
                self._offsets[first : first + _SEQUENCES_AT_ONCE],
                self._lengths[first : first + _SEQUENCES_AT_ONCE],
            )
            ends = offsets + lengths.astype(np.int64) * size
            if lengths.min() < 0 or not np.array_equal(offsets, np.append(end, ends[:-1])):
                raise self._mismatch("its sequences do not follow one another")
            end = int(ends[-1])
        yield np.zeros(1, dtype=np.int64)
        start = 0
        for first in range(0, len(self._edges), _SEQUENCES_AT_ONCE):
            edges = self._edges[first : first + _SEQUENCES_AT_ONCE]
            if edges.min() < 0 or edges.max() > sequences:
                raise self._mismatch("a document starts beyond its sequences")
            starts = np.append(start, self._offsets[edges[edges < sequences]] // size)
            if (np.diff(starts) < 0).any():
                raise self._mismatch("its documents are out of order")
            yield starts[1:][(np.diff(starts) > 0) & (starts[1:] < self._bytes // size)]
            start = int(starts[-1])
        yield np.array([self._bytes // size])

    def _mismatch(self, problem: str) -> UserError:
        return UserError(
            f"{self.path} does not describe {self._bin.name}: {problem}. One of them is truncated or damaged."
        )


def open_flat(path: Path, config: DataConfig, vocab_size: int, cache: Cache, progress: bool) -> Corpus:
    """Open a token file as a corpus. The cache records that its tokens have been checked, and their hash."""
    index = MegatronIndex(found) if cache.format > 1 and (found := index_of(path)) else None
    if index and config.token_dtype and np.dtype(config.token_dtype).itemsize != index.dtype.itemsize:
        raise UserError(
            f"data.token_dtype is {config.token_dtype}, but {index.path} says {index.dtype}. Remove the key."
        )
    tokens = TokenFile(path, index.dtype if index else config.token_dtype or token_dtype(vocab_size))
    if cache.format > 1 and path.suffix.lower() == ".bin" and not index:
        _check_raw(tokens, is_guess=not config.token_dtype)
    entry = cache.entry(stamp(path), tokens.dtype.str, vocab_size, *([stamp(index.path)] if index else []))

    def build(draft: Path) -> None:
        with progress_bar(f"Checking {path.name}", progress) as report:
            (draft / "fingerprint").write_text(_scan(tokens, vocab_size, report))
        if index:
            _write_bounds(index, draft)

    cache.build_once(entry, build)
    bounds: FileArray | range
    with reading(entry):
        fingerprint = tokens.digest = (entry / "fingerprint").read_text()
        if index:
            bounds = FileArray(entry / "bounds.bin", "<i8")
            fingerprint += (entry / "bounds_fingerprint").read_text()
        elif len(tokens.shape) == 2:
            bounds = range(0, len(tokens) + 1, tokens.shape[1])
        else:  # One row per sample. A single token at the end is dropped, since it cannot be a target.
            bounds = range(0, len(tokens) + config.seq_len - 1, config.seq_len)
    unit = "document" if index else "row"
    return Corpus(tokens, bounds, lambda row: f"{path}, {unit} {row + 1}", fingerprint)


def _check_raw(tokens: TokenFile, *, is_guess: bool) -> None:
    """Refuse a .bin file that has a header, or that seems to hold wider integers than its dtype."""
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
    """Whether, throughout the file, only the first of every `count` values is ever non-zero."""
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
