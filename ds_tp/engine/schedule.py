"""Any learning-rate schedule, in the form of DeepSpeed's own."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

Schedule = Callable[[int], float]
"""From the number of updates made so far to the factor on the optimizer's rate, as for torch's `LambdaLR`."""


class FactorLR:
    """A `Schedule` with the interface of DeepSpeed's schedulers, which a checkpoint can set to any step."""

    def __init__(self, schedule: Schedule, optimizer: Optimizer) -> None:
        self.optimizer, self._schedule = optimizer, schedule
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        for group, rate in zip(self.optimizer.param_groups, self.get_last_lr(), strict=True):
            group["lr"] = rate

    def get_last_lr(self) -> list[float]:
        return [peak * self._schedule(self.last_batch_iteration + 1) for peak in self._peaks]

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


def deepspeed_schedule(optimizer: Optimizer, block: dict[str, Any]) -> Any:
    """The schedule that a resolved `scheduler` block describes."""
    from deepspeed.runtime import lr_schedules  # not before a launch, which checks schedules with this file

    return getattr(lr_schedules, block["type"])(optimizer, **block["params"])
