"""The engine's config, from `TrainingArguments` and any DeepSpeed config that came with them."""

from copy import copy, deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from ds_tp.config import ParallelismConfig, resolve_deepspeed
from ds_tp.errors import UserError

_FILLED_BY_TRAINER: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def dtype_of(args: Any) -> torch.dtype:
    return {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.mixed_precision]


def engine_settings(args: Any, model: Any, layout: ParallelismConfig, steps: int | None = None) -> dict[str, Any]:
    """transformers fills in "auto", and refuses a value that contradicts the arguments. A schedule needs `steps`."""
    given = _FILLED_BY_TRAINER | _given_config(args, layout)
    given |= {precision: {"enabled": "auto"} | given.get(precision, {}) for precision in ("bf16", "fp16")}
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
    """The arguments of a job in which only the dp ranks add to the batch."""
    view = copy(args)
    view.distributed_state = SimpleNamespace(num_processes=layout.dp)
    view.bf16, view.fp16 = args.mixed_precision == "bf16", args.mixed_precision == "fp16"
    return view
