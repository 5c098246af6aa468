"""Refusing a data-parallel wrapper whose group holds different parts of one model.

DDP and DeepSpeed both start by broadcasting the first rank's weights over their group, which would overwrite the
other ranks' shards. transformers' Trainer builds one of the two over all ranks.
"""

from collections.abc import Container
from functools import cache, wraps

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ds_tp.engine.experts import ep_of, is_marked
from ds_tp.errors import UserError
from ds_tp.models.stage import stage_of
from ds_tp.tensor_parallel.linear import TensorParallelLayer


@cache
def guard_wrappers() -> None:
    """From now on, check DDP and DeepSpeed's engine before they broadcast. Models without our layers pass."""
    register_module_module_registration_hook(_check_ddp)
    configure = DeepSpeedEngine._configure_distributed_model

    @wraps(configure)
    def check_and_configure(engine: DeepSpeedEngine, model: nn.Module) -> None:
        group = engine.mpu.get_data_parallel_group() if hasattr(engine.mpu, "get_data_parallel_group") else None
        _check("deepspeed.initialize", model, group, "pass it mpu=context.mpu")
        configure(engine, model)

    DeepSpeedEngine._configure_distributed_model = check_and_configure


def _check_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        fix = "pass it process_group=context.dp_cp_pg"
        _check("DistributedDataParallel", child, parent.process_group, fix, parent.parameters_to_ignore)


def _check(wrapper: str, model: nn.Module, group: ProcessGroup | None, fix: str, ignored: Container[str] = ()) -> None:
    """Refuse if the wrapper's `group`, which is all ranks if None, spans different shards of the model."""
    splits: set[ProcessGroup] = set()
    for path, module in model.named_modules():
        if isinstance(module, TensorParallelLayer) and f"{path}.weight".lstrip(".") not in ignored:
            splits.add(module.pg)
        if stage := stage_of(module):
            splits.update((stage.topology.pp_pg, stage.topology.tp_pg))
    if any(ep_of(parameter) and not is_marked(parameter) for parameter in model.parameters()):
        raise UserError(
            f"{wrapper} would give this model's experts the data group of its other weights, and so mix them up. "
            "Train with ds_tp.Trainer or ds_tp.initialize."
        )
    for split in splits:
        shared = sorted(set(dist.get_process_group_ranks(split)).intersection(dist.get_process_group_ranks(group)))
        if len(shared) > 1:
            raise UserError(
                f"{wrapper} would treat ranks {shared} as copies, but each holds another part of this model, and "
                f"rank {shared[0]}'s would overwrite the others. Train with ds_tp.Trainer or ds_tp.initialize; "
                f"for transformers.Trainer, add ds_tp.ParallelTrainerMixin and pass an ordinary model. "
                f"To use {wrapper} yourself, without pp, {fix}."
            )
