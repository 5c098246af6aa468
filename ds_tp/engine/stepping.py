"""The engine under another library's training loop, which decides how many micro-batches make a step."""

from collections.abc import Mapping
from typing import Any

from deepspeed.runtime import lr_schedules
from torch import Tensor
from torch.optim import Optimizer

from ds_tp.engine.backend import Backend, Engine


class Stepper:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.backend = engine, Backend(engine)

    def backward(self, loss: Tensor, *, is_last: bool) -> None:
        """The gradient of a step is the sum over its micro-batches, and the mean over dp x cp."""
        self.engine.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed hooks the model's outputs to divide by the accumulation steps, unless its hook on the loss has fired
        # first. If the loss is one of those outputs it has not, so the loss gets a node of its own.
        self.engine.backward(loss.clone(), scale_wrt_gas=False)

    def step(self) -> None:
        """Clip the gradients and update the weights."""
        self.engine.step()

    @property
    def has_overflowed(self) -> bool:
        """Whether the last step was skipped to lower fp16's loss scale."""
        return self.engine.fp16_enabled() and not self.engine.was_step_applied()


def deepspeed_schedule(optimizer: Optimizer, block: Mapping[str, Any]) -> Any:
    """The schedule that a resolved `scheduler` block describes."""
    return getattr(lr_schedules, block["type"])(optimizer, **block["params"])
