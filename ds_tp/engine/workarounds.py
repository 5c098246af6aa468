"""Corrections to DeepSpeed where it is silently wrong, or wasteful, under tensor or pipeline parallelism."""

from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from itertools import chain
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from deepspeed import DeepSpeedEngine
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.fp16 import unfused_optimizer
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.utils import groups
from torch import Tensor

from ds_tp.comm.topology import Topology
from ds_tp.engine.optimizers import adapter_of
from ds_tp.engine.precision import LossScaler


def apply_workarounds(engine: DeepSpeedEngine, topology: Topology, ep: int) -> None:
    adapter_of(engine, topology).patch()
    # With nobody to average with, DeepSpeed would still copy every gradient out and back.
    if engine.zero_optimization_stage() == 0 and not (ep and topology.expert_groups(ep).data_pg.size() > 1):
        if topology.dp_cp_pg.size() == 1:
            engine.enable_backward_allreduce = engine.pipeline_enable_backward_allreduce = False
        engine._reduce_expert_gradients = partial(_divide, topology.dp_cp_pg.size())
    if not isinstance(engine, PipelineEngine):
        _keep_own_groups(engine)
    else:
        for weight, _ in engine.module.get_tied_weights_and_groups():
            if not weight.requires_grad:
                weight._hp_grad = None  # in bf16 the pipeline reads it of every tied weight
        if getattr(engine.optimizer, "use_grad_accum_attribute", False):
            _sum_tied_accumulators(engine)
    if engine.fp16_enabled():  # where a skipped step is usual, and holds the schedule back in every layout
        LossScaler(engine.optimizer).patch()
    else:
        _keep_schedule_in_step(engine)


@cache
def count_every_shard_in_norms() -> None:
    """Make the gradient norm count every tp rank's shards, in bf16 without ZeRO.

    DeepSpeed 0.20.3 looks for the shard flag on bf16 copies of the gradients, and so counts only tp rank 0's. Its
    module is patched, so that an engine from plain `deepspeed.initialize` also clips by the right norm.
    """
    split = unfused_optimizer.split_params_grads_into_shared_and_expert_params

    def flagged(group: list[Any]) -> tuple[list[Any], list[Any]]:
        shared_grads, expert_grads = split(group)
        shared = (parameter for parameter in group if parameter.grad is not None and not is_moe_param(parameter))
        for parameter, grad in zip(shared, shared_grads, strict=True):
            grad.tensor_model_parallel = getattr(parameter, "tensor_model_parallel", False)
        return shared_grads, expert_grads

    unfused_optimizer.split_params_grads_into_shared_and_expert_params = flagged


def checking_duplicates_quickly() -> AbstractContextManager[object]:
    """Replace DeepSpeed's quadratic check for duplicate parameters, which takes seconds for a deep model."""
    original = DeepSpeedEngine._check_for_duplicates

    def check(engine: DeepSpeedEngine, optimizer: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            original(engine, optimizer)  # for its error, which names the parameter

    return patch.object(DeepSpeedEngine, "_check_for_duplicates", check)


def without_memory_reports() -> AbstractContextManager[object]:
    """Stop `BF16_Optimizer` from printing the memory in use, and collecting garbage, twice for each group."""
    return patch.object(bf16_optimizer, "see_memory_usage", lambda *_, **__: None)


def _keep_own_groups(engine: DeepSpeedEngine) -> None:
    """Restore this engine's groups before each reduction. Without ZeRO, it reads a global that others overwrite."""
    reduce = engine.buffered_allreduce_fallback

    def reduce_on_own_groups(*args: Any, **kwargs: Any) -> None:
        groups.mpu = engine.mpu
        reduce(*args, **kwargs)

    engine.buffered_allreduce_fallback = reduce_on_own_groups


def _sum_tied_accumulators(engine: PipelineEngine) -> None:
    """Make the pipeline sum the fp32 accumulators of tied weights, into which ZeRO-1 has moved their `grad`."""
    tied = engine.module.get_tied_weights_and_groups()
    engine.module.get_tied_weights_and_groups = lambda: [
        (SimpleNamespace(grad=getattr(weight, "grad_accum", None)), group) for weight, group in tied
    ]


def _divide(ranks: int, grads_by_group: dict[str, list[Tensor]], _bucket_size: int) -> None:
    for grad in chain(*grads_by_group.values()):
        grad.div_(ranks)


def _keep_schedule_in_step(engine: DeepSpeedEngine) -> None:
    """Advance the schedule at a non-finite step too. Only some wrappers do, so the rate would vary by layout."""
    take_model_step = engine._take_model_step

    def scheduled_step(lr_kwargs: dict[str, Any] | None) -> None:
        take_model_step(lr_kwargs)
        if engine.lr_scheduler is not None and not engine.was_step_applied():
            engine.lr_scheduler.step(**(lr_kwargs or {}))

    engine._take_model_step = scheduled_step


def without_shared_memory_op() -> AbstractContextManager[object]:
    """Stop DeepSpeed from probing every op and compiling an inference-only all-reduce when it connects."""
    torch_backend = import_module("deepspeed.comm.torch")  # as an attribute, that name is torch itself
    return patch.object(torch_backend, "build_shm_op", lambda: None)
