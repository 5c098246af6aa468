"""How ParallelTrainerMixin saves and resumes."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ds_tp.checkpoint import disk
from ds_tp.checkpoint.loading import load_checkpoint
from ds_tp.checkpoint.manifest import MANIFEST
from ds_tp.checkpoint.saving import save_checkpoint
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.engine.backend import Backend
from ds_tp.engine.mpu import ParallelContext
from ds_tp.errors import UserError
from ds_tp.integrations.guards import ModelGuard
from ds_tp.integrations.skeleton import Skeleton

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

_STATE_FOLDER = "ds_tp"  # in a checkpoint: the fp32 weights and the optimizer's state, free of the layout


class Checkpointing(Trainer):
    """The part of ParallelTrainerMixin that saves and resumes."""

    model: Any
    parallel_context: ParallelContext
    _guard: ModelGuard
    _skeleton: Skeleton
    _backend: Backend

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks must call it. The first one writes what the stock trainer would."""
        backend = self._backend
        state_dict = self._skeleton.state_dict(backend)
        sharded, self.model = self.model, self._skeleton.model
        try:
            on_first_rank("Saving the model", partial(self._save, output_dir or self.args.output_dir, state_dict))
        finally:
            self.model = sharded
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = Path(output_dir, _STATE_FOLDER)
        on_first_rank("Replacing a checkpoint", lambda: disk.remove(state) if state.exists() else None)
        save_checkpoint(self._backend.engine, state)
        super()._save_optimizer_and_scheduler(output_dir)  # the groups' settings, and the schedule

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        on_every_rank("Saving a checkpoint", lambda: None)  # no rank may look for it before the first has finished

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights are loaded with the optimizer's state, once there is an engine."""
        if not Path(resume_from_checkpoint, _STATE_FOLDER, MANIFEST).is_file():
            raise UserError(
                f"{resume_from_checkpoint} has no {_STATE_FOLDER}/{MANIFEST}: it is unfinished, or was written with "
                "save_only_model or by another trainer. To start from its weights, load it with from_pretrained."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        load_checkpoint(self._backend.engine, Path(checkpoint, _STATE_FOLDER))
        self._guard.accept_weights()
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str) -> None:
        """In a larger job, some ranks would find no file, and then draw otherwise than their tp peers."""
        last = self.parallel_context.world_size - 1
        if last == 0 or Path(checkpoint, f"rng_state_{last}.pth").is_file():
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        load_checkpoint(self._backend.engine, Path(self.state.best_model_checkpoint, _STATE_FOLDER))
        self._guard.accept_weights()
