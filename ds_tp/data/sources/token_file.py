"""Tokens that are read from the user's own file, which someone may rewrite during a run."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ds_tp.data.file_array import DataFileError, FileArray
from ds_tp.errors import UserError

_TOKENS_AT_ONCE = 2**22


class TokenFile(FileArray):
    """A .npy file, or raw tokens of `dtype`, as a flat array.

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
        """To be updated with each block, as `<u4`."""
        return hashlib.sha256(repr(self.shape).encode())

    def check_unchanged(self) -> None:
        """Costs one `fstat`, unless the file's times have changed: a `touch` or a `chmod` must not end a run."""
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
