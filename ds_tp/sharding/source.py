"""Sources of named tensors, from which each rank reads only the boxes that it holds."""

import json
import pickle
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ds_tp.errors import UserError
from ds_tp.sharding.placement import Box, local_box, sections_of

SAFETENSORS_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64, "BOOL": torch.bool},
    **{"F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
}
_MAPPED_BYTES = 2**28


class TensorSource(Protocol):
    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        """Read one box of the tensor `name`, whose full shape must be `shape`."""


def read_full(source: TensorSource, name: str, shape: tuple[int, ...]) -> Tensor:
    return source.read(name, shape, Box.full(shape)).view(shape)


def read_into(parameter: Tensor, name: str, source: TensorSource) -> None:
    """Fill this tp rank's shard of a parameter. It must not belong to an engine yet."""
    shape, sections = sections_of(parameter)
    local = local_box(sections)
    for section in sections:
        parameter.detach().view(local.shape)[section.local.within(local)] = source.read(name, shape, section.full)


def check_stored(name: str, shape: tuple[int, ...], stored: tuple[int, ...] | None, origin: str) -> None:
    """Refuse a tensor whose `stored` shape in `origin` differs from the model's, or is None as it is missing."""
    if stored is None:
        raise UserError(f"{origin} has no tensor {name}.")
    if stored != shape:
        raise UserError(f"{name} has shape {stored} in {origin}, but {shape} in the model.")


class _StoredBox(NamedTuple):
    file: Path
    key: str
    box: Box


def piece_key(name: str, box: Box) -> str:
    """The key under which a box of a tensor is stored. A key with no `@` holds a full tensor."""
    return f"{name}@{box.rows.start},{box.columns.start}"


class FileSource(ABC):
    """Tensors in files, each stored in full or in pieces. `shapes` must list those that are in pieces."""

    def __init__(self, files: Iterable[Path], origin: str, shapes: dict[str, tuple[int, ...]] | None = None) -> None:
        self.paths, self.origin, self.shapes = list(files), origin, dict(shapes or {})
        self._pieces: defaultdict[str, list[_StoredBox]] = defaultdict(list)
        for file in self.paths:
            for key, shape in self._list(file).items():
                name, in_pieces, corner = key.partition("@")
                if in_pieces:
                    top, left = map(int, corner.split(","))
                    box = Box(range(top, top + shape[0]), range(left, left + shape[1]))
                else:
                    self.shapes[name], box = shape, Box.full(shape)
                self._pieces[name].append(_StoredBox(file, key, box))

    @abstractmethod
    def _list(self, file: Path) -> dict[str, tuple[int, ...]]:
        """The shape of each key."""

    @abstractmethod
    def _map(self, file: Path, key: str) -> Tensor:
        """A stored tensor, memory-mapped, so that only the part that is used gets read."""

    def mapped(self, name: str) -> Tensor:
        """Memory-map a tensor that is stored in full. Only the part of it that is used gets read."""
        (piece,) = self._pieces[name]
        return self._map(piece.file, piece.key)

    def holds(self, name: str) -> bool:
        return name in self._pieces

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        check_stored(name, shape, self.shapes[name] if self.holds(name) else None, self.origin)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        self.check(name, shape)
        parts = [(piece, shared) for piece in self._pieces[name] if (shared := piece.box.intersect(box)).size]
        if sum(shared.size for _, shared in parts) != box.size:
            raise UserError(f"{self.origin} lacks part of the tensor {name}.")
        result = None
        for piece, shared in parts:
            values = self._map(piece.file, piece.key).reshape(piece.box.shape)[shared.within(piece.box)]
            result = torch.empty(box.shape, dtype=values.dtype) if result is None else result
            result[shared.within(box)] = values
        assert result is not None
        return result


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class SafetensorsSource(FileSource):
    """Tensors in safetensors files.

    Each header is parsed once, here: the library parses it at every opening, and an open file keeps its pages mapped.
    """

    def __init__(self, files: Iterable[Path], origin: str, shapes: dict[str, tuple[int, ...]] | None = None) -> None:
        self._headers: dict[Path, dict[str, _Entry]] = {}
        super().__init__(files, origin, shapes)

    def _list(self, file: Path) -> dict[str, tuple[int, ...]]:
        self._headers[file] = _read_header(file)
        return {key: entry.shape for key, entry in self._headers[file].items()}

    def _map(self, file: Path, key: str) -> Tensor:
        entry = self._headers[file][key]
        if (dtype := SAFETENSORS_DTYPES.get(entry.dtype)) is None:
            raise UserError(f"{key} is {entry.dtype} in {self.origin}. Start from unquantised weights.")
        try:  # The mapping ends with the tensor.
            data = torch.from_file(str(file), shared=False, size=entry.stop, dtype=torch.uint8)[entry.start :]
        except RuntimeError as error:
            raise UserError(f"{file} cannot be read: {error}") from error
        is_aligned = entry.start % dtype.itemsize == 0  # early writers did not pad the header
        return (data if is_aligned else data.clone()).view(dtype).view(entry.shape)


def _read_header(file: Path) -> dict[str, _Entry]:
    try:
        with safe_open(file, "pt") as checked, file.open("rb") as stream:  # the library refuses a damaged file
            keys, header = checked.offset_keys(), json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = stream.tell()
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} cannot be read: {error}") from error
    return {
        key: _Entry(
            header[key]["dtype"], tuple(header[key]["shape"]), *(data + at for at in header[key]["data_offsets"])
        )
        for key in keys
    }


class StateDictSource(FileSource):
    """State dicts that `torch.save` wrote. Reading one runs no code from it."""

    _file: Path
    _tensors: dict[str, Tensor]
    _mapped_bytes: int

    def _list(self, file: Path) -> dict[str, tuple[int, ...]]:
        self._open(file)
        return {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}

    def _map(self, file: Path, key: str) -> Tensor:
        # Opening again frees the mapped pages, but unpickles the whole index, which is too slow for each read.
        if file != self._file or self._mapped_bytes > _MAPPED_BYTES:
            self._open(file)
        self._mapped_bytes += self._tensors[key].nbytes
        return self._tensors[key]

    def _open(self, file: Path) -> None:
        try:
            # The format from before torch 1.6 is no zip archive, and cannot be mapped.
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            self._tensors = {key: value.detach() for key, value in stored.items() if isinstance(value, Tensor)}
        except pickle.UnpicklingError as error:  # torch's own message advises running the file's code
            raise UserError(f"{file} cannot be read: it is damaged, or holds objects other than tensors.") from error
        except Exception as error:  # a damaged pickle may raise anything
            raise UserError(f"{file} cannot be read as a state dict: {error!r}") from error
        self._file, self._mapped_bytes = file, 0
