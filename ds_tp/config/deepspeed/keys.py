"""The DeepSpeed keys that ds_tp reads or refuses, and their other spellings.

Any other key is checked by `engine.config_check`, and then passed on to DeepSpeed.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ds_tp.config.validation import AnyCase, ConfigErrors, Count, Number, OpenBlock, Size

UNSET = (None, "auto")
DEFAULT_BUCKET_ELEMENTS = 500_000_000  # DeepSpeed's reduce_bucket_size
OFFLOADS = ("offload_optimizer", "offload_param")
_STAGE_3 = "stage3_"
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}


def refused(reason: str, *harmless: object) -> Any:
    """Make the rule for a key that is refused, unless it is switched off or has one of the `harmless` values."""

    def check(value: object) -> None:
        if value not in harmless and not (is_off(value) and not harmless):
            raise ValueError(reason)

    return Annotated[Any, AfterValidator(check)]


def is_off(value: object) -> bool:
    """Whether a value or a block is switched off or unset."""
    if not isinstance(value, Mapping):
        return value in (False, "none", *UNSET)
    switches = [value[key] for key in ("enabled", "device") if key in value]
    return all(inner in (False, "none", *UNSET) for inner in switches or value.values())


def _only_cpu(device: str) -> str:
    if device != "cpu":
        raise ValueError("should be cpu or none; checkpoints cannot reach what DeepSpeed swaps out to NVMe")
    return device


_Device = Annotated[str, AnyCase, AfterValidator(_only_cpu)]
_Dtype = Annotated[Literal["fp32", "bf16", "fp16"], AnyCase]
_ScalePower = Annotated[Count, Field(le=127)]  # 2**128 is infinite even in fp32
_ZERO_PLUS = "ZeRO++ and MiCS create process groups that are not verified with ds_tp's; remove it"
_GROUPS = "its process groups would conflict with ds_tp's; remove it and set the sizes in the parallelism section"
_CPU_ADAM = "it needs DeepSpeed's compiled CPU Adam, and ds_tp runs torch's; remove it"
_LEAVES = "ds_tp chooses the modules that ZeRO-3 gathers as a unit; remove it"
_MONITOR = refused("it would log one rank's loss; remove it and use the top-level wandb section or metrics.jsonl")
_PROFILER = refused("it does not see the tp and cp traffic or shards; remove it and read metrics.jsonl")
_CAST = refused("the loss would not be scaled or cast with the model; remove it and set bf16.enabled or fp16.enabled")
_SCALING = "it changes how gradients are averaged, which the scale of our loss relies on; remove it"
_RECOMPUTE = "it has no effect on our layers; remove it and set parallelism.recompute_layer"
_STAGES = "the stages follow parallelism.pp and recomputation follows parallelism.recompute_layer; remove it"
_PARTITIONED = refused(
    "it assumes the same activations on every tp rank, which is silently wrong in reduce_scatter mode; set it to false"
)
_LOW_PRECISION = refused("checkpoints hold fp32 weights and optimizer states; remove it")
_MODEL_DTYPES = refused("ds_tp casts the model itself; remove it and set bf16.enabled or fp16.enabled")
_QUANTISED = refused("a shard would be quantised by its own range, so the result would depend on the layout; remove it")

ZERO_KEYS = OpenBlock(
    stage=Annotated[Count, Field(le=3)],
    overlap_comm=bool,
    contiguous_gradients=bool,
    reduce_scatter=bool,
    reduce_bucket_size=Size,
    allgather_bucket_size=Annotated[Count, Field(multiple_of=2)],  # DeepSpeed asserts that once the ranks run
    sub_group_size=Count,
    stage3_prefetch_bucket_size=Count,
    stage3_param_persistence_threshold=Count,
    stage3_max_reuse_distance=Count,
    offload_optimizer=OpenBlock(device=_Device, ratio=refused(_CPU_ADAM, 1), super_offload=refused(_CPU_ADAM)),
    offload_param=OpenBlock(device=_Device),
    zenflow=refused(_CPU_ADAM),
    reflow=refused(_CPU_ADAM),
    compute_grad_norm=refused("the gradient norm is needed to skip non-finite steps; remove it", True),
    ignore_unused_parameters=refused("a pipeline stage or an expert may have no gradient; remove it", True),
    legacy_stage1=refused("DeepSpeed no longer has it; remove it"),
    leaf_module=refused(_LEAVES),
    stage3_module_granularity_threshold=refused(_LEAVES),
    zero_quantized_weights=refused(_ZERO_PLUS),
    zero_quantized_nontrainable_weights=refused(_ZERO_PLUS),
    zero_quantized_gradients=refused(_ZERO_PLUS),
    zero_hpz_partition_size=refused(_ZERO_PLUS, 0, 1),
    mics_shard_size=refused(_ZERO_PLUS, -1),
    mics_hierarchical_params_gather=refused(_ZERO_PLUS),
)

KEYS = OpenBlock(
    train_batch_size=Size,
    train_micro_batch_size_per_gpu=Size,
    gradient_accumulation_steps=Size,
    gradient_clipping=Number,
    # The rules for their params depend on their type: see optimizer.py.
    optimizer={"type": str, "params": dict},
    scheduler={"type": str, "params": dict},
    zero_optimization=ZERO_KEYS,
    zero_allow_untested_optimizer=refused("ds_tp checks the optimizer itself; remove it", True),
    zero_force_ds_cpu_optimizer=bool,
    bf16=OpenBlock(
        enabled=bool,
        check_grad_overflow=refused("a step with a NaN gradient would corrupt the weights; remove it", True),
        bf16_master_weights_and_grads=_LOW_PRECISION,
        bf16_optimizer_states=_LOW_PRECISION,
    ),
    fp16=OpenBlock(enabled=bool, initial_scale_power=_ScalePower, fp16_master_weights_and_grads=_LOW_PRECISION),
    communication_data_type=_Dtype,
    data_types={
        "grad_accum_dtype": _Dtype,
        "param_dtype": _MODEL_DTYPES,
        "buffer_dtype": _MODEL_DTYPES,
        "keep_in_fp32_modules": _MODEL_DTYPES,
    },
    steps_per_print=Size,
    wall_clock_breakdown=bool,
    memory_breakdown=bool,
    dump_state=bool,
    amp=_CAST,
    torch_autocast=_CAST,
    compile=refused("DeepCompile is not verified with our collectives; remove it and see train.compile"),
    deterministic_mode=refused("it does not reach our kernels; remove it and set train.deterministic"),
    prescale_gradients=refused(_SCALING),
    gradient_predivide_factor=refused(_SCALING, 1),
    gradient_allreduce_op=refused(_SCALING, "mean"),
    managed_gradient_accumulation=refused("the engine would step after every micro-batch; remove it", True),
    quantization=_QUANTISED,
    weight_quantization=_QUANTISED,
    data_efficiency=refused("it needs DeepSpeed's data loader, which would give cp ranks different samples; remove it"),
    autotuning=refused("it would try layouts that it cannot build; remove it and run ds-tp plan"),
    pipeline={
        "pipe_partitioned": _PARTITIONED,
        "grad_partitioned": _PARTITIONED,
        "activation_checkpoint_interval": refused(_RECOMPUTE),
        "use_reentrant": refused(_RECOMPUTE),
        "stages": refused(_STAGES),
        "partition": refused(_STAGES),
        "seed_layers": refused(_STAGES),
    },
    activation_checkpointing=refused(_RECOMPUTE),
    tensor_parallel=refused(_GROUPS),
    sequence_parallel_size=refused(_GROUPS, 1),
    data_parallel_size=refused(_GROUPS),
    mesh_param=refused(_GROUPS),
    expert_parallel=refused(_GROUPS),
    use_data_before_expert_parallelism=refused(_GROUPS),
    elasticity=refused(_GROUPS),
    hybrid_engine=refused(_GROUPS),
    wandb=_MONITOR,
    tensorboard=_MONITOR,
    csv_monitor=_MONITOR,
    comet=_MONITOR,
    comms_logger=_PROFILER,
    flops_profiler=_PROFILER,
)


def has_passed_on_keys(block: Mapping[str, Any], rules: Mapping[str, Any] = KEYS) -> bool:
    """Whether the block has keys that ds_tp does not know, and passes on to DeepSpeed."""
    return any(
        name not in rules or (isinstance(rules[name], OpenBlock) and has_passed_on_keys(value, rules[name]))
        for name, value in block.items()
    )


def normalise_spellings(settings: Any, errors: ConfigErrors) -> Any:
    """Return a copy in which each key that has two spellings uses the one that ds_tp reads."""
    if not isinstance(settings, Mapping):
        return settings
    block = dict(settings)
    if "bfloat16" in block:
        _move(block, "bfloat16", "bf16", block["bfloat16"], "deepspeed", errors)
    if isinstance(block.get("zero_optimization"), Mapping):
        zero = block["zero_optimization"] = dict(block["zero_optimization"])
        for name, value in list(zero.items()):
            if name in _OLD_OFFLOADS and isinstance(value, bool):
                offload = {"device": "cpu" if value else "none"}
                _move(zero, name, _OLD_OFFLOADS[name], offload, "deepspeed.zero_optimization", errors)
            elif f"{_STAGE_3}{name}" in {*ZERO_KEYS, *zero}:
                _move(zero, name, f"{_STAGE_3}{name}", value, "deepspeed.zero_optimization", errors)
    return block


def setting_of(path: tuple[str, ...]) -> tuple[str, ...]:
    """Drop the optional `stage3_` prefix, so that both spellings of a ZeRO-3 key compare equal."""
    return tuple(str(name).removeprefix(_STAGE_3) for name in path)


def _move(block: dict[str, Any], old: str, new: str, value: object, prefix: str, errors: ConfigErrors) -> None:
    written = block.pop(old)
    is_switched_off = is_off(value) and (old == "bfloat16" or old in _OLD_OFFLOADS)
    if block.setdefault(new, value) != value and not is_switched_off:
        errors.refuse(f"{prefix}.{old}", written, f"{new} is the same setting; keep one of them")
