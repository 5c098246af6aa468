"""Measuring a training step, and combining what the ranks measured into one row of metrics."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ds_tp.comm.meter import Meter
from ds_tp.config import Config
from ds_tp.context_parallel.collator import real_tokens
from ds_tp.conventions import IGNORE_INDEX, WORK_KINDS
from ds_tp.engine.backend import Backend
from ds_tp.environment import read_launch
from ds_tp.report.analysis.tables import MEMORY_PARTS, describe_memory
from ds_tp.sharding.shape import ModelShape
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding
from ds_tp.training.metrics import ranks
from ds_tp.training.metrics.communication import communication
from ds_tp.training.metrics.memory import ActivationMeter, is_out_of_memory, peak_memory

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class StepMonitor:
    """Measures steps. Call `begin`, wrap the step's parts in `reading` and `computing`, and then call `end`."""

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

    def end(self, **votes: bool) -> tuple[dict[str, float], dict[str, bool]]:
        """Return the step's metrics, and for each of the `votes` whether any rank cast it. All ranks must call it."""
        local_seconds = time.perf_counter() - self._start
        local = {"seconds": local_seconds, "peak": peak_memory(self._device), **votes}
        seen = ranks.gather({**local, **self._held, **self._tokens, **self._timeline(local_seconds)}, self._device)
        layout, seconds = self._config.parallelism, float(seen["seconds"].max())
        row = self._throughput(seen, seconds) | ranks.time_parts(seen, layout) | ranks.slowest_rank(seen)
        row |= {key: float(seen[key].max()) for key in MEMORY_PARTS} | {"memory/peak_bytes": float(seen["peak"].max())}
        if layout.pp > 1:
            row["pipeline/bubble"] = row["time/bubble"] / seconds
        self.slowest = int(row["rank/slowest"])
        return row | communication(self._meter.costs, self._device), {name: bool(seen[name].any()) for name in votes}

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


def count_tokens(samples: Mapping[str, np.ndarray], flops_per_token: Callable[[int], float]) -> dict[str, float]:
    """Count the samples' tokens and FLOPs, without padding. `flops_per_token` takes a document's length."""
    is_real = real_tokens(torch.from_numpy(samples["input_ids"]), torch.from_numpy(samples["labels"])).numpy()
    starts = samples["position_ids"] == 0
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts[is_real]), append=is_real.sum())
    return {
        "real_tokens": int(is_real.sum()),
        "trained_tokens": int(((samples["labels"] != IGNORE_INDEX) & ~starts).sum()),
        "model_flops": sum(length * flops_per_token(length) for length in lengths.tolist()),
    }


def dense_weights(model: nn.Module) -> int:
    """Count the local weights that every token is multiplied by. Call it before ZeRO-3 partitions them."""
    return sum(
        weight.numel()
        for module in model.modules()
        if not isinstance(module, nn.Embedding | TensorParallelEmbedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2  # not a stack of experts
    )


def known_peak_tflops(device: torch.device, bf16: bool) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and bf16 else ""
    return next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)


def shares_cores(device: torch.device) -> bool:
    """Whether this node has more CPU ranks than cores, and Linux reports how long a thread waits for one."""
    launch = read_launch()
    if device.type != "cpu" or launch is None or not _SCHEDULER_STATISTICS.exists():
        return False
    return launch.local_size > len(os.sched_getaffinity(0))


class CoreClock:
    """Measures the time spent waiting for a core, so that a rank that the kernel starves does not seem slow."""

    def __init__(self) -> None:
        self._running, self._queued = time.thread_time(), _queued_seconds()

    def without_queueing(self, compute_seconds: float) -> float:
        """Subtract the queueing. Not all of it fell in compute, so the time on a core is a lower bound."""
        return max(time.thread_time() - self._running, compute_seconds - (_queued_seconds() - self._queued))


def _queued_seconds() -> float:
    return int(_SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9
