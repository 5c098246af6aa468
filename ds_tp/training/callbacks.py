"""Callbacks: a user's code that runs between a `Trainer`'s steps."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_tp.errors import UserError

if TYPE_CHECKING:
    from ds_tp.training.trainer import Trainer


class Callback:
    """Override any of these. Every rank calls them, in the same order, so they may use collectives.

    Numbers that rank 0 puts into `metrics` are logged with the step. `trainer.stop()`, on any rank, ends the run.
    """

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after each step, even a skipped one."""

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after each evaluation. `metrics` holds the step's metrics and the `eval/` ones."""

    def on_save(self, trainer: "Trainer", directory: Path) -> None:
        """Called once the checkpoint in `directory` is complete. Training waits for it, so saves then block."""


class Callbacks(Callback):
    """Checks a list of callbacks, and calls them in order."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise UserError(f"A callback must be an instance of a subclass of ds_tp.Callback, not {callback!r}.")
            if unknown := [name for name in dir(callback) if name.startswith("on_") and not hasattr(Callback, name)]:
                events = ", ".join(name for name in vars(Callback) if name.startswith("on_"))
                raise UserError(f"{type(callback).__name__}.{unknown[0]} would never be called. There are {events}.")

    def __len__(self) -> int:
        return len(self._callbacks)

    @property
    def has_on_save(self) -> bool:
        """Whether any of the callbacks overrides `on_save`."""
        return any(getattr(each.on_save, "__func__", None) is not Callback.on_save for each in self._callbacks)

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        for callback in self._callbacks:
            _add_metrics(callback.on_step_end, trainer, metrics)

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        for callback in self._callbacks:
            _add_metrics(callback.on_evaluate, trainer, metrics)

    def on_save(self, trainer: "Trainer", directory: Path) -> None:
        for callback in self._callbacks:
            callback.on_save(trainer, directory)


def _add_metrics(method: Any, trainer: "Trainer", metrics: dict[str, float]) -> None:
    """Call `method`, and let it only add numbers to `metrics`: reports and resumes rely on the existing ones."""
    seen = dict(metrics)
    seen |= method(trainer, seen) or {}
    for name, value in seen.items():
        if name in metrics and value is metrics[name]:
            continue
        if name in metrics:
            raise UserError(f"{method.__qualname__} changed the metric {name!r}. Give yours another name.")
        try:
            metrics[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"{method.__qualname__} set the metric {name!r} to {value!r}, which is not a number."
            ) from None
