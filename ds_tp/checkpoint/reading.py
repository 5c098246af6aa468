"""Reading a checkpoint's tensors. This needs neither an engine nor ranks."""

from functools import cache
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from ds_tp.checkpoint.manifest import BUFFERS, WEIGHTS, Manifest, check_files, file_name, read_manifest
from ds_tp.checkpoint.rotation import Found, candidates, newest_complete
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import SafetensorsSource


class _StoredTensors(SafetensorsSource):
    """A source of a checkpoint's parameters, which `shapes` lists, and of the first rank's persistent buffers."""

    def __init__(self, directory: Path, manifest: Manifest, kind: str) -> None:
        shapes = {name: tuple(shape) for name, shape in manifest.shapes.items()}
        super().__init__([directory / name for name in manifest.files_holding(kind)], f"{directory} ({kind})", shapes)
        writers = manifest.buffers or {}
        self._buffer_files = {name: directory / file_name(BUFFERS, ranks[0][0]) for name, ranks in writers.items()}
        self._open = cache(lambda file: SafetensorsSource([file], str(file)))

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if file := self._buffer_files.get(name):
            return self._open(file).read(name, shape, box)
        return super().read(name, shape, box)


def stored_tensors(directory: Path, manifest: Manifest, kind: str = WEIGHTS) -> SafetensorsSource:
    """Open the weights, or the optimizer state that `kind` names."""
    return _StoredTensors(directory, manifest, kind)


def read_buffer(directory: Path, name: str, writer: int) -> Tensor:
    with safe_open(directory / file_name(BUFFERS, writer), "pt") as stored:
        return stored.get_tensor(name)


def stored_buffers(directory: Path, manifest: Manifest) -> dict[str, Tensor]:
    """Read the first rank's copy of every buffer, which is the one that a single process uses."""
    return {name: read_buffer(directory, name, writers[0][0]) for name, writers in (manifest.buffers or {}).items()}


def find_weights(path: Path) -> Found:
    """Find a run's newest checkpoint whose weights and buffers are intact. Its optimizer state is not checked."""

    def check(directory: Path) -> Manifest:
        manifest = read_manifest(directory)
        check_files(directory, manifest, manifest.files_holding(WEIGHTS) + manifest.files_holding(BUFFERS))
        return manifest

    return newest_complete(candidates(path), check)
