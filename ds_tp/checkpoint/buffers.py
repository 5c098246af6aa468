"""Saving and restoring persistent buffers. The ranks' copies of one may differ, so every distinct copy is stored."""

import hashlib
import warnings
from pathlib import Path

import torch
from torch import Tensor

from ds_tp.checkpoint.manifest import Manifest
from ds_tp.checkpoint.reading import read_buffer
from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend
from ds_tp.errors import UserError

Writers = dict[str, list[list[int]]]
"""For each buffer, by tp rank and then by rank in dp x cp: the rank whose file holds that rank's copy."""


def persistent_buffers(backend: Backend) -> dict[str, Tensor]:
    """Return the buffers that `state_dict` would hold, without calling it: under the mixin, it raises."""

    def is_persistent(name: str) -> bool:
        path, _, attribute = name.rpartition(".")
        return attribute not in backend.model.get_submodule(path)._non_persistent_buffers_set

    return {name: buffer for name, buffer in backend.model.named_buffers() if is_persistent(name)}


def choose_writers(backend: Backend) -> Writers:
    """Choose the first rank that holds each distinct copy as its writer. All ranks must call it."""
    context = backend.context
    local = {name: _digest(buffer) for name, buffer in persistent_buffers(backend).items()}
    ranks = on_every_rank("Saving a checkpoint", lambda: (context.tp_rank, context.dp_cp_pg.rank(), local))
    first_holders: dict[tuple[str, bytes], int] = {}
    places: dict[str, dict[int, dict[int, int]]] = {}
    for rank, (tp_rank, data_rank, digests) in enumerate(ranks):
        for name, digest in digests.items():
            row = places.setdefault(name, {}).setdefault(tp_rank, {})
            row.setdefault(data_rank, first_holders.setdefault((name, digest), rank))
    return {name: [list(row.values()) for row in rows.values()] for name, rows in places.items()}


def buffers_to_write(backend: Backend, writers: Writers) -> dict[str, Tensor]:
    rank = backend.context.rank
    return {
        name: _host_copy(buffer)
        for name, buffer in persistent_buffers(backend).items()
        if any(rank in row for row in writers[name])
    }


def buffers_to_restore(backend: Backend, directory: Path, manifest: Manifest) -> dict[str, Tensor]:
    """Read this rank's copies. Along an axis whose size has changed, take the first rank's, as torch's DDP does."""
    context, held = backend.context, persistent_buffers(backend)
    if manifest.buffers is None:
        if held:
            warnings.warn(f"{directory} has format 1 and holds no buffers: {min(held)} is not restored.", stacklevel=1)
        return {}
    found = {}
    for name, buffer in held.items():
        if name not in manifest.buffers:
            raise UserError(f"{directory} has no buffer {name}.")
        rows = manifest.buffers[name]
        same_tp = len(rows) == context.tensor_parallel_size
        row = rows[context.tp_rank if same_tp else 0]
        copy = read_buffer(directory, name, row[context.dp_cp_pg.rank() if len(row) == context.dp_cp_pg.size() else 0])
        mismatch = f"{name} has shape {tuple(copy.shape)} in {directory}, but {tuple(buffer.shape)} in the model"
        if copy.shape == buffer.shape:
            found[name] = copy
        elif same_tp:
            raise UserError(f"{mismatch}.")
        else:
            warnings.warn(f"{mismatch}. It was saved at tp {len(rows)}, and is not restored.", stacklevel=1)
    return found


def _host_copy(buffer: Tensor) -> Tensor:
    return buffer.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _digest(buffer: Tensor) -> bytes:
    content = _host_copy(buffer).flatten().view(torch.uint8).numpy()
    return hashlib.sha256(repr(buffer.shape).encode() + content.tobytes()).digest()
