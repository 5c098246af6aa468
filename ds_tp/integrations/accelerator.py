"""The `Accelerator` of a parallel trainer. Its processes are the dp ranks, and its backward pass is the engine's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin, patch_environment, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ds_tp.comm import collectives
from ds_tp.comm.topology import Topology
from ds_tp.engine.backend import Backend
from ds_tp.integrations.optimizer import copy_settings
from ds_tp.integrations.padding import RightPadding
from ds_tp.integrations.step_meter import StepMeter


class ParallelAccelerator(Accelerator):
    """Ranks that differ only in tp or cp get the same batches, and count as one process. Rank 0 is the main one."""

    def __init__(self, args: Any, context: Topology, prepare_reference: Callable[[nn.Module], None]) -> None:
        self._context, self._prepare_reference = context, prepare_reference
        self._grad_norm = torch.zeros(())
        self._is_each_main = False
        loading, on_cpu = args.accelerator_config, context.device.type == "cpu"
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

    def drive(self, backend: Backend, optimizer: Optimizer, meter: StepMeter) -> None:
        """From now on, `backward` and this optimizer's `step` are the engine's."""

        def step(*_: object) -> None:
            copy_settings(optimizer, backend.optimizer)
            with meter.recording():
                backend.optimizer_step()
            meter.end_step()
            self._grad_norm.copy_(backend.grad_norm)

        self._backend = backend
        optimizer.register_step_pre_hook(step)

    @property
    def num_processes(self) -> int:
        return self._context.data_parallel_size

    @property
    def process_index(self) -> int:
        return self._context.dp_rank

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

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> DataLoader:
        if not isinstance(data_loader.collate_fn, RightPadding):
            data_loader.collate_fn = RightPadding(data_loader.collate_fn)
        seed_worker = data_loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            data_loader.worker_init_fn = partial(seed_worker, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        """The trained model never comes here, so this is one that only scores tokens."""
        self._prepare_reference(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        return optimizer

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """The engine knows when its ZeRO stage must reduce."""
        yield

    def backward(self, loss: Tensor) -> None:
        self._backend.backward(loss, is_last=self.sync_gradients)

    def clip_grad_norm_(self, *_: object) -> Tensor:
        """The engine clips in its step. That fills in this norm, before the trainer reads it."""
        self._grad_norm = torch.zeros((), device=self.device)
        return self._grad_norm

    def gather(self, tensor: Any) -> Any:
        def gathered(own: Tensor) -> Tensor:
            return collectives.all_gather(torch.atleast_1d(own.detach()), self._context.dp_pg)()

        return recursively_apply(gathered, tensor, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            return getattr(self.gather(own[None]), {"max": "amax"}.get(reduction, reduction))(0) * scale

        return tensor if reduction == "none" else recursively_apply(reduced, tensor, error_on_other_type=True)
