"""The DeepSpeed keys that we accept or refuse. DeepSpeed ignores keys it does not know; here they are mistakes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ds_tp.config.rules import AnyCase, Count, Number, Size

UNSET = (None, "auto")
DEFAULT_BUCKET_ELEMENTS = 500_000_000  # DeepSpeed's reduce_bucket_size


def refused(reason: str, *harmless: object) -> Any:
    """The rule for a key that is dropped when it is switched off or has a harmless value, and else refused."""

    def check(value: object) -> None:
        if value not in harmless and not (_is_off(value) and not harmless):
            raise ValueError(reason)

    return Annotated[Any, AfterValidator(check)]


def _is_off(value: object) -> bool:
    if not isinstance(value, Mapping):
        return value in (False, "none", *UNSET)
    switches = [value[key] for key in ("enabled", "device") if key in value]
    return all(inner in (False, "none", *UNSET) for inner in switches or value.values())


_OFFLOAD = refused("offloading is not verified with these layouts; remove it, and raise the ZeRO stage, tp or pp")
_ZERO_PLUS = "ZeRO++ and MiCS build groups of their own and are not verified with ours; remove it"
_GROUPS = "DeepSpeed would build groups that fight ours; remove it and set the sizes in the parallelism section"
_MONITOR = refused("it would log one rank's loss; remove it and use the top-level wandb section or metrics.jsonl")
_PROFILER = refused("it does not see the tp and cp traffic or shards; remove it and read metrics.jsonl")
_CAST = refused("mixed precision by casting is not verified; remove it and set bf16.enabled")
_SCALING = "it rescales gradients, which is not verified with our loss; remove it"
_RECOMPUTE = "it has no effect on our layers; remove it and set parallelism.recompute_layer"
_STAGES = "the stages follow parallelism.pp and recomputation follows parallelism.recompute_layer; remove it"
_PARTITIONED = refused(
    "it assumes the same activations on every tp rank, which is silently wrong in reduce_scatter mode; set it to false"
)
_LOW_PRECISION = refused("checkpoints hold fp32 weights and optimizer states; remove it")
_Dtype = Annotated[Literal["fp32", "bf16"], AnyCase]

ZERO_KEYS: dict[str, Any] = {
    "stage": Annotated[Count, Field(le=3)],
    "overlap_comm": bool,
    "contiguous_gradients": bool,
    "reduce_scatter": bool,
    "reduce_bucket_size": Size,
    "use_multi_rank_bucket_allreduce": bool,
    "allgather_partitions": bool,
    "allgather_bucket_size": Annotated[Size, Field(multiple_of=2)],
    "sub_group_size": Size,
    "stage3_prefetch_bucket_size": Count,
    "stage3_param_persistence_threshold": Count,
    "stage3_model_persistence_threshold": Count,
    "stage3_max_live_parameters": Count,
    "stage3_max_reuse_distance": Count,
    "stage3_gather_16bit_weights_on_model_save": bool,
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    "cpu_offload": _OFFLOAD,
    "round_robin_gradients": refused("it reorders parameters to speed up offloading, which is not verified; remove it"),
    "zero_quantized_weights": refused(_ZERO_PLUS),
    "zero_quantized_nontrainable_weights": refused(_ZERO_PLUS),
    "zero_quantized_gradients": refused(_ZERO_PLUS),
    "zero_hpz_partition_size": refused(_ZERO_PLUS, 0, 1),
    "mics_shard_size": refused(_ZERO_PLUS, -1),
    "mics_hierarchical_params_gather": refused(_ZERO_PLUS),
}

KEYS: dict[str, Any] = {
    "train_batch_size": Size,
    "train_micro_batch_size_per_gpu": Size,
    "gradient_accumulation_steps": Size,
    "gradient_clipping": Number,
    # The rules for their params depend on their type: see optimizer.py.
    "optimizer": {"type": str, "params": dict},
    "scheduler": {"type": str, "params": dict},
    "zero_optimization": ZERO_KEYS,
    "zero_allow_untested_optimizer": refused("ds_tp checks the optimizer itself; remove it", True),
    "bf16": {
        "enabled": bool,
        "check_grad_overflow": refused("a step with a NaN gradient would spoil the weights; remove it", True),
        "bf16_master_weights_and_grads": _LOW_PRECISION,
        "bf16_optimizer_states": _LOW_PRECISION,
    },
    "communication_data_type": _Dtype,
    "data_types": {"grad_accum_dtype": _Dtype},
    "steps_per_print": Size,
    "wall_clock_breakdown": bool,
    "memory_breakdown": bool,
    "dump_state": bool,
    "checkpoint": {
        "tag_validation": Annotated[Literal["ignore", "warn", "fail"], AnyCase],
        "use_node_local_storage": bool,
    },
    "fp16": refused("fp16 is not verified with these layouts; remove it and set bf16.enabled"),
    "bfloat16": refused("this is an old spelling; write bf16"),
    "amp": _CAST,
    "torch_autocast": _CAST,
    "compile": refused("DeepCompile is not verified with our collectives; remove it"),
    "prescale_gradients": refused(_SCALING),
    "gradient_predivide_factor": refused(_SCALING, 1),
    "pipeline": {
        "pipe_partitioned": _PARTITIONED,
        "grad_partitioned": _PARTITIONED,
        "activation_checkpoint_interval": refused(_RECOMPUTE),
        "use_reentrant": refused(_RECOMPUTE),
        "stages": refused(_STAGES),
        "partition": refused(_STAGES),
        "seed_layers": refused(_STAGES),
    },
    "activation_checkpointing": refused(_RECOMPUTE),
    "tensor_parallel": refused(_GROUPS),
    "sequence_parallel_size": refused(_GROUPS, 1),
    "data_parallel_size": refused(_GROUPS),
    "mesh_param": refused(_GROUPS),
    "expert_parallel": refused(_GROUPS),
    "elasticity": refused(_GROUPS),
    "hybrid_engine": refused(_GROUPS),
    "wandb": _MONITOR,
    "tensorboard": _MONITOR,
    "csv_monitor": _MONITOR,
    "comet": _MONITOR,
    "comms_logger": _PROFILER,
    "flops_profiler": _PROFILER,
}

LOG_KEYS = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state")
CHECKPOINT_KEYS = ("checkpoint", "zero_optimization.stage3_gather_16bit_weights_on_model_save")
