"""Loading a checkpoint. Each rank reads the boxes that its layout gives it, whichever ranks wrote them."""

import base64
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ds_tp.checkpoint.buffers import buffers_to_restore, persistent_buffers
from ds_tp.checkpoint.lora import check_same_lora, stored_fragments
from ds_tp.checkpoint.manifest import Manifest, check_files, counters_key, read_manifest
from ds_tp.checkpoint.reading import stored_tensors
from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend, Engine, Progress
from ds_tp.engine.optimizers import Fragment
from ds_tp.errors import UserError

_TASK = "Loading a checkpoint"


def load_checkpoint(engine: Engine, directory: str | Path) -> dict[str, Any]:
    """Restore an engine of any layout, and return the checkpoint's metadata. All ranks must call it."""
    backend, manifest = Backend(engine), check_together(Path(directory))
    restore(backend, Path(directory), manifest)
    return manifest.metadata


def check_together(directory: Path) -> Manifest:
    """Verify every file's checksum, with the files divided among the ranks. All ranks must call it."""

    def check_local_files() -> None:
        manifest = read_manifest(directory)
        check_files(directory, manifest, list(manifest.files)[dist.get_rank() :: dist.get_world_size()])

    on_every_rank(_TASK, check_local_files)
    return read_manifest(directory)


def restore(backend: Backend, directory: Path, manifest: Manifest, *, has_weights: bool = False) -> None:
    """Restore the model, the optimizer, the schedule and the random state. All ranks must call it.

    With `has_weights`, the engine was built from this checkpoint's weights, so they are not read again.
    """
    if (kind := type(backend.optimizer).__name__) != manifest.optimizer["type"]:
        raise UserError(f"{directory} was trained with {manifest.optimizer['type']}, not {kind}.")
    restore_model(backend, directory, manifest, has_weights=has_weights)
    on_every_rank(_TASK, lambda: _restore_optimizer(backend, directory, manifest))
    backend.progress = Progress(manifest.step, manifest.scheduler, manifest.loss_scaler)
    states = manifest.random_states
    state = base64.b64decode(states[min(backend.context.pp_rank, len(states) - 1)])
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def restore_model(backend: Backend, directory: Path, manifest: Manifest, *, has_weights: bool = False) -> None:
    """Restore the weights and the buffers, and leave the optimizer's state as it is."""
    check_same_lora(backend, directory, manifest)
    weights, held = stored_tensors(directory, manifest), stored_fragments(backend)
    buffers = persistent_buffers(backend)
    stored_buffers: dict[str, torch.Tensor] = {}

    def check_fit() -> list[str]:
        for fragment in held:
            weights.check(fragment.name, fragment.shape)
        stored_buffers.update(buffers_to_restore(backend, directory, manifest))
        return [*(fragment.name for fragment in held), *buffers]

    if unused := {*manifest.shapes, *(manifest.buffers or ())}.difference(*on_every_rank(_TASK, check_fit)):
        raise UserError(f"{directory} holds {min(unused)}, which the model lacks.")
    if not has_weights:
        backend.load_weights(weights, only=manifest.shapes)
    for name, stored in stored_buffers.items():
        buffers[name].detach().copy_(stored)


def _restore_optimizer(backend: Backend, directory: Path, manifest: Manifest) -> None:
    optimizer, tower = backend.optimizer, backend.tower_parameter_names()

    def stored_counters(fragment: Fragment) -> Any:
        return manifest.optimizer.get(counters_key(in_tower=fragment.name in tower))

    trained = [each for each in backend.fragments() if each.trained and stored_counters(each) is not None]
    optimizer.state.clear()
    for master_buffer, stored in {each.master_buffer: stored_counters(each) for each in trained}.items():
        device = (
            master_buffer.device if optimizer.defaults.get("fused") or optimizer.defaults.get("capturable") else "cpu"
        )
        counters = {name: torch.tensor(value, device=device) for name, value in stored.items()}
        optimizer.state[master_buffer] = counters | {
            kind: torch.zeros_like(master_buffer) for kind in manifest.optimizer_states
        }
    for kind in manifest.optimizer_states:
        source = stored_tensors(directory, manifest, kind)
        for fragment in trained:
            if not source.holds(fragment.name):
                raise UserError(
                    f"{fragment.name} was frozen when {directory} was saved, so it has no optimizer state. "
                    "Freeze it again, or start a new run from the saved weights."
                )
            fragment.fill(optimizer.state[fragment.master_buffer][kind], source)
