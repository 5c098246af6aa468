"""A trainer's arguments: refusing those that a parallel trainer cannot honour, and deriving the engine's config."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from ds_tp.config import ParallelismConfig, resolve_deepspeed
from ds_tp.config.parallelism import is_auto
from ds_tp.errors import UserError

# Refused unless they are off.
_ARGUMENTS = {
    "auto_find_batch_size": "ranks would run out of memory at different moments, and wait for each other",
    "cast_lm_head_to_fp32": "the sharded head multiplies in the run's precision, and takes its softmax in fp32",
    "ddp_broadcast_buffers": "it is for DistributedDataParallel, which is not used",
    "debug": "it would see only each rank's shards",
    "fsdp": "ZeRO shards the data ranks here; set its stage in `deepspeed`",
    "liger_kernel_config": "ds_tp's own fused kernels run in place of Liger's, and all of them do",
    "optim_target_modules": "only low-rank optimizers read it, and they change when a tensor is sharded",
    "parallelism_config": "it is Accelerate's; pass the trainer parallelism=ds_tp.ParallelismConfig(...)",
    "save_on_each_node": "a checkpoint is written in parts, so all nodes must share its folder",
    "torch_compile_mode": "ds_tp compiles its own elementwise kernels, but never an entire layer",
    "use_transformers_continuous_batching": "its paged cache does not know the sharded layers",
}
# ds_tp does what these ask in its own way, so transformers and TRL must not.
_TAKEN_OVER = ("activation_offloading", "use_liger_kernel", "bf16_full_eval", "fp16_full_eval")
# Options of `from_pretrained`, refused unless they are off.
_LOADING_OPTIONS = (
    "device_map",
    "max_memory",
    "offload_folder",
    "tp_plan",
    "tp_size",
    "device_mesh",
    "distributed_config",
)
_LAUNCHER_MODES = {
    "ACCELERATE_USE_FSDP": "--use_fsdp",
    "ACCELERATE_USE_MEGATRON_LM": "--use_megatron_lm",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "--use_parallelism_config",
}
_SAVES_ALONE = "its callback would save the model from one rank, after training; upload what save_model writes"
_ON = ("1", "on", "true", "yes")
# A logging callback, a variable that it reads, and the values at which it reaches into the model.
_LOGGER_VARIABLES = (
    ("WandbCallback", "WANDB_LOG_MODEL", ("end", "checkpoint", *_ON), _SAVES_ALONE),
    ("WandbCallback", "WANDB_WATCH", ("all", "parameters", "gradients"), "it would see only one rank's shards"),
    ("DVCLiveCallback", "HF_DVCLIVE_LOG_MODEL", _ON, _SAVES_ALONE),
)
OPTIMIZER_ARGUMENTS = (
    *("optim", "optim_args", "learning_rate", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
)
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "rmsprop")
_FILLED_BY_TRAINER: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def check_class(trainer: type, mixin: type) -> None:
    earlier = trainer.__mro__[: trainer.__mro__.index(mixin)]
    if any(base.__module__.startswith(("transformers.", "trl.")) for base in earlier):
        raise UserError(f"{mixin.__name__} must come before the trainer in the bases of {trainer.__name__}.")


def check_layout(parallelism: object) -> None:
    if is_auto(parallelism) or getattr(parallelism, "is_auto", False):
        raise UserError(
            "parallelism cannot be auto here, as the planner knows neither this trainer's loss nor its rows' lengths. "
            "Run `ds-tp plan MODEL --pp 1` for your longest row, and pass its layout as a ds_tp.ParallelismConfig."
        )
    if not isinstance(parallelism, ParallelismConfig):
        raise UserError(f"parallelism must be a ds_tp.ParallelismConfig, not {parallelism!r}.")
    if parallelism.pp > 1:
        raise UserError(
            f"pp is {parallelism.pp}, but the Trainer runs one backward pass per micro-batch, which cannot fill a "
            "pipeline. Use tp, cp and ep here, or train with `ds-tp train`."
        )


def completed_layout(layout: ParallelismConfig, args: Any, ranks: int) -> ParallelismConfig:
    """Return the layout with dp filled in, and with the arguments' activation checkpointing and offloading."""
    dp = layout.dp or max(ranks // layout.world_size, 1)
    if (needed := layout.tp * layout.cp * dp) != ranks:
        raise UserError(
            f"tp {layout.tp} x cp {layout.cp} x dp {dp} = {needed} ranks, but the job has {ranks}. "
            f"Change `parallelism`, or start the script with deepspeed --num_gpus {needed}."
        )
    recomputes = layout.recompute_layer or args.activation_checkpointing
    fields: dict[str, Any] = layout.model_dump(exclude_unset=True) | {"dp": dp, "recompute_layer": recomputes}
    fields |= {"activation_offload": True} if getattr(args, "activation_offloading", False) else {}
    return ParallelismConfig(**fields)


def accumulation_steps(args: Any) -> int:
    """The micro-batches in a step, which Accelerate's config may give in place of the Trainer's argument."""
    given = args.gradient_accumulation_steps
    steps = (args.accelerator_config.gradient_accumulation_kwargs or {}).get("num_steps", given)
    if given not in (1, steps):
        refuse({"gradient_accumulation_kwargs": f"num_steps is {steps}, but gradient_accumulation_steps is {given}"})
    return steps


def batch_factor(args: Any, dp: int) -> int:
    """A batch has this many times the rows that the arguments give for a device."""
    return 1 if args.accelerator_config.split_batches else dp


def check_device(args: Any, device: torch.device) -> None:
    if args.device.type != device.type:
        raise UserError(
            f"The arguments choose {args.device.type}, and DeepSpeed {device.type}. "
            "For the CPU, set both use_cpu and DS_ACCELERATOR=cpu."
        )


def check_zero_stage(args: Any, stage: int) -> None:
    if stage == 3 and getattr(args, "sync_ref_model", False):
        refuse({"sync_ref_model": "ZeRO-3 partitions the model, but not its reference; use stage 2"})
    if stage == 3 and not getattr(args, "ds3_gather_for_generation", True):
        refuse({"ds3_gather_for_generation=False": "generation gathers as many layers as fit; leave it out"})


def check_arguments(args: Any) -> None:
    refuse(dict(_refused_arguments(args)))


def hiding_taken_over(args: Any) -> AbstractContextManager[Any]:
    """In this block, the arguments that went into the layout and the choice of kernels are off."""
    off: dict[str, Any] = {name: False for name in _TAKEN_OVER if hasattr(args, name)}
    return patch.multiple(args, **off)


def check_loading_options(options: Mapping[str, Any]) -> None:
    refuse({name: "ds_tp decides where the weights go" for name in _LOADING_OPTIONS if options.get(name)})


def check_callbacks(callbacks: Iterable[object]) -> None:
    kinds = {kind.__name__ for callback in callbacks for kind in type(callback).__mro__}
    for kind, variable, values, why in _LOGGER_VARIABLES:
        if kind in kinds and os.environ.get(variable, "").lower() in values:
            refuse({variable: why})


def check_unchanged(args: Any, built_from: Mapping[str, Any]) -> None:
    """Refuse arguments that have changed since the engine was built from them."""
    why = "it was changed too late; set it before the trainer first trains, evaluates or saves"
    refuse({name: why for name, value in built_from.items() if getattr(args, name) != value})


def _refused_arguments(args: Any) -> Iterator[tuple[str, str]]:
    yield from ((name, why) for name, why in _ARGUMENTS.items() if getattr(args, name, None))
    if args.optim not in _OPTIMIZERS:
        yield f"optim={args.optim.value}", f"choose from {', '.join(_OPTIMIZERS)}, which work element by element"
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        yield f"mixed_precision={args.mixed_precision}", "choose bf16 or fp16"
    if args.train_sampling_strategy == "batch_rebalance" and args.accelerator_config.split_batches:
        yield "split_batches with batch_rebalance", "Accelerate cannot split batches that differ in size"
    if args.save_only_model and args.load_best_model_at_end:
        yield "save_only_model with load_best_model_at_end", "the best model is read from the sharded state"
    if getattr(args, "use_vllm", False) and args.vllm_mode != "server":
        yield f"vllm_mode={args.vllm_mode}", "vLLM would lay out the ranks in its own way; set vllm_mode='server'"
    if args.n_gpu > 1:
        yield f"one process on {args.n_gpu} GPUs", "start one per GPU, with deepspeed --num_gpus N"
    for precision in ("bf16", "fp16"):
        if getattr(args, f"{precision}_full_eval") and args.mixed_precision != precision:
            yield f"{precision}_full_eval", f"evaluation runs in the precision of training; set {precision} too"
    if args.torch_compile_backend not in (None, "inductor"):
        yield "torch_compile_backend", "ds_tp compiles its kernels with inductor"
    for name, value in (args.activation_checkpointing_kwargs or {}).items():
        if value and name != "use_reentrant":
            yield f"activation_checkpointing_kwargs.{name}", "every layer is always recomputed in full"
    for variable, option in _LAUNCHER_MODES.items():
        if os.environ.get(variable, "").lower() == "true":
            yield f"accelerate launch {option}", "ds_tp lays out the ranks itself"


def refuse(reasons: dict[str, str]) -> None:
    if reasons:
        lines = "".join(f"\n  {name}: {why}." for name, why in reasons.items())
        raise UserError(f"ParallelTrainerMixin cannot honour:{lines}")


def dtype_of(args: Any) -> torch.dtype:
    return {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.mixed_precision]


def engine_settings(args: Any, model: Any, layout: ParallelismConfig, steps: int | None = None) -> dict[str, Any]:
    """Derive the engine's config from the arguments and any DeepSpeed config. A schedule needs `steps`.

    transformers fills in each "auto", and refuses a value that contradicts the arguments.
    """
    given = _FILLED_BY_TRAINER | _given_config(args, layout)
    given |= {precision: {"enabled": "auto"} | given.get(precision, {}) for precision in ("bf16", "fp16")}
    if args.ddp_bucket_cap_mb:
        bucket = {"reduce_bucket_size": args.ddp_bucket_cap_mb * 2**20 // dtype_of(args).itemsize}
        given["zero_optimization"] = bucket | given.get("zero_optimization", {})
    if steps is None:
        given.pop("scheduler", None)
    view = _as_seen_by_dp(args, layout)
    try:
        filled = HfTrainerDeepSpeedConfig(given)
        filled.trainer_config_process(view)
        filled.trainer_config_finalize(view, model, steps or 1)
    except ValueError as error:
        raise UserError(str(error)) from None
    finally:
        unset_hf_deepspeed_config()  # or the next model would be loaded partitioned
    return resolve_deepspeed(filled.config, layout, needs_optimizer=False)


def _given_config(args: Any, layout: ParallelismConfig) -> dict[str, Any]:
    if args.deepspeed:
        return HfTrainerDeepSpeedConfig(args.deepspeed).config
    if args.deepspeed_plugin:  # from `accelerate launch`, which prints every infinitely many steps
        return {
            key: deepcopy(value)
            for key, value in args.deepspeed_plugin.deepspeed_config.items()
            if key != "steps_per_print"
        }
    return {"zero_optimization": {"stage": int(layout.world_size > layout.tp)}}


def _as_seen_by_dp(args: Any, layout: ParallelismConfig) -> Any:
    """Return a copy of the arguments that counts only the dp ranks as processes, as only they add to the batch."""
    view = copy(args)
    view.distributed_state = SimpleNamespace(num_processes=layout.dp)
    view.bf16, view.fp16 = args.mixed_precision == "bf16", args.mixed_precision == "fp16"
    return view
