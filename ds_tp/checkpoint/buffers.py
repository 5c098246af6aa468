"""Persistent buffers. Nothing keeps the ranks' copies of one equal, so every copy that differs is stored."""

import hashlib
import warnings
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ds_tp.checkpoint.manifest import BUFFERS, Manifest, file_name
from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend
from ds_tp.errors import UserError

Writers = dict[str, list[list[int]]]
"""For each buffer, by tp rank and then by rank in dp x cp: the rank whose file holds that rank's copy."""


def persistent_buffers(backend: Backend) -> dict[str, Tensor]:
    """Those of the model's `state_dict`, which a trainer's model refuses to make."""

    def is_persistent(name: str) -> bool:
        path, _, attribute = name.rpartition(".")
        return attribute not in backend.model.get_submodule(path)._non_persistent_buffers_set

    return {name: buffer for name, buffer in backend.model.named_buffers() if is_persistent(name)}


def choose_writers(backend: Backend) -> Writers:
    """Equal copies are written once, by the first rank that holds one. All ranks must call it."""
    context = backend.context
    own = {name: _digest(buffer) for name, buffer in persistent_buffers(backend).items()}
    ranks = on_every_rank("Saving a checkpoint", lambda: (context.tp_rank, context.dp_cp_pg.rank(), own))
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


def read_buffer(directory: Path, name: str, writer: int) -> Tensor:
    with safe_open(directory / file_name(BUFFERS, writer), "pt") as stored:
        return stored.get_tensor(name)


def stored_buffers(directory: Path, manifest: Manifest) -> dict[str, Tensor]:
    """The first rank's copy of every buffer, as a single process takes them."""
    return {name: read_buffer(directory, name, writers[0][0]) for name, writers in (manifest.buffers or {}).items()}


def buffers_to_restore(backend: Backend, directory: Path, manifest: Manifest) -> dict[str, Tensor]:
    """This rank's own copies. Along an axis whose size has changed they are the first rank's, as in torch's DDP."""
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
        misfit = f"{name} has shape {tuple(copy.shape)} in {directory}, but {tuple(buffer.shape)} in the model"
        if copy.shape == buffer.shape:
            found[name] = copy
        elif same_tp:
            raise UserError(f"{misfit}.")
        else:
            warnings.warn(f"{misfit}. It was saved at tp {len(rows)}, and is not restored.", stacklevel=1)
    return found


def _host_copy(buffer: Tensor) -> Tensor:
    return buffer.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _digest(buffer: Tensor) -> bytes:
    content = _host_copy(buffer).flatten().view(torch.uint8).numpy()
    return hashlib.sha256(repr(buffer.shape).encode() + content.tobytes()).digest()
