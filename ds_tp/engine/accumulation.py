"""Summing a bf16 model's gradients over micro-batches in fp32, where DeepSpeed would not.

| ZeRO stage | Where the fp32 sum is kept |
|---|---|
| 0 | in each weight's `grad`; with pp, as at stage 1 |
| 1 | in `BF16_Optimizer`'s flat buffer; with fp16, offload or bucket settings, in each weight's `grad_accum` |
| 2, 3 | in this rank's partition, to which each micro-batch's reduced gradient is added |
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.engine import BFLOAT16, DDP_BFLOAT16, ZERO_OPTIMIZATION
from torch import nn

from ds_tp.config.deepspeed.precision import asks_for_buckets
from ds_tp.engine.replacing import replacing


def allowing_fp32_accumulation(zero: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Choose the optimizer wrapper where DeepSpeed would refuse fp32 sums (stage 0), or ignore settings for them."""
    original = DeepSpeedEngine._do_optimizer_sanity_check

    def choose(engine: DeepSpeedEngine, optimizer: Any) -> str | None:
        if engine.bfloat16_enabled() and not engine.zero_optimization():
            return BFLOAT16 if engine.pipeline_parallelism else DDP_BFLOAT16
        if engine.zero_optimization() and asks_for_buckets(zero):
            return ZERO_OPTIMIZATION
        return original(engine, optimizer)

    return replacing(DeepSpeedEngine, "_do_optimizer_sanity_check", choose)


def accumulate_in_grad(engine: DeepSpeedEngine, parameters: Sequence[nn.Parameter]) -> None:
    """For stage 0 without pp, where autograd does the summing."""
    _, dtype = engine.get_data_types()
    for parameter in parameters:
        parameter.grad_dtype = torch.promote_types(parameter.dtype, dtype)
    gradients_for_reduction = engine._get_gradients_for_reduction

    def with_zeros_for_unused() -> Any:
        for parameter in parameters:
            if parameter.grad is None:  # DeepSpeed's own zeros would have the weight's dtype
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        return gradients_for_reduction()

    engine._get_gradients_for_reduction = with_zeros_for_unused
