"""Training in 16 bits: the weights that stay in fp32, fp32 sums of gradients, and fp16's loss scale.

DeepSpeed alone keeps fp32 weights only at ZeRO stage 3, and often sums a step's gradients in 16 bits. With ds_tp:

| ZeRO stage | Where the fp32 sum is kept |
|---|---|
| 0 | in each weight's `grad`; with pp, as at stage 1 |
| 1 | in `BF16_Optimizer`'s flat buffer; with fp16, offload or bucket settings, in each weight's `grad_accum` |
| 2, 3 | in this rank's partition, to which each micro-batch's reduced gradient is added |
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.engine import BFLOAT16, DDP_BFLOAT16, ZERO_OPTIMIZATION
from torch import nn

from ds_tp.comm.control import on_every_rank
from ds_tp.config.deepspeed.precision import asks_for_buckets
from ds_tp.engine.allocate import Dtypes
from ds_tp.hf.empty import parameter_dtypes

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def engine_dtypes(model: nn.Module, dtype: torch.dtype, zero: Mapping[str, Any], pp: int) -> Dtypes:
    """Each parameter's dtype in the engine. All ranks must call it.

    In two cases even the weights that should stay in fp32 get 16 bits. `offload_param` keeps all weights in one buffer.
    And ZeRO takes the run's dtype from a trained weight, so at least one must have it.
    """
    dtypes = parameter_dtypes(model, dtype)
    trained = [parameter for parameter in dtypes if parameter.requires_grad]
    found = {dtypes[parameter] for parameter in trained}
    if pp > 1:
        found = found.union(*on_every_rank("Building the engine", lambda: found))
    if dtype not in found or (zero["stage"] == 3 and "offload_param" in zero):
        dtypes |= dict.fromkeys(trained, dtype)
    return dtypes


def without_casting() -> AbstractContextManager[object]:
    """Stop the engine from casting every parameter, frozen ones too, to the 16-bit dtype."""
    return patch.object(DeepSpeedEngine, "_cast_module_mixed_precision", lambda *_, **__: None)


def allowing_fp32_accumulation(zero: Mapping[str, Any]) -> AbstractContextManager[object]:
    """Choose the optimizer wrapper where DeepSpeed would refuse fp32 sums (stage 0), or ignore settings for them."""
    original = DeepSpeedEngine._do_optimizer_sanity_check

    def choose(engine: DeepSpeedEngine, optimizer: Any) -> str | None:
        if engine.bfloat16_enabled() and not engine.zero_optimization():
            return BFLOAT16 if engine.pipeline_parallelism else DDP_BFLOAT16
        if engine.zero_optimization() and asks_for_buckets(zero):
            return ZERO_OPTIMIZATION
        return original(engine, optimizer)

    return patch.object(DeepSpeedEngine, "_do_optimizer_sanity_check", choose)


def accumulate_in_grad(engine: DeepSpeedEngine, parameters: Sequence[nn.Parameter]) -> None:
    """Let autograd sum the gradients in the accumulation dtype. This is for stage 0 without pp."""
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


class LossScaler:
    """A view of the scaler in a ZeRO optimizer."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._scaler = wrapper, wrapper.loss_scaler

    @property
    def scale(self) -> float:
        return float(self._scaler.cur_scale)

    @property
    def can_fall(self) -> bool:
        """Whether an overflow would lead to a lower scale."""
        return self._scaler.dynamic and self.scale > self._scaler.min_scale

    def state(self) -> dict[str, float] | None:
        """The state to save, or None for a fixed scale, which comes from the config."""
        return {name: getattr(self._scaler, name) for name in _STATE} if self._scaler.dynamic else None

    def load_state(self, state: Mapping[str, float] | None) -> None:
        if state and self._scaler.dynamic:
            vars(self._scaler).update({name: state[name] for name in _STATE})

    def patch(self) -> None:
        """Update the scale after the step. ZeRO doubles it before it unscales the gradients, which halves them."""
        wrapper, step = self._wrapper, self._wrapper.step

        def step_then_rescale(closure: None = None) -> Any:
            result = step(closure)
            self._scaler.update_scale(wrapper.overflow)
            return result

        wrapper.step, wrapper._update_scale = step_then_rescale, lambda *_, **__: None
        self._scaler.raise_error_at_min_scale = False  # the step is skipped, like any other that is not finite


@contextmanager
def allowing_fp16() -> Iterator[None]:
    """Allow fp16 on any CPU. DeepSpeed refuses one without fp16 instructions, but torch does not need them."""
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True
    try:
        yield
    finally:
        vars(accelerator).pop("is_fp16_supported", None)
