"""A checkpoint's tensors, for one process or for many."""

from functools import cache
from pathlib import Path

from torch import Tensor

from ds_tp.checkpoint.manifest import BUFFERS, WEIGHTS, Manifest, check_files, file_name, read_manifest
from ds_tp.checkpoint.rotation import Found, candidates, newest_whole
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import SafetensorsSource


class _StoredTensors(SafetensorsSource):
    """`shapes` lists the parameters. A persistent buffer can be read too, and is then the first rank's copy."""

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
    return _StoredTensors(directory, manifest, kind)


def find_weights(path: Path) -> Found:
    """The newest checkpoint of a run whose weights and buffers are whole."""

    def check(directory: Path) -> Manifest:
        manifest = read_manifest(directory)
        check_files(directory, manifest, manifest.files_holding(WEIGHTS) + manifest.files_holding(BUFFERS))
        return manifest

    return newest_whole(candidates(path), check)
