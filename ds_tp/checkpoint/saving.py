"""Saving a checkpoint. Each rank writes the shards that it owns, straight from the optimizer's memory."""

import base64
import copy
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ds_tp import outputs
from ds_tp.checkpoint.buffers import Writers, buffers_to_write, choose_writers
from ds_tp.checkpoint.lora import Fingerprint, base_fingerprint, lora_of, stored_fragments
from ds_tp.checkpoint.manifest import BUFFERS, MANIFEST, WEIGHTS, Manifest, counters_key, file_checksum, file_name
from ds_tp.comm.control import gather_through_store, on_every_rank, on_first_rank
from ds_tp.engine.backend import Backend, Engine
from ds_tp.engine.optimizers import Fragment
from ds_tp.errors import CollectiveError, RunError, UserError
from ds_tp.sharding.source import piece_key

SAVING = "Saving a checkpoint"
# A GPU's tensors pass through host memory a file at a time.
_FILE_BYTES = 2**30

_Entries = dict[str, dict[str, Any]]  # the manifest's entries for some files


class _File(NamedTuple):
    kind: str
    tensors: dict[str, Tensor]


def save_checkpoint(engine: Engine, directory: str | Path, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a checkpoint to a new folder that all ranks can reach. All ranks must call it, between steps.

    The folder appears only once it is complete. `metadata` must be plain JSON data.
    """
    Draft(Backend(engine), Path(directory), metadata or {}).write()


class Draft:
    """A checkpoint whose content is decided, but not written yet. All ranks must make it, and then write it.

    Its tensors are views of the optimizer's memory, so no step may run before it is written or `move_state_to` is done.
    """

    def __init__(self, backend: Backend, directory: Path, metadata: Mapping[str, Any]) -> None:
        self.directory, self._context = directory, backend.context
        self._files: dict[str, _File] = {}
        self._id = on_first_rank(SAVING, self._begin)
        with self._discarding_on_failure():
            writers, base = choose_writers(backend), base_fingerprint(backend)
            parts = on_every_rank(SAVING, lambda: self._collect(backend, writers))
        self._manifest = copy.deepcopy(_manifest(backend, parts, writers, dict(metadata), base))

    @property
    def state_bytes(self) -> int:
        """The size of this rank's weights and optimizer state, all of which are fp32."""
        return sum(tensor.nbytes for tensors in self._state() for tensor in tensors.values())

    def move_state_to(self, buffer: Tensor) -> None:
        """Copy the weights and the optimizer's state into a flat `buffer`, from which they will be written."""
        start = 0
        for tensors in self._state():
            for key, tensor in tensors.items():
                tensors[key] = buffer[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
                start += tensor.numel()

    def write(self) -> None:
        """Write each rank's files, and have rank 0 complete the checkpoint."""
        with self._discarding_on_failure():
            entries = on_every_rank(SAVING, self._write_files)
            on_first_rank(SAVING, lambda: self._commit(entries))

    def write_without_collectives(self) -> None:
        """Do what `write` does, in a way that is safe on a second thread."""
        with self._discarding_on_failure():
            gather_through_store(SAVING, self._id, self._write_files, self._commit, self._context.timeout)

    def _begin(self) -> str:
        if self.directory.exists():
            raise UserError(f"{self.directory} exists already, and a checkpoint is never overwritten.")
        outputs.begin_folder(self.directory)
        return uuid.uuid4().hex

    def _collect(self, backend: Backend, writers: Writers) -> dict[str, Any]:
        """Find the tensors of this rank's files, and return its part of the manifest."""
        context, held, state = self._context, stored_fragments(backend), backend.optimizer.state
        pieces: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        counters, tower = dict[str, dict[str, float]](), backend.tower_parameter_names()
        for fragment in held:
            if kept := state.get(fragment.master_buffer, {}):
                key = counters_key(in_tower=fragment.name in tower)
                counters[key] = {"step": float(kept["step"])} if "step" in kept else {}
            for kind, value in {WEIGHTS: fragment.master_buffer, **kept}.items():
                if kind != "step" and value is not None:
                    pieces[kind].update(_pieces(fragment, kind, value))
        for kind, tensors in pieces.items():
            for number, part in enumerate(_in_files(tensors)):
                self._files[file_name(kind, context.rank, number)] = _File(kind, part)
        if buffers := buffers_to_write(backend, writers):
            self._files[file_name(BUFFERS, context.rank)] = _File(BUFFERS, buffers)
        leads_stage = context.tp_rank == 0 and context.dp_cp_pg.rank() == 0
        return {
            "shapes": {fragment.name: list(fragment.shape) for fragment in held},
            "counters": counters,
            "random_state": base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode() if leads_stage else None,
        }

    def _state(self) -> list[dict[str, Tensor]]:
        """The tensors of each file that a step would change. The model's buffers are copies already."""
        return [file.tensors for file in self._files.values() if file.kind != BUFFERS]

    def _write_files(self) -> _Entries:
        folder = outputs.draft_path(self.directory)
        return {name: _write_file(folder / name, *file) for name, file in self._files.items()}

    def _commit(self, entries: list[_Entries]) -> None:
        folder = outputs.draft_path(self.directory)
        files = {name: entry for of_rank in entries for name, entry in of_rank.items()}
        if unseen := [name for name in files if not (folder / name).exists()]:
            raise RunError(f"Rank 0 cannot see {unseen[0]}: {self.directory.parent} must be shared by all nodes.")
        (folder / MANIFEST).write_text(replace(self._manifest, files=files).to_json())
        outputs.sync(folder / MANIFEST)
        outputs.commit(folder, self.directory, files_are_synced=True)

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except RunError as error:
            if self._context.rank == 0:
                outputs.discard_draft(self.directory)
            raise RunError(f"{error}\n{self.directory} was not written; earlier checkpoints are untouched.") from error


def _write_file(path: Path, kind: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Write and sync one file, and return its entry in the manifest."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    outputs.sync(path)
    return {"holds": kind, "bytes": path.stat().st_size, "sha256": file_checksum(path)}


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
        files={},  # known once they are written
        optimizer={"type": type(backend.optimizer).__name__, "counters": {}, **merged("counters")},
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
