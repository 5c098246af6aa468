"""Leaving the vision tower as it is in a step that had no image.

In one process its weights then have no gradient, so the optimizer skips them: they do not decay, their momentum does
not move them, and Adam does not count the step. Under ZeRO they have a gradient of zeros.
"""

from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.optim import Optimizer

from ds_tp.comm.topology import Topology
from ds_tp.models.images.tower import Tower

IS_TOWER = "ds_tp_tower"
"""The key that marks the tower's optimizer groups."""


def skip_idle_tower(engine: DeepSpeedEngine, optimizer: Optimizer, tower: Tower, topology: Topology) -> None:
    take_model_step, hidden = engine._take_model_step, dict[Tensor, Tensor | None]()

    def hide_gradients(*_: object) -> None:
        for weight in (each for group in optimizer.param_groups if IS_TOWER in group for each in group["params"]):
            hidden[weight], weight.grad = weight.grad, None

    def restore_gradients(*_: object) -> None:  # with offload, they are buffers that ZeRO fills again
        for weight, grad in hidden.items():
            weight.grad = grad
        hidden.clear()

    def step(lr_kwargs: dict[str, Any] | None) -> None:
        has_gradient, tower.has_gradient = tower.has_gradient, False
        if not topology.all_equal(has_gradient, "dp") or has_gradient:
            return take_model_step(lr_kwargs)
        with optimizer.register_step_pre_hook(hide_gradients), optimizer.register_step_post_hook(restore_gradients):
            return take_model_step(lr_kwargs)

    engine._take_model_step = step
