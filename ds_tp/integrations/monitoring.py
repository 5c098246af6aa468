"""How ParallelTrainerMixin measures its steps, for the Trainer's log and for `ds-tp report`."""

import math
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, mode
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ds_tp import outputs
from ds_tp.comm.control import on_every_rank
from ds_tp.config import ParallelismConfig
from ds_tp.conventions import AXES
from ds_tp.engine.backend import Backend
from ds_tp.engine.mpu import ParallelContext
from ds_tp.errors import UserError
from ds_tp.models.measure import shape_of
from ds_tp.report.files import METRICS_FILE, MIXIN_DIR, Facts, MetricsWriter, Row, record_start
from ds_tp.training.metrics import ranks
from ds_tp.training.metrics.step import StepMonitor, device_name, known_peak_tflops

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

_AVERAGED = ("step_seconds", "rank/spread", "time/", "moe/")
_RATES = ("tokens_per_second", "real_tokens_per_second", "mfu")
_AXIS_COSTS = ("bytes", "seconds", "exposed_seconds")


class Monitoring(Trainer):
    """The part of ParallelTrainerMixin that measures. A step runs from reading its batches to the end of its update."""

    model: Any
    optimizer: Any
    parallelism: ParallelismConfig
    parallel_context: ParallelContext
    _settings: dict[str, Any]
    _files: "_RunFiles | None" = None  # on the first rank
    _log_entry: Row = {}  # noqa: RUF012 (it is replaced, never changed)

    def _start_monitoring(self, backend: Backend, dense_weights: int) -> StepMonitor:
        config, device, is_16_bit = self.model.config, backend.context.device, self.args.mixed_precision != "no"
        shape, name = shape_of(config), config.name_or_path or None
        sizes = {"trained_parameters": self.get_num_trainable_parameters(), "dense_weights": dense_weights}
        peak = known_peak_tflops(device, is_16_bit)
        self._monitor, self._monitored = (
            StepMonitor(backend, self.parallelism, shape, **sizes, peak_tflops=peak),
            backend,
        )
        self._losses, self._unlogged = list[Tensor](), list[Row]()
        hosts = on_every_rank("Building the engine", socket.gethostname)
        facts = Facts(hosts=hosts, device=device_name(device), heads=shape.heads, layers=shape.layers, is_mixin=True)
        description = {
            "model": {"name_or_path": name, "overrides": {"model_type": config.model_type}},
            "train": {},
            "parallelism": self.parallelism.model_dump(mode="json"),
            "deepspeed": self._settings,
        }
        self._files = _RunFiles(description, facts) if backend.context.rank == 0 else None
        return self._monitor

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._files:
                self._files.flush()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._files:
            self._files.flush()
        self._monitor.begin()
        with self._monitor.reading():
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._monitor.computing():
            loss = super().training_step(*args, **kwargs)
        self._losses.append(loss.detach())
        return loss

    @contextmanager
    def _measuring_update(self) -> Iterator[None]:
        backend, rate = self._monitored, self._get_learning_rate()
        loss, self._losses = _agreed_loss(self._losses, backend.context.device), []
        with self._monitor.computing():
            yield
        grad_norm = float(backend.grad_norm)
        row = {"step": self.state.global_step + 1, "loss": loss, "grad_norm": grad_norm, "lr": rate}
        row |= self._monitor.end()[0] | backend.step_metrics() | ({} if math.isfinite(grad_norm) else {"skipped": 1})
        if not row["trained_tokens"]:  # the model was not given the labels, so they are unknown
            del row["trained_tokens"], row["trained_tokens_per_second"]
        backend.stage().routing.reset()
        self._monitor.begin()  # for a script that reads its batches itself
        self._unlogged.append(row)
        if self._files:
            self._files.add(row, Path(self.args.output_dir))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log and self._unlogged:
            self._log_entry, self._unlogged = _summary(self._unlogged), []
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update(self._log_entry)
        self._log_entry = {}
        if "eval_loss" in logs and self._files:
            self._files.amend({"eval/loss": logs["eval_loss"], "eval_seconds": logs.get("eval_runtime", math.nan)})
        super().log(logs, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        files, start = self._files, time.perf_counter()
        if files:
            files.flush()  # so that a resume from this checkpoint finds its step
        super()._save_checkpoint(*args, **kwargs)
        if files:
            files.for_next_step = {"save_seconds": time.perf_counter() - start}


def _agreed_loss(terms: Sequence[Tensor], device: torch.device) -> float:
    """Return a step's loss. Ranks with different losses would mix their gradients into one that belongs to none."""
    losses = ranks.gather({"loss": float(sum(terms))}, device)["loss"]
    if not np.allclose(losses, losses[0], rtol=1e-3, atol=1e-5, equal_nan=True):
        raise UserError(
            f"The ranks computed different losses for one step, from {losses.min():g} to {losses.max():g}. Whatever "
            "the loss depends on must be the same on all ranks. A reward function's state is on the first rank alone."
        )
    return float(losses[0])


def _summary(rows: Sequence[Row]) -> Row:
    """Combine the steps since the last entry of the Trainer's log."""
    keys, seconds = dict.fromkeys(key for row in rows for key in row), [row["step_seconds"] for row in rows]
    used_axes = [axis for axis in AXES if any(row[f"comm/{axis}/calls"] for row in rows)]
    averaged = [key for key in keys if key.startswith(_AVERAGED) and any(row.get(key) for row in rows)]
    averaged += [f"comm/{axis}/{name}" for axis in used_axes for name in _AXIS_COSTS]
    return (
        {key: fmean([row[key] for row in rows], seconds) for key in _RATES if key in keys}
        | {key: fmean(row.get(key, 0) for row in rows) for key in averaged}
        | {key: rows[-1][key] for key in keys if key.startswith("memory/")}
        | {"rank/slowest": mode(row["rank/slowest"] for row in rows)}
    )


class _RunFiles:
    """Writes what `ds-tp report` reads. A step's row waits for the evaluation that may follow it."""

    def __init__(self, description: dict[str, Any], facts: Facts) -> None:
        self._description, self._facts = description, facts
        self._waiting: Row = {}
        self._next_step: float | None = None
        self.for_next_step: Row = {}

    def add(self, row: Row, output_dir: Path) -> None:
        self.flush()
        if row["step"] != self._next_step:
            self._start(output_dir, int(row["step"]))
        self._waiting, self.for_next_step, self._next_step = {**row, **self.for_next_step}, {}, row["step"] + 1

    def amend(self, metrics: Row) -> None:
        self._waiting = self._waiting and {**self._waiting, **metrics}

    def flush(self) -> None:
        if self._waiting:
            self._writer.append(self._waiting)
            self._waiting = {}

    def _start(self, output_dir: Path, first_step: int) -> None:
        (folder := output_dir / MIXIN_DIR).mkdir(parents=True, exist_ok=True)
        if (folder / METRICS_FILE).exists() and not (output_dir / f"checkpoint-{first_step - 1}").is_dir():
            outputs.set_aside(folder / METRICS_FILE, "old")  # they are another run's
        self._writer = MetricsWriter(folder / METRICS_FILE, first_step)
        record_start(folder, first_step, self._description, self._facts)
