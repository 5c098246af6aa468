"""transformers' learning-rate schedules."""

import math

import torch
from transformers import SchedulerType, get_scheduler

from ds_tp.config import Config
from ds_tp.engine.schedule import Schedule
from ds_tp.errors import UserError

_BY_EVALUATION = ("reduce_lr_on_plateau", "greedy")
_WITHOUT_KWARGS = ("constant", "constant_with_warmup")  # transformers would drop them unread
NAMES = [kind.value for kind in SchedulerType if kind.value not in _BY_EVALUATION]


def schedule_of(config: Config) -> Schedule | None:
    """Build the schedule that `train` asks for. With None, the rate follows `deepspeed.scheduler` or is constant."""
    train, steps = config.train, config.steps
    name = train.lr_scheduler_type or ("constant_with_warmup" if train.has_warmup else None)
    if name is None or "scheduler" in config.deepspeed:
        return None
    if name not in NAMES:
        why = "it follows a metric, and a schedule here follows the step; " * (name in _BY_EVALUATION)
        raise UserError(f"train.lr_scheduler_type = {name!r}: {why}choose from {', '.join(NAMES)}")
    kwargs = train.lr_scheduler_kwargs
    # Some schedules read the peak rate from an optimizer.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=config.deepspeed["optimizer"]["params"]["lr"])
    try:
        if kwargs and (name in _WITHOUT_KWARGS or "last_epoch" in kwargs):
            raise ValueError("it takes no such argument")
        (schedule,) = get_scheduler(name, stand_in, train.warmup(steps), steps, dict(kwargs)).lr_lambdas
        for step in (*range(0, steps, math.ceil(steps / 100)), steps):  # a wrong argument may count only late in a run
            if not 0 <= (factor := schedule(step)) < math.inf:
                raise ValueError(f"the rate of step {step + 1} would be {factor} times the peak")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"train.lr_scheduler_kwargs = {kwargs}: transformers' {name} schedule fails: {error}") from None
    return schedule
