"""Saving a checkpoint. Each rank writes the shards that it owns, straight from the optimizer's memory."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ds_tp import outputs
from ds_tp.checkpoint.buffers import Writers, buffers_to_write, choose_writers
from ds_tp.checkpoint.lora import Fingerprint, base_fingerprint, lora_of, stored_fragments
from ds_tp.checkpoint.manifest import BUFFERS, MANIFEST, WEIGHTS, Manifest, file_checksum, file_name
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.engine.backend import Backend, Engine
from ds_tp.engine.optimizers import Fragment
from ds_tp.errors import CollectiveError, RunError, UserError
from ds_tp.sharding.source import piece_key

_TASK = "Saving a checkpoint"
# A GPU's tensors pass through host memory a file at a time.
_FILE_BYTES = 2**30


def save_checkpoint(engine: Engine, directory: str | Path, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a checkpoint to a new folder that all ranks can reach. All ranks must call it, between steps.

    The folder appears only once it is complete. `metadata` must be plain JSON data.
    """
    backend, directory = Backend(engine), Path(directory)
    draft = on_first_rank(_TASK, lambda: _begin(directory))
    try:
        writers, base = choose_writers(backend), base_fingerprint(backend)
        parts = on_every_rank(_TASK, lambda: _write_local_files(backend, draft, writers))
        manifest = partial(_manifest, backend, parts, writers, dict(metadata or {}), base)
        on_first_rank(_TASK, lambda: _finish(directory, manifest()))
    except CollectiveError:
        raise
    except RunError as error:
        if backend.context.rank == 0:
            outputs.discard_draft(directory)
        raise RunError(f"{error}\n{directory} was not written; earlier checkpoints are untouched.") from error


def _begin(directory: Path) -> Path:
    if directory.exists():
        raise UserError(f"{directory} exists already, and a checkpoint is never overwritten.")
    return outputs.begin_folder(directory)


def _write_local_files(backend: Backend, draft: Path, writers: Writers) -> dict[str, Any]:
    """Write this rank's files, and return its part of the manifest."""
    context, held, state = backend.context, stored_fragments(backend), backend.optimizer.state
    pieces: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    counters: dict[str, float] = {}
    for fragment in held:
        for kind, value in {WEIGHTS: fragment.master_buffer, **state.get(fragment.master_buffer, {})}.items():
            if kind == "step":
                counters[kind] = float(value)
            elif value is not None:
                pieces[kind].update(_pieces(fragment, kind, value))
    files: dict[str, dict[str, Any]] = {}
    for kind, tensors in pieces.items():
        for number, part in enumerate(_in_files(tensors)):
            files |= _write_file(draft / file_name(kind, context.rank, number), kind, part)
    if buffers := buffers_to_write(backend, writers):
        files |= _write_file(draft / file_name(BUFFERS, context.rank), BUFFERS, buffers)
    leads_stage = context.tp_rank == 0 and context.dp_cp_pg.rank() == 0
    return {
        "files": files,
        "shapes": {fragment.name: list(fragment.shape) for fragment in held},
        "counters": counters,
        "random_state": base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode() if leads_stage else None,
    }


def _write_file(path: Path, kind: str, tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Write and sync one file, and return its entry in the manifest."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    outputs.sync(path)
    return {path.name: {"holds": kind, "bytes": path.stat().st_size, "sha256": file_checksum(path)}}


def _pieces(fragment: Fragment, kind: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(value, Tensor) or value.shape != fragment.master_buffer.shape:
        raise UserError(
            f"The optimizer's state {kind!r} does not have one value per weight, so it cannot be resharded. "
            "Use an elementwise optimizer, such as AdamW."
        )
    for box, piece in fragment.pieces(value, fragment.owned):
        if not torch.stack(piece.aminmax()).isfinite().all():
            raise RunError(f"{fragment.name} has non-finite {kind}.")
        yield piece_key(fragment.name, box), piece.float().contiguous()


def _in_files(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Split tensors into groups that each fill one file."""
    part: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors.items():
        if part and size + tensor.nbytes > _FILE_BYTES:
            yield part
            part, size = {}, 0
        part[key] = tensor
        size += tensor.nbytes
    if part:
        yield part


def _manifest(
    backend: Backend, parts: list[dict[str, Any]], writers: Writers, metadata: dict[str, Any], base: Fingerprint | None
) -> Manifest:
    def merged(field: str) -> dict[str, Any]:
        return {key: value for part in parts for key, value in part[field].items()}

    model, progress = backend.model, backend.progress
    return Manifest(
        step=progress.step,
        shapes=merged("shapes"),
        files=merged("files"),
        optimizer={"type": type(backend.optimizer).__name__, "counters": merged("counters")},
        scheduler=progress.scheduler,
        loss_scale=backend.loss_scale,
        random_states=[part["random_state"] for part in parts if part["random_state"]],
        metadata=metadata,
        buffers=writers,
        hf_config=model.config.to_dict() if isinstance(model, PreTrainedModel) else None,
        lora=lora_of(backend),
        base_fingerprint=base,
        loss_scaler=progress.scaler,
    )


def _finish(directory: Path, manifest: Manifest) -> None:
    draft = outputs.draft_path(directory)
    if unseen := [name for name in manifest.files if not (draft / name).exists()]:
        raise RunError(f"Rank 0 cannot see {unseen[0]}: {directory.parent} must be shared by all nodes.")
    (draft / MANIFEST).write_text(manifest.to_json())
    outputs.sync(draft / MANIFEST)
    outputs.commit(draft, directory, files_are_synced=True)
