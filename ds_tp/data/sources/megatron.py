"""The .idx file that Megatron writes beside a .bin: the type of its tokens, and where its documents start."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ds_tp.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, the sequences and the document edges
# From 6 on, DeepSpeed's copy of the format numbers the types in another way. The size of the .bin tells which it is.
_TYPES = {1: ["u1"], 2: ["i1"], 3: ["i2"], 4: ["i4"], 5: ["i8"], 6: ["u2"], 7: ["u4"], 8: ["u2", "u8"]}
_AT_ONCE = 2**20


class MegatronIndex:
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
                f"Cannot read {path} as Megatron's index of {self._bin.name}: {error}. If it is none, move it away."
            ) from error
        self._bytes = self._bin.stat().st_size
        last_offset, last_length = int(self._offsets[-1]), int(self._lengths[-1])
        types = [np.dtype(f"<{name}") for name in _TYPES.get(code, ())]
        types = [dtype for dtype in types if last_offset + last_length * dtype.itemsize == self._bytes]
        if not types:
            raise self._mismatch(f"no integers of its type {code} fill {self._bytes:,} bytes")
        self.dtype = types[0]

    def bounds(self) -> Iterator[np.ndarray]:
        """In blocks: the token at which each document that has any starts, and then the total."""
        size, sequences, end = self.dtype.itemsize, len(self._offsets), 0
        for first in range(0, sequences, _AT_ONCE):
            offsets, lengths = self._offsets[first : first + _AT_ONCE], self._lengths[first : first + _AT_ONCE]
            ends = offsets + lengths.astype(np.int64) * size
            if lengths.min() < 0 or not np.array_equal(offsets, np.append(end, ends[:-1])):
                raise self._mismatch("its sequences do not follow one another")
            end = int(ends[-1])
        yield np.zeros(1, dtype=np.int64)
        start = 0
        for first in range(0, len(self._edges), _AT_ONCE):
            edges = self._edges[first : first + _AT_ONCE]
            if edges.min() < 0 or edges.max() > sequences:
                raise self._mismatch("a document starts beyond its sequences")
            starts = np.append(start, self._offsets[edges[edges < sequences]] // size)
            if (np.diff(starts) < 0).any():
                raise self._mismatch("its documents are out of order")
            yield starts[1:][(np.diff(starts) > 0) & (starts[1:] < self._bytes // size)]
            start = int(starts[-1])
        yield np.array([self._bytes // size])

    def _mismatch(self, problem: str) -> UserError:
        return UserError(f"{self.path} does not describe {self._bin.name}: {problem}. One of them is cut or damaged.")
