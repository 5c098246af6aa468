"""The `Accelerator` of a parallel trainer. It presents all ranks of the job to the trainer as one process."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin, find_batch_size, patch_environment
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from ds_tp.comm.control import on_every_rank
from ds_tp.comm.topology import Topology
from ds_tp.engine.backend import Backend
from ds_tp.errors import UserError
from ds_tp.integrations.arguments import batch_factor
from ds_tp.integrations.guards import ModelGuard, PendingNorm
from ds_tp.integrations.loaders import for_one_process
from ds_tp.integrations.optimizer import copy_settings


class ParallelAccelerator(Accelerator):
    """All ranks get the same batches and the same results from the model, so there is nothing to gather.

    Attributes:
        batch_factor: a batch has this many times the rows that the arguments give for a device.
        keeps_old_order: whether the run began with an earlier release's order of samples; see `for_one_process`.
    """

    keeps_old_order = False

    def __init__(self, args: Any, context: Topology, prepare_reference: Callable[[nn.Module], None]) -> None:
        self._context, self._prepare_reference = context, prepare_reference
        self._pending_norms: list[PendingNorm] = []
        self._is_each_main = self._has_gradients = self._is_triggered = False
        loading, on_cpu = args.accelerator_config, context.device.type == "cpu"
        self._would_dispatch_streams = loading.dispatch_batches is not False
        self.batch_factor = batch_factor(args, context.data_parallel_size)
        # Accelerate has looked at the job already. It takes CPU ranks for lone processes unless it is told otherwise,
        # and in its DeepSpeed mode it would build an engine of its own, over all ranks.
        AcceleratorState._reset_state(reset_partial_state=True)
        with patch_environment(accelerate_use_deepspeed="false"):
            args.distributed_state = PartialState(cpu=on_cpu)
            super().__init__(
                cpu=on_cpu,
                mixed_precision="no",  # the engine sets the precision
                gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # and the trainer counts
                dataloader_config=DataLoaderConfiguration(
                    split_batches=loading.split_batches,
                    dispatch_batches=False,
                    even_batches=loading.even_batches,
                    use_seedable_sampler=loading.use_seedable_sampler,
                    data_seed=args.data_seed,
                    non_blocking=loading.non_blocking,
                ),
            )

    def drive(
        self,
        backend: Backend,
        optimizer: Optimizer,
        guard: ModelGuard,
        measuring: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Route `backward`, and this optimizer's `step`, to the engine. The update runs inside `measuring`."""

        def step(*_: object) -> None:
            self._check_has_gradients()
            self._has_gradients = False
            guard.hide_gradients(False)
            guard.check_weights()
            copy_settings(optimizer, backend.optimizer)
            with measuring():
                backend.optimizer_step()
            guard.accept_weights()
            while self._pending_norms:
                self._pending_norms.pop().settle(backend.grad_norm)

        self._backend, self._guard = backend, guard
        optimizer.register_step_pre_hook(step)

    @property
    def num_processes(self) -> int:
        return 1

    @property
    def process_index(self) -> int:
        return 0

    @property
    def is_main_process(self) -> bool:
        return self._is_each_main or self._context.rank == 0

    @contextmanager
    def each_as_main_process(self) -> Iterator[None]:
        self._is_each_main = True
        try:
            yield
        finally:
            self._is_each_main = False

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._backend.has_overflowed

    def prepare_data_loader(self, data_loader: DataLoader, *_: Any, **__: Any) -> DataLoader:
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            data_loader = for_one_process(data_loader, self.batch_factor, in_old_order=self.keeps_old_order)
        return super().prepare_data_loader(data_loader, device_placement=True)

    def note_batch(self, batch: Any) -> None:
        """Record a stream's batch size, so that a short last batch is weighted by its rows, as in Accelerate."""
        loader = self.gradient_state.active_dataloader
        if self._would_dispatch_streams and loader is not None and isinstance(loader.dataset, IterableDataset):
            loader.remainder = find_batch_size(batch)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        """Shard a reference model or a teacher, which only scores tokens. The trained model never comes here."""
        self._prepare_reference(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        return optimizer

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Return the trainer's model for the engine, which holds only the inner model of a `PeftModel`."""
        if hasattr(self, "_backend") and model is self._backend.engine:
            return self._guard.model
        return super().unwrap_model(model, *args, **kwargs)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Do nothing: the engine knows when its ZeRO stage must reduce the gradients."""
        yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._has_gradients or any(options.values()):
            raise UserError("A micro-batch takes one plain backward pass here. Add up its losses, and call it once.")
        self._guard.check_loss(loss)
        self._backend.backward(loss, is_last=self.sync_gradients)
        if self.sync_gradients:
            self._has_gradients = True
            self._guard.hide_gradients(True)

    def clip_grad_norm_(self, _parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """Return a placeholder for the norm. The engine clips in its step, which fills in the placeholder."""
        if norm_type != 2 or max_norm != (self._backend.clip_norm or math.inf):
            raise UserError(
                f"The script clips gradients to {max_norm}, but the engine clips their 2-norm to the max_grad_norm "
                f"that it was built with, {self._backend.clip_norm}."
            )
        self._check_has_gradients()
        self._pending_norms.append(torch.zeros((), device=self.device).as_subclass(PendingNorm))
        return self._pending_norms[-1]

    def _check_has_gradients(self) -> None:
        if not self._has_gradients:
            raise UserError(
                "The engine does not have this step's gradients yet. Call self.accelerator.backward, not "
                "loss.backward, and leave clipping and the update to the trainer."
            )

    def gather(self, tensor: Any) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Accelerate joins all ranks' lists of objects. They are equal here, so keep only one."""
        gathered = super().gather_for_metrics(input_data, use_gather_object)
        return gathered[: len(input_data)] if isinstance(gathered, list) else gathered

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> AbstractContextManager[Any]:
        return nullcontext(inputs)

    def set_trigger(self) -> None:
        self._is_triggered = True

    def check_trigger(self) -> bool:
        """Whether any rank has set it, which is how a script makes all ranks stop in the same step."""
        was_set, self._is_triggered = self._is_triggered, False
        return any(on_every_rank("Checking the trigger", lambda: was_set))
