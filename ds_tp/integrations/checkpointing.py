"""How ParallelTrainerMixin saves and resumes."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn
from torch.utils.data import IterableDataset

from ds_tp.checkpoint.loading import restore, restore_model
from ds_tp.checkpoint.manifest import Manifest
from ds_tp.checkpoint.saving import save_checkpoint
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.engine.backend import Backend
from ds_tp.engine.mpu import ParallelContext
from ds_tp.errors import UserError
from ds_tp.integrations import checkpoint_folders as folders
from ds_tp.integrations.arguments import dtype_of
from ds_tp.integrations.checkpoint_folders import STATE_FOLDER, TRAINER_STATE
from ds_tp.integrations.guards import ModelGuard, guard_methods
from ds_tp.integrations.loaders import is_dealt_out
from ds_tp.integrations.random_states import RandomStates
from ds_tp.integrations.reference_adapter import ReferenceAdapter
from ds_tp.integrations.skeleton import Skeleton
from ds_tp.models.lora.peft_model import is_peft_model

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

_SAVING = "Saving a checkpoint"
_OLD_ORDER = "dp ranks, each of which ordered its own samples"


class Checkpointing(Trainer):
    """The part of ParallelTrainerMixin that saves and resumes."""

    model: Any
    parallel_context: ParallelContext
    _guard: ModelGuard
    _references: list[nn.Module]  # the sharded models that do not train
    _skeleton: Skeleton
    _staging: Path | None = None  # what the Trainer takes for its output folder while it writes a checkpoint
    _resumed: Manifest | None = None  # once its checksums are verified, which reads every file

    @cached_property
    def _backend(self) -> Backend:
        """The engine. It is built on first use, since TRL and the user's script may change the model until then."""
        return self._shard()

    def _ensure_sharded(self) -> Backend:
        return self._backend

    def _shard(self) -> Backend:
        raise NotImplementedError

    def _before_sharding(self, *, is_lazy: bool) -> None:
        """Keep the parts of the original model that saving and TRL's reference need."""
        is_first_rank = self.parallel_context.rank == 0
        self._skeleton = Skeleton(self.model, dtype_of(self.args), is_first_rank=is_first_rank, is_lazy=is_lazy)
        is_its_own_reference = is_peft_model(self.model) and getattr(self, "ref_model", False) is None
        self._reference_adapter = ReferenceAdapter(self.model) if is_its_own_reference else None

    def _after_sharding(self, backend: Backend) -> None:
        self._skeleton.follow(backend)
        if self._reference_adapter:
            self._reference_adapter.install(self.parallel_context.device)
        for reference in self._references:
            guard_methods(reference, {})  # only now, since TRL hashes its state dict while it sets up

    def get_num_trainable_parameters(self) -> int:
        model = self._skeleton.model if hasattr(self, "_skeleton") else self.model
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Have the first rank write what the stock trainer would, as it gathers it. All ranks must call it."""
        backend = self._backend
        self._guard.check_structure()
        on_every_rank("Saving the model", self._guard.check_weights)  # an edit may be in one rank's shard alone
        self._skeleton.take_configs()
        folder = output_dir or self.args.output_dir
        sharded, self.model = self.model, self._skeleton.model
        try:
            if self._needs_state_dict():
                on_first_rank("Saving the model", partial(self._save, folder, self._skeleton.state_dict(backend)))
            else:
                self._skeleton.stream(backend, Path(folder), save_rest=partial(self._save, folder, {}))
        finally:
            self.model = sharded
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _needs_state_dict(self) -> bool:
        """Whether other code than transformers' own picks the tensors to save: peft's, or the script's."""
        methods = getattr(self._save, "__func__", None), getattr(self.model.save_pretrained, "__func__", None)
        is_stock = methods == (transformers.Trainer._save, transformers.PreTrainedModel.save_pretrained)
        return not is_stock or self.model._hf_peft_config_loaded

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run_dir, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        self._staging = staging = on_first_rank(_SAVING, partial(folders.begin, run_dir))
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._staging = None
        on_every_rank(_SAVING, lambda: None)  # each rank has a random state to write
        if self.state.best_global_step:
            best = run_dir / f"checkpoint-{self.state.best_global_step}"
            if best.name == name or best.is_dir():
                self.state.best_model_checkpoint = str(best)
        on_first_rank(_SAVING, partial(self._commit, staging / name, run_dir))

    def _commit(self, staged: Path, run_dir: Path) -> None:
        self.state.save_to_json(str(staged / TRAINER_STATE))  # again, with the best checkpoint's final path
        folders.commit(staged, run_dir)
        checkpoint = run_dir / staged.name
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        if (limit := self.args.save_total_limit or 0) > 0:
            best = Path(self.state.best_model_checkpoint or checkpoint)
            folders.rotate(run_dir, limit, {each.resolve() for each in (checkpoint, best) if each.exists()})

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload only once the checkpoint has its final path, because the upload runs in the background."""
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(self._backend.engine, Path(output_dir, STATE_FOLDER), {"data_order": self._data_order()})
        super()._save_optimizer_and_scheduler(output_dir)  # the groups' settings, and the schedule

    # Resuming

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and (found := folders.newest(Path(self.args.output_dir))):
            resume_from_checkpoint, self._resumed = str(found[0]), found[1]
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._resumed = None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Within `train`, only check the checkpoint. It is loaded with the optimizer, once there is an engine."""
        checkpoint = Path(resume_from_checkpoint)
        if not self.is_in_train:
            self._load_weights(checkpoint)
            return
        self._resumed = self._resumed or folders.check(checkpoint)
        self.accelerator.keeps_old_order = self._has_old_order(self._resumed)
        if not self.args.ignore_data_skip and (change := self._change_of_data_order(checkpoint, self._resumed)):
            raise UserError(
                f"{checkpoint} was trained with {change}. The Trainer finds its place in the data by counting steps, "
                "so it would skip or repeat samples. Keep per_device_train_batch_size x gradient_accumulation_steps "
                "x dp as it was, or set ignore_data_skip=True to begin an epoch again."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        restore(self._backend, Path(checkpoint, STATE_FOLDER), self._resumed or folders.check(Path(checkpoint)))
        self._guard.accept_weights()
        if self._reference_adapter:
            self._reference_adapter.resume(Path(checkpoint), self._skeleton.model, self.parallel_context.device)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str) -> None:
        """If the job has grown, new ranks find no file, so all take the first rank's generators."""
        context = self.parallel_context
        if context.world_size == 1 or Path(checkpoint, f"rng_state_{context.world_size - 1}.pth").is_file():
            super()._load_rng_state(checkpoint)
            return
        load = partial(super()._load_rng_state, checkpoint)

        def of_first_rank() -> RandomStates:
            load()
            return RandomStates.now(context.device)

        on_first_rank("Loading a checkpoint", of_first_rank).restore(context.device)

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint))

    def _load_weights(self, checkpoint: Path) -> None:
        """Load only the weights. As in the stock trainer, a later `train` keeps the optimizer's current state."""
        restore_model(self._backend, checkpoint / STATE_FOLDER, folders.check(checkpoint))
        self._guard.accept_weights()

    def _data_order(self) -> dict[str, int]:
        """Return the sizes that decide which samples each step reads."""
        args = self.args
        micro_batch = self._train_batch_size * self.accelerator.batch_factor
        order = {"samples per step": micro_batch * args.gradient_accumulation_steps}
        if args.dataloader_drop_last:
            order["samples per micro-batch of all dp ranks (dataloader_drop_last)"] = micro_batch
        if self.accelerator.keeps_old_order:
            order[_OLD_ORDER] = self.accelerator.batch_factor
        return order

    def _has_old_order(self, manifest: Manifest) -> bool:
        if (recorded := manifest.metadata.get("data_order")) is not None:
            return _OLD_ORDER in recorded
        is_grouped = self.args.train_sampling_strategy == "group_by_length"
        return (dp := self.accelerator.batch_factor) > 1 and (is_grouped or is_dealt_out(self.train_dataset, dp))

    def _change_of_data_order(self, checkpoint: Path, manifest: Manifest) -> str | None:
        """Describe how this run would read other samples than the checkpoint's run, or return None."""
        now = self._data_order()
        if (then := manifest.metadata.get("data_order")) is not None:
            changed = (name for name in now if then.get(name, now[name]) != now[name])
            return next((f"{then[name]} {name}, and this run has {now[name]}" for name in changed), None)
        if isinstance(self.train_dataset, IterableDataset):
            return None
        state, samples = folders.trainer_state(checkpoint), now["samples per step"]
        size = self.num_examples(self.get_train_dataloader())
        epochs = _possible_epochs(state["global_step"], samples, size, drops_last=self.args.dataloader_drop_last)
        if any(math.isclose(epoch, state["epoch"]) for epoch in epochs):
            return None
        return f"another number of samples per step than this run's {samples}"


def _possible_epochs(step: int, samples_per_step: int, dataset_size: int, *, drops_last: bool) -> Iterator[float]:
    """Yield the values that the Trainer's `epoch` can have after `step` steps.

    An older checkpoint records nothing else from which its batch size could be inferred.
    """
    for accumulation in (each for each in range(1, samples_per_step + 1) if samples_per_step % each == 0):
        batches = max((math.floor if drops_last else math.ceil)(dataset_size * accumulation / samples_per_step), 1)
        epochs, steps = divmod(step, math.ceil(batches / accumulation))
        yield epochs + steps * accumulation / batches
