"""Arrays that are read from their files on demand, however many files there are."""

import os
import resource
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import overload

import numpy as np

from ds_tp.errors import RunError

_KEPT_OPEN: "weakref.WeakSet[FileArray]" = weakref.WeakSet()


class DataFileError(RunError):
    """A file no longer gives the data that it was opened with. The run's state is sound, and can be saved."""


class FileArray:
    """`size` values of `dtype`, from byte `offset` of a file.

    It reads and does not map: a mapping holds a descriptor, and touching one whose file has shrunk kills the process.
    Files stay open until they take a quarter of `ulimit -n`. Any further ones are opened for each read.
    """

    def __init__(self, path: Path, dtype: str | np.dtype, size: int | None = None, offset: int = 0) -> None:
        self.path, self.dtype, self._offset = path, np.dtype(dtype), offset
        self._absolute_path = path.absolute()
        self._kept: int | None = None
        stored = (path.stat().st_size - offset) // self.dtype.itemsize
        self._size = stored if size is None else size
        if stored < self._size:
            raise ValueError(f"{path.name} holds {stored:,} values, not {size:,}")
        if len(_KEPT_OPEN) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            self._kept = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._kept)
            _KEPT_OPEN.add(self)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> np.ndarray: ...
    def __getitem__(self, index: int | slice) -> int | np.ndarray:
        places = range(self._size)[index]
        if isinstance(places, int):
            return self._read(places, places + 1).item()
        return self._read(places.start, places.start + len(places))

    def _read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        with self._descriptor() as descriptor:
            data = os.pread(descriptor, (stop - start) * size, self._offset + start * size)
        if len(data) < (stop - start) * size:
            raise self._changed()
        return np.frombuffer(data, self.dtype)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            if self._kept is not None:
                yield self._kept
            else:
                with self._absolute_path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise DataFileError(f"{self.path} can no longer be read: {error}") from error

    def _changed(self) -> DataFileError:
        return DataFileError(f"{self.path} was cut short during the run. Delete its folder, and it is built again.")
