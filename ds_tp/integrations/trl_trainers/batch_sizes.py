"""The batch sizes that TRL works out for itself. They must be those of one process with all dp ranks' rows."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any
from unittest.mock import patch

from trl import GRPOConfig, RLOOConfig
from trl.trainer.base_config import _BaseConfig

from ds_tp.config import ParallelismConfig
from ds_tp.engine.mpu import world_size
from ds_tp.errors import UserError
from ds_tp.integrations.arguments import batch_factor, completed_layout

_SIZE, _STEPS = "generation_batch_size", "steps_per_generation"
_DERIVED = "ds_tp_derived"  # on a config: the one of those two that TRL filled in, and its value


class CombinedBatch:
    """The part of an adaptation that shows TRL the batch size of all dp ranks together."""

    args: Any
    parallelism: ParallelismConfig
    _is_combined = False

    def _bind(self, trainer: type, config: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's constructor by name. Its config is needed before TRL would make one."""
        given = inspect.signature(trainer).bind(*args, **kwargs).arguments
        if given.get("args") is None:
            model = given["model"]
            name = model if isinstance(model, str) else model.config._name_or_path
            given["args"] = config(f"{name.split('/')[-1]}-{config.__name__.removesuffix('Config')}")
        self.args = given["args"]
        self._batch_factor = batch_factor(
            self.args, completed_layout(self.parallelism, self.args, world_size()).dp or 1
        )
        return given

    @contextmanager
    def _combined_batch(self) -> Iterator[None]:
        args, was_combined = self.args, self._is_combined
        size, self._is_combined = args.per_device_train_batch_size, True
        args.per_device_train_batch_size *= 1 if was_combined else self._batch_factor
        try:
            yield
        finally:
            args.per_device_train_batch_size, self._is_combined = size, was_combined


def fit_generation_batch(args: Any, processes: int) -> None:
    """Have TRL derive and check the generation batch again, for so many processes in place of all ranks."""
    derived, view = _derived_field(args, processes), copy(args)
    setattr(view, derived, None)
    config = GRPOConfig if isinstance(args, GRPOConfig) else RLOOConfig
    try:
        with patch.object(_BaseConfig, "__post_init__"), patch.object(type(args), "world_size", processes):
            inspect.unwrap(config.__post_init__)(view)
    except ValueError as error:
        raise UserError(
            f"{error} Only the {processes} dp ranks add to the batch, as tp and cp ranks share it."
        ) from None
    vars(args).update({derived: getattr(view, derived), _DERIVED: (derived, getattr(view, derived))})


def _derived_field(args: Any, processes: int) -> str:
    """Name the one of the two fields that the script did not set."""
    if record := vars(args).get(_DERIVED):
        derived, value = record
        return derived if getattr(args, derived) == value else ({_SIZE, _STEPS} - {derived}).pop()
    fits = args.generation_batch_size == args.per_device_train_batch_size * processes * args.steps_per_generation
    if fits or args.steps_per_generation == args.gradient_accumulation_steps:  # which is TRL's default
        return _SIZE
    raise UserError(
        f"This config has derived {_SIZE} from {_STEPS}, or the reverse, by counting all ranks, and does not say "
        "which. Define the trainer's class before you make its config."
    )


def _noting_what_is_derived(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    """A config is made before the layout is known. So it must accept whatever some dp would, and note what was set."""

    @wraps(post_init)
    def wrapper(args: Any) -> None:
        derived, processes = _SIZE, world_size()
        if args.generation_batch_size is not None:
            derived = _STEPS
            processes = math.gcd(processes, args.generation_batch_size // args.per_device_train_batch_size)
        with patch.object(type(args), "world_size", processes):
            post_init(args)
        vars(args)[_DERIVED] = derived, getattr(args, derived)

    return wrapper


def defer_generation_batch(config: Any) -> None:
    config.__post_init__ = _noting_what_is_derived(config.__post_init__)
