"""Which samples each step trains on, which rank takes them, and reading them one step ahead."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from ds_tp.comm.topology import Topology
from ds_tp.config import Config
from ds_tp.data import Dataset
from ds_tp.data.sampling.dealing import deal
from ds_tp.errors import RunError
from ds_tp.sharding.shape import ModelShape
from ds_tp.training.metrics import ranks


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
    """Deals each step's samples by their cost, and reads this dp rank's on a thread.

    Each rank looks up the costs of only its share of the samples, two steps ahead, and the ranks then gather them. So
    a rank's reads do not grow with dp.

    A `loss_fn` also gets the rows' extra numeric fields. It may pair rows or keep state, so its samples are not dealt.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        shape: ModelShape,
        start: DataStart,
        topology: Topology,
        *,
        has_loss_fn: bool,
    ) -> None:
        self._config, self.dataset, self._topology, self._extras = config, dataset, topology, has_loss_fn
        self._start, self._flops_per_token = start, cache(shape.training_flops)
        layout = config.parallelism
        can_even_pipeline = layout.pp > 1 and config.micro_batch_size > 1
        self.is_dealt = not has_loss_fn and (topology.data_parallel_size > 1 or can_even_pipeline)
        # ZeRO 2 and 3 communicate over dp in every micro-batch, and so do experts whose group spans dp ranks.
        self._in_lockstep = config.zero_stage >= 2 or layout.ep_spans_dp
        self._reader = ThreadPoolExecutor(1, "ds_tp data")
        self._ahead: dict[int, Future[dict[str, np.ndarray]]] = {}
        self._local_costs: dict[int, Future[np.ndarray]] = {}
        self._costs: dict[int, np.ndarray] = {}  # of all the samples of the current step and the next two

    def take(self, step: int) -> dict[str, np.ndarray]:
        """Return the samples of `step`, and start reading those of the next. All ranks must call it."""
        self.share_costs(step)
        self.share_costs(step + 1)
        if self.is_dealt:
            self._local_costs = {step + 2: self._reader.submit(self._look_up_costs, step + 2)}
        ready = self._ahead.get(step)
        self._ahead = {step + 1: self._reader.submit(self.read, step + 1)}
        return ready.result() if ready else self.read(step)

    def share_costs(self, step: int) -> None:
        """Gather the costs of a step's samples, unless they are known or not needed. All ranks must call it."""
        if self.is_dealt and step not in self._costs:
            local = ready.result() if (ready := self._local_costs.get(step)) else self._look_up_costs(step)
            costs = ranks.gather({"costs": local}, self._topology.device)["costs"].flatten()
            recent = {each: known for each, known in self._costs.items() if each >= step - 2}
            self._costs = recent | {step: costs[: self._config.batch_size].astype(np.int64)}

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
        dp, dp_rank, size = self._topology.data_parallel_size, self._topology.dp_rank, self._config.micro_batch_size
        if not self.is_dealt:
            return order, order.reshape(dp, -1)[dp_rank]
        return order, order[deal(self._costs[step], dp_rank, dp, size, in_lockstep=self._in_lockstep)]

    def read(self, step: int) -> dict[str, np.ndarray]:
        return self.dataset.read(self.indices(step)[1], extras=self._extras)

    def _look_up_costs(self, step: int) -> np.ndarray:
        """Return the mean FLOPs per token of each sample in this rank's share of the step, padded with zeros."""
        order, seq_len = step_order(self._config, self.dataset, step, self._start), self._config.data.seq_len
        costs = np.zeros(math.ceil(len(order) / self._config.parallelism.world_size))
        first = self._topology.rank * len(costs)
        with suppress(RunError):  # The rank that reads such a sample reports it, in time to save.
            for slot, index in enumerate(order[first : first + len(costs)].tolist()):
                lengths = self.dataset.document_lengths(index)
                costs[slot] = sum(length * self._flops_per_token(length) for length in lengths) // seq_len
        return costs
