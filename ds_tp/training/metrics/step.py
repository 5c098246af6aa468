"""Taking a step under all the instruments, and making one row of metrics of what the ranks saw."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import numpy as np

from ds_tp.comm.meter import Meter
from ds_tp.config import Config
from ds_tp.conventions import WORK_KINDS
from ds_tp.engine.backend import Backend
from ds_tp.report.analysis.tables import MEMORY_PARTS, describe_memory
from ds_tp.sharding.shape import ModelShape
from ds_tp.training.metrics import ranks
from ds_tp.training.metrics.activations import ActivationMeter
from ds_tp.training.metrics.communication import communication
from ds_tp.training.metrics.memory import is_out_of_memory, peak_memory
from ds_tp.training.metrics.shared_cores import CoreClock, shares_cores
from ds_tp.training.metrics.work import count_tokens, known_peak_tflops


class StepMonitor:
    """For each step: `begin`, then `reading` and `computing` around its parts, then `end`."""

    def __init__(
        self, config: Config, backend: Backend, shape: ModelShape, *, trained_parameters: int, dense_weights: int
    ) -> None:
        self._config, self._backend, self._device = config, backend, backend.context.device
        self._flops_per_token = cache(partial(shape.training_flops, trained_parameters=trained_parameters))
        tokens = backend.samples_per_step * config.data.seq_len / config.parallelism.cp
        self._weights_flops = 2 * dense_weights * tokens
        self._peak_tflops = config.train.peak_tflops or known_peak_tflops(self._device, config.precision != "fp32")
        self._held: dict[str, int] = {}  # measured in the first step, since every step holds the same
        self._shares_cores = shares_cores(self._device)
        self.slowest = 0

    def begin(self) -> None:
        self._start, self._data_seconds, self._meter = time.perf_counter(), 0.0, Meter(self._device)
        self._core_clock = CoreClock() if self._shares_cores else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - start

    @contextmanager
    def computing(self, samples: Mapping[str, np.ndarray]) -> Iterator[None]:
        activations = ActivationMeter()
        try:
            with self._meter, nullcontext() if self._held else activations:
                yield
                self._tokens = count_tokens(samples, self._flops_per_token)  # while a GPU is still busy
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                so_far = "" if self._held else " so far"
                error.add_note(f"A step holds {describe_memory(self._held or self._memory(activations))}{so_far}.")
            raise
        self._held = self._held or self._memory(activations)

    def end(self, *, stop: bool, save: bool) -> tuple[dict[str, float], bool, bool]:
        """The step's metrics, and whether any rank wants to stop, and to save. All ranks must call it."""
        own_seconds = time.perf_counter() - self._start
        own = {"seconds": own_seconds, "stop": stop, "save": save, "peak": peak_memory(self._device)}
        seen = ranks.gather({**own, **self._held, **self._tokens, **self._timeline(own_seconds)}, self._device)
        layout, seconds = self._config.parallelism, float(seen["seconds"].max())
        row = self._throughput(seen, seconds) | ranks.time_parts(seen, layout) | ranks.slowest_rank(seen)
        row |= {key: float(seen[key].max()) for key in MEMORY_PARTS} | {"memory/peak_bytes": float(seen["peak"].max())}
        if layout.pp > 1:
            row["pipeline/bubble"] = row["time/bubble"] / seconds
        self.slowest = int(row["rank/slowest"])
        return row | communication(self._meter.costs, self._device), bool(seen["stop"].any()), bool(seen["save"].any())

    def _memory(self, activations: ActivationMeter) -> dict[str, int]:
        return dict(zip(MEMORY_PARTS, (*self._backend.state_bytes(), activations.peak_bytes), strict=True))

    def _timeline(self, seconds: float) -> dict[str, float | np.ndarray]:
        timeline = self._meter.timeline
        flops = timeline.forward_flops | {"weights": self._weights_flops}
        compute = seconds - self._data_seconds - sum(map(sum, timeline.waits.values()))
        forward, backward = timeline.compute_seconds["forward"], timeline.compute_seconds["backward"]
        return {
            "own_compute": self._core_clock.without_queueing(compute) if self._core_clock else compute,
            "data": self._data_seconds,
            "bubble": sum(timeline.waits["pp"]),
            "forward": forward,
            "backward": backward,
            "optimizer": compute - forward - backward,  # with the little that follows it, such as reading the loss
            **{f"waits/{axis}": ranks.binned(timeline.waits[axis]) for axis in ranks.WIRE_AXES},
            **{f"work/{kind}": flops[kind] for kind in WORK_KINDS},
        }

    def _throughput(self, seen: ranks.Ranks, seconds: float) -> dict[str, float]:
        config, layout = self._config, self._config.parallelism
        copies = layout.tp * layout.cp * layout.pp  # these ranks count the same samples
        tokens = config.batch_size * config.data.seq_len
        real, trained = (round(seen[name].sum() / copies) for name in ("real_tokens", "trained_tokens"))
        row = {"tokens": tokens, "real_tokens": real, "trained_tokens": trained, "step_seconds": seconds}
        row |= {"tokens_per_second": tokens / seconds, "real_tokens_per_second": real / seconds}
        row["trained_tokens_per_second"] = trained / seconds
        if self._peak_tflops:
            flops = float(seen["model_flops"].sum()) / copies
            row["mfu"] = flops / (seconds * self._peak_tflops * 1e12 * layout.world_size)
        return row
