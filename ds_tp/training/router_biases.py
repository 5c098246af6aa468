"""Balancing the experts' loads with no loss, as DeepSeek-V3 does: after each step, their routing biases move."""

from typing import Any

import torch
from torch import Tensor

from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.hf.moe import routing_bias
from ds_tp.models.spec import ModelSpec
from ds_tp.models.stage import Stage
from ds_tp.probe.admission import findings_for

_KEY = "train.router_bias_rate"


def check_router_biases(model: Any, config: Config) -> None:
    """Refuse a rate that would have no effect, or whose effect would be lost. The model must not be sharded yet."""
    spec = ModelSpec.of(model, findings_for(model, config.parallelism), config.parallelism.tp)
    name, biases = type(model).__name__, [routing_bias(block.module) for block in spec.dispatched_blocks()]
    if config.model.has_lora:
        raise UserError(f"{_KEY} changes the base model, which a LoRA run does not save. Set it to 0.")
    if all(bias is None for bias in biases):
        raise UserError(f"{_KEY} is set, but {name} has no routing biases in sharded experts. Set it to 0.")
    if config.deepspeed["zero_optimization"]["stage"] == 3 and any(
        isinstance(bias, torch.nn.Parameter) for bias in biases
    ):
        raise UserError(f"{name}'s routing biases are parameters, which ZeRO-3 partitions. With {_KEY}, use ZeRO-2.")


@torch.no_grad()
def update_router_biases(stage: Stage, rate: float) -> None:
    """Lower the bias of each expert whose load was above the mean in this step, and raise it where it was below.

    The loads are counts of the whole step's tokens, so every rank makes the same update in any layout.
    """
    local = {block for _, blocks in stage.spec.blocks_of(stage.layers) for block in blocks}
    for block, loads in zip(stage.spec.dispatched_blocks(), stage.routing.step_loads, strict=True):
        bias: Tensor | None = routing_bias(block.module) if block in local else None
        if bias is not None:
            bias += rate * (loads.sum() - len(loads) * loads).sign().to(bias).view_as(bias)
