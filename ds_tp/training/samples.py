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
    """The step at which a run or its newest stage began, and how many samples of its data had been read by then."""

    step: int = 0
    sample: int = 0

    def samples_seen(self, step: int, batch_size: int) -> int:
        return self.sample + (step - self.step) * batch_size


BEGINNING = DataStart()


def step_order(config: Config, dataset: Dataset, step: int, start: DataStart = BEGINNING) -> np.ndarray:
    """Return the indices of a step's samples, for all dp ranks together."""
    first = start.samples_seen(step - 1, config.batch_size)
    return dataset.order(first, config.batch_size, shuffle=config.data.shuffle, seed=config.train.seed)


def last_step(config: Config, dataset: Dataset, start: DataStart) -> int:
    """Return the run's last step. Every batch is full, so with `train.epochs` it may reach into the next epoch."""
    if config.train.epochs is None:
        return config.steps
    samples = Fraction(str(config.train.epochs)) * len(dataset)  # in floats, 0.1 x 30 is above 3
    return start.step + math.ceil((samples - start.sample) / config.batch_size)


class StepSamples:
    """Reads this dp rank's samples on a thread. With `extras`, they include the rows' extra numeric fields."""

    def __init__(self, config: Config, dataset: Dataset, start: DataStart, topology: Topology, *, extras: bool) -> None:
        self._config, self.dataset, self._topology, self._extras = config, dataset, topology, extras
        self._start = start
        self._reader = ThreadPoolExecutor(1, "ds_tp data")
        self._ahead: dict[int, Future[dict[str, np.ndarray]]] = {}

    def take(self, step: int) -> dict[str, np.ndarray]:
        """Return the samples of `step`, and start reading those of the next."""
        ready = self._ahead.get(step)
        self._ahead = {step + 1: self._reader.submit(self.read, step + 1)}
        return ready.result() if ready else self.read(step)

    def problem(self, *, in_any_file: bool) -> str | None:
        """Say why the next step cannot be read, or return None. Knowing this a step early leaves time to save.

        With `in_any_file`, a change to any data file counts, even if the next step does not read it.
        """
        try:
            for future in self._ahead.values():
                future.result()
            if in_any_file:
                self.dataset.check_unchanged()
        except RunError as error:
            return str(error)
        return None

    def indices(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of a step's samples: those of all dp ranks, and this rank's."""
        order = step_order(self._config, self.dataset, step, self._start)
        return order, order.reshape(self._topology.data_parallel_size, -1)[self._topology.dp_rank]

    def read(self, step: int) -> dict[str, np.ndarray]:
        return self.dataset.read(self.indices(step)[1], extras=self._extras)
