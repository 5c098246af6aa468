"""The communication of the steps since the trainer last logged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ds_tp.comm.meter import Meter
from ds_tp.conventions import AXES
from ds_tp.training.metrics.communication import communication


class StepMeter:
    """A step is measured in parts, so that callbacks, evaluation and saving stay out of it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._meter, self._steps = device, Meter(device), 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._meter:
            yield

    def end_step(self) -> None:
        self._steps += 1
        _ = self._meter.costs  # reading them frees the record of each transfer

    def take(self) -> dict[str, float]:
        """Per step and per rank, for each axis that had traffic. All ranks must call it."""
        metrics = communication(self._meter.costs, self._device)
        steps, self._meter, self._steps = max(self._steps, 1), Meter(self._device), 0
        return {
            f"comm/{axis}/{name}": metrics[f"comm/{axis}/{name}"] / steps
            for axis in AXES
            if metrics[f"comm/{axis}/calls"]
            for name in ("bytes", "seconds", "exposed_seconds")
        }
