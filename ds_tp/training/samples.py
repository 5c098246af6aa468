"""Which samples each step trains on, and reading them one step ahead."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ds_tp.comm.topology import Topology
from ds_tp.config import Config
from ds_tp.data import Dataset
from ds_tp.errors import RunError


class DataStart(NamedTuple):
    """Where a run, or its newest stage, began: after so many steps, and so many samples of its present data."""

    step: int = 0
    sample: int = 0

    def samples_seen(self, step: int, batch_size: int) -> int:
        return self.sample + (step - self.step) * batch_size


BEGINNING = DataStart()


def step_order(config: Config, dataset: Dataset, step: int, start: DataStart = BEGINNING) -> np.ndarray:
    """The indices of a step's samples, for all dp ranks."""
    first = start.samples_seen(step - 1, config.batch_size)
    return dataset.order(first, config.batch_size, shuffle=config.data.shuffle, seed=config.train.seed)


def last_step(config: Config, dataset: Dataset, start: DataStart) -> int:
    """Every batch is full, so the last of `train.epochs` may reach into the next epoch."""
    if config.train.epochs is None:
        return config.steps
    samples = Fraction(str(config.train.epochs)) * len(dataset)  # in floats, 0.1 x 30 is above 3
    return start.step + math.ceil((samples - start.sample) / config.batch_size)


class StepSamples:
    """`extras`: with the rows' further numeric fields."""

    def __init__(self, config: Config, dataset: Dataset, start: DataStart, topology: Topology, *, extras: bool) -> None:
        self._config, self._dataset, self._topology, self._extras = config, dataset, topology, extras
        self._start = start
        self._reader = ThreadPoolExecutor(1, "ds_tp data")
        self._ahead: dict[int, Future[dict[str, np.ndarray]]] = {}

    def take(self, step: int) -> dict[str, np.ndarray]:
        ready = self._ahead.get(step)
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return ready.result() if ready else self._read(step)

    def problem(self, *, in_any_file: bool) -> str | None:
        """Why the next step cannot be read. Known a step early, it leaves all ranks the time to save."""
        try:
            for future in self._ahead.values():
                future.result()
            if in_any_file:
                self._dataset.check_unchanged()
        except RunError as error:
            return str(error)
        return None

    def _read(self, step: int) -> dict[str, np.ndarray]:
        order = step_order(self._config, self._dataset, step, self._start)
        own = order.reshape(self._topology.data_parallel_size, -1)[self._topology.dp_rank]
        return self._dataset.read(own, extras=self._extras)
