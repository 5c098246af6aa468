"""Building a DeepSpeed engine for a parallel model."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import set_z3_leaf_module
from torch import nn
from torch.optim import Optimizer

from ds_tp.comm import collectives
from ds_tp.comm.control import on_every_rank
from ds_tp.config import ParallelismConfig, resolve_deepspeed
from ds_tp.config.deepspeed.block import check_zero_with_experts
from ds_tp.config.deepspeed.precision import gradient_format, precision_of
from ds_tp.engine.allocate import Dtypes, allocate, allocate_partitioned, fusable_order
from ds_tp.engine.backend import Backend
from ds_tp.engine.config_check import check_with_deepspeed
from ds_tp.engine.experts import announcing_experts, ep_of, mark_experts
from ds_tp.engine.mpu import ParallelContext
from ds_tp.engine.parameter_groups import separate_groups, spared_parameters
from ds_tp.engine.pipeline import add_placeholder, keep_backward_going, staged_module
from ds_tp.engine.precision import allowing_fp16, allowing_fp32_accumulation, engine_dtypes, without_casting
from ds_tp.engine.schedule import FactorLR, Schedule
from ds_tp.engine.tower import IS_TOWER, skip_idle_tower
from ds_tp.engine.traffic import mark_phases, meter_deepspeed
from ds_tp.engine.workarounds import apply_workarounds, checking_duplicates_quickly, without_memory_reports
from ds_tp.errors import UserError
from ds_tp.hf.empty import cast_buffers, load_buffers
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.hf.towers import tower_modules
from ds_tp.models.hooks import drop_training_hooks
from ds_tp.models.packing import pack_weights
from ds_tp.models.patching import first_argument
from ds_tp.models.stage import Stage, stage_of
from ds_tp.parallelization import stage_for
from ds_tp.sharding.placement import placement_of
from ds_tp.sharding.source import TensorSource
from ds_tp.tensor_parallel.mlp import TensorParallelMLP

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def initialize(
    model: nn.Module,
    parallel_context: ParallelContext,
    config: Mapping[str, Any] | str | Path,
    *,
    optimizer: OptimizerFactory | None = None,
    weights: TensorSource | None = None,
    schedule: Schedule | None = None,
    no_decay: Collection[str] = (),
) -> deepspeed.DeepSpeedEngine:
    """Build DeepSpeed's engine for a parallel model, or its pipeline engine when pp is above 1.

    `config` holds DeepSpeed's keys, with `train_batch_size` = micro x accumulation x dp, whatever cp is.
    `optimizer` replaces the config's; it must work element by element. A model on the meta device needs `weights`.
    `schedule` replaces the config's scheduler: it gives the factor on the rate, from the number of updates made.
    `no_decay` names the weights that weight decay spares: any of "norm", "bias" and "embedding".
    """
    context = parallel_context
    stage = None if isinstance(model, PipelineModule) else stage_for(model, context)
    is_transformers_stage = stage is not None and not stage.spec.has_plan
    model = stage.model if stage else model  # without a PeftModel's wrapper
    ep, pp_engine = (stage.ep, stage.layout.pp_engine) if stage else (0, "1f1b")
    layout = ParallelismConfig(**context.sizes, pp_engine=pp_engine)
    settings = _checked_settings(config, layout, has_optimizer=optimizer is not None, has_schedule=schedule is not None)
    zero = settings["zero_optimization"]
    if layout.pp > 1 and stage is None and not isinstance(model, PipelineModule):
        raise UserError("With pp above 1, pass a model from ds_tp.parallelize or a ds_tp.pipeline_module.")
    is_zero_3 = zero["stage"] == 3
    for block in stage.irregular_blocks() if stage and is_zero_3 else ():
        _make_leaf(block)
    if ep:
        check_zero_with_experts(zero)
        mark_experts(model.parameters(), context, ep)
    meter_deepspeed(context)
    elements = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    dtype = DTYPES[precision_of(settings)]
    spared = spared_parameters(model, no_decay)
    dtypes = engine_dtypes(model, dtype, zero, layout.pp)
    # Every stage needs the same kinds of optimizer group. A placeholder weight fills each kind that this one lacks.
    local_kinds = {(ep_of(each), each in spared, dtypes[each]) for each in dtypes if each.requires_grad}
    kinds = (
        local_kinds.union(*on_every_rank("Building the engine", lambda: local_kinds)) if layout.pp > 1 else local_kinds
    )
    if not kinds:
        raise UserError("The model has nothing to train: none of its parameters requires a gradient.")
    if weights is not None:
        load_buffers(model, weights)
    if is_transformers_stage:
        cast_buffers(model, dtype)
    if stage is not None:
        dtypes = _with_packed_base(stage, weights, dtypes)
    _place(model, context, dtypes, zero, has_weights=weights is not None)
    if stage is not None and layout.pp > 1:
        model = staged_module(stage)
    for kind_ep, is_spared, kind_dtype in sorted(kinds - local_kinds, key=str):
        placeholder = add_placeholder(model, context, kind_dtype, kind_ep)
        spared.update([placeholder] * is_spared)
    if layout.pp > 1 and context.pp_rank == 0:  # a later stage's input needs a gradient already
        keep_backward_going(model)
    trained = fusable_order(parameter for parameter in model.parameters() if parameter.requires_grad)
    basic_optimizer = optimizer(trained) if optimizer else fused_optimizer(trained, settings["optimizer"])
    tower = stage.tower if stage else None
    separate_groups(basic_optimizer, spared, ep, tower.parameters.values() if tower else ())
    trains_experts = any(kind_ep for kind_ep, *_ in kinds)
    announcing = announcing_experts(model) if trains_experts and not is_zero_3 else nullcontext()
    with (
        announcing,
        allowing_fp16(),
        allowing_fp32_accumulation(zero),
        without_casting(),
        checking_duplicates_quickly(),
        without_memory_reports(),
    ):
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=basic_optimizer,
            lr_scheduler=schedule and partial(FactorLR, schedule),
            config=_engine_config(settings, context, elements, has_stage=is_transformers_stage),
            mpu=None if isinstance(model, PipelineModule) else context.mpu,
        )
    engine.parallel_context = context  # public, and the one attribute that we add
    if is_zero_3:
        _register_weight_readers(model)
    apply_workarounds(engine, context, ep)
    if tower and any(IS_TOWER in group for group in basic_optimizer.param_groups):
        skip_idle_tower(engine, basic_optimizer, tower, context)
    mark_phases(engine)
    if weights is not None:
        Backend(engine).load_weights(weights)
    return engine


def _checked_settings(
    config: Mapping[str, Any] | str | Path, layout: ParallelismConfig, *, has_optimizer: bool, has_schedule: bool
) -> dict[str, Any]:
    settings = resolve_deepspeed(config, layout, needs_optimizer=not has_optimizer)
    check_with_deepspeed(settings)
    if has_optimizer and "optimizer" in settings:
        raise UserError("There is an optimizer both in the config and in the arguments. Give one.")
    if has_schedule and "scheduler" in settings:
        raise UserError("There is a schedule both in the config and in the arguments. Give one.")
    return settings


def _with_packed_base(stage: Stage, weights: TensorSource | None, dtypes: Dtypes) -> Dtypes:
    """Under LoRA, keep the frozen weights that are quantised in `weights` packed. Returns the new dtypes."""
    if not (stage.lora and packings_of(weights) and all(parameter.is_meta for parameter in dtypes)):
        return dtypes
    frozen = {name: packing for name, packing in packings_of(weights).items() if name not in stage.lora.saved}
    stage.lora = replace(stage.lora, packed=list(frozen))
    return pack_weights(stage.model, frozen, dtypes, stage.topology.device)


def _place(
    model: nn.Module, context: ParallelContext, dtypes: Dtypes, zero: Mapping[str, Any], *, has_weights: bool
) -> None:
    """Put the parameters on the device in their dtypes. Those on the meta device get zeroed memory."""
    on_meta = [parameter.is_meta for parameter in model.parameters()]
    if not any(on_meta):
        # DeepSpeed makes the data ranks agree, but not the tp ranks' copies of a weight.
        for parameter in model.to(context.device).parameters():
            parameter.data = parameter.data.to(dtypes[parameter])
            if placement_of(parameter) is None:
                collectives.broadcast(parameter.data, 0, context.tp_pg)
        _copy_from_owners(model, context)
    elif not (has_weights and all(on_meta)):
        raise UserError("Parameters are on the meta device. Put all of them there, and pass `weights` from open_model.")
    elif zero["stage"] == 3:
        allocate_partitioned(model, context, dtypes, zero.get("offload_param"))
        for module in model.modules():  # DeepSpeed does not move a model that is partitioned already
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(context.device))
    else:
        allocate(dtypes, context.device)


def _copy_from_owners(model: nn.Module, context: ParallelContext) -> None:
    """Make the replicas of a shard that several tp ranks hold, such as a kv head's, equal to the owner's."""
    shards = {name: place for name, each in model.named_parameters() if (place := placement_of(each)) and not place.ep}
    copied = on_every_rank("Building the engine", lambda: {name for name in shards if not shards[name].owner})
    for name in sorted(shards.keys() & set().union(*copied)):
        local, place = model.get_parameter(name).data, shards[name]
        full = local.new_zeros(place.shape)
        if place.owner:
            full.index_copy_(place.dim, torch.tensor([*chain(*place.spans)], device=local.device), local)
        local.copy_(place.take(collectives.all_reduce(full, context.tp_pg)()))


def _register_weight_readers(model: nn.Module) -> None:
    """Tell ZeRO-3 which modules read their children's weights, so that one gather serves an entire layer."""
    stage = stage_of(model)
    mlps = {module: list(module.parameters()) for module in model.modules() if isinstance(module, TensorParallelMLP)}
    for reader, parameters in (mlps | (stage.weight_readers() if stage else {})).items():
        for parameter in parameters:
            deepspeed.zero.register_external_parameter(reader, parameter)
    for module in tower_modules(model) if stage and stage.tower else ():  # ranks call these unequally often
        drop_training_hooks(module)


def _make_leaf(block: nn.Module) -> None:
    """Make ZeRO-3 gather the block once, however its parts are called.

    ZeRO-3 takes a leaf's gradients when those of its positional inputs are ready, so one of those must need a gradient.
    """
    first = first_argument(block)

    def by_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden_states, *others = args or [kwargs.pop(first)]
        if torch.is_grad_enabled() and not hidden_states.requires_grad:
            hidden_states = hidden_states.detach().requires_grad_()
        return (hidden_states, *others), kwargs

    set_z3_leaf_module(block, True)
    block.register_forward_pre_hook(by_position, with_kwargs=True)


def fused_optimizer(parameters: list[nn.Parameter], block: Mapping[str, Any]) -> Optimizer:
    """Build torch's fused optimizer, which unlike DeepSpeed's needs no compiler."""
    return getattr(torch.optim, block["type"])(parameters, **{"fused": True, **block["params"]})


def _engine_config(
    settings: Mapping[str, Any], context: ParallelContext, elements: int, *, has_stage: bool
) -> dict[str, Any]:
    """The config for `deepspeed.initialize`: the user's settings, and those that our layouts need."""
    # DeepSpeed works out its own batch size, in which it counts cp ranks as data ranks.
    config = {key: value for key, value in settings.items() if key not in ("train_batch_size", "optimizer")}
    gradients = gradient_format(settings, settings["gradient_accumulation_steps"], context.dp_cp_pg.size())
    # The default bucket is allocated in full, however few weights are trained.
    bucket = {"reduce_bucket_size": min(gradients.default_bucket, max(elements, 4 * context.world_size))}
    # By default ZeRO-3 treats some mixtures of experts as leaves. A stage names its leaves itself.
    leaves: dict[str, Any] = (
        {"leaf_module": {"classes": []}} if has_stage and settings["zero_optimization"]["stage"] == 3 else {}
    )
    if has_stage and "fp16" in config:
        # A stage takes token ids, in a tuple that auto_cast would break.
        config["fp16"] = config["fp16"] | {"auto_cast": False}
    return config | {
        "zero_optimization": bucket | leaves | settings["zero_optimization"],
        "data_types": {"grad_accum_dtype": gradients.accumulated, "keep_in_fp32_modules": []},
        "communication_data_type": gradients.sent,
        # `BF16_Optimizer` then frees each 16-bit gradient as soon as it has added it to its accumulator.
        "bf16": {"immediate_grad_update": True} | settings["bf16"],
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused kernels run on the CPU too
        # Both assume that tp ranks hold the same hidden states, which is false in reduce_scatter mode.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        # Its throughput timer synchronises the device twice a step.
        "timers": settings.get("timers", {"throughput": {"enabled": False}}),
    }
