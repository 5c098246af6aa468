"""Measuring a training step, and combining what the ranks measured into one row of metrics."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ds_tp.comm.meter import ROLLOUT, Meter
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch, Samples
from ds_tp.conventions import WORK_KINDS
from ds_tp.engine.backend import Backend
from ds_tp.environment import read_launch
from ds_tp.report.analysis.tables import MEMORY_PARTS, describe_memory
from ds_tp.sharding.shape import ModelShape
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding
from ds_tp.training.metrics import ranks
from ds_tp.training.metrics.communication import communication
from ds_tp.training.metrics.memory import ActivationMeter, is_out_of_memory, peak_memory
from ds_tp.training.metrics.tokens import Tokens, tokens_of_batch, tokens_of_samples

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


class StepMonitor:
    """Measures steps, for `ds-tp train` and for the mixin.

    Call `begin`, wrap the step's parts in `reading` and `computing`, `count` its tokens, and then call `end`.
    """

    def __init__(
        self,
        backend: Backend,
        layout: ParallelismConfig,
        shape: ModelShape,
        *,
        trained_parameters: int,
        dense_weights: int,
        peak_tflops: float | None,
    ) -> None:
        self._backend, self._layout, self._device = backend, layout, backend.context.device
        self._flops_per_token = cache(partial(shape.training_flops, trained_parameters=trained_parameters))
        self._dense_weights, self._peak_tflops = dense_weights, peak_tflops
        self._held: dict[str, int] = {}  # measured in the first step only, since that slows it
        self._shares_cores = shares_cores(self._device)
        self.slowest = 0
        self.begin()

    def begin(self) -> None:
        self._start, self._data_seconds, self._meter = time.perf_counter(), 0.0, Meter(self._device)
        self._core_clock = CoreClock() if self._shares_cores else None
        self._activations, self._tokens = ActivationMeter(), np.zeros(len(Tokens._fields))

    @contextmanager
    def reading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - start

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with self._meter, nullcontext() if self._held else self._activations:
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                so_far = "" if self._held else " so far"
                error.add_note(f"A step holds {describe_memory(self._held or self._memory())}{so_far}.")
            raise

    def count(self, rows: Samples | Batch) -> None:
        """Add rows that this dp rank has trained on to the step's tokens."""
        count = tokens_of_batch if isinstance(rows, Batch) else tokens_of_samples
        self._tokens += count(rows, self._flops_per_token)  # type: ignore[arg-type]

    def end(self, **votes: bool) -> tuple[dict[str, float], dict[str, bool]]:
        """Return the step's metrics, and for each of the `votes` whether any rank cast it. All ranks must call it."""
        local_seconds = time.perf_counter() - self._start
        self._held = self._held or self._memory()
        local = {"seconds": local_seconds, "peak": peak_memory(self._device), **votes, **self._held}
        seen = ranks.gather({**local, "tokens": self._tokens, **self._times(local_seconds)}, self._device)
        layout, seconds = self._layout, float(seen["seconds"].max())
        row = self._throughput(seen, seconds) | ranks.time_parts(seen, layout) | ranks.slowest_rank(seen)
        row |= {key: float(seen[key].max()) for key in MEMORY_PARTS} | {"memory/peak_bytes": float(seen["peak"].max())}
        if layout.pp > 1:
            row["pipeline/bubble"] = row["time/bubble"] / seconds
        self.slowest = int(row["rank/slowest"])
        return row | communication(self._meter.costs, self._device), {name: bool(seen[name].any()) for name in votes}

    def _memory(self) -> dict[str, int]:
        return dict(zip(MEMORY_PARTS, (*self._backend.state_bytes(), self._activations.peak_bytes), strict=True))

    def _times(self, seconds: float) -> dict[str, float | np.ndarray]:
        timeline, local_tokens = self._meter.timeline, Tokens(*self._tokens).total / self._layout.cp
        flops = timeline.forward_flops.copy()
        flops["weights"] += 2 * self._dense_weights * local_tokens  # it is negative where the head skipped tokens
        forward, backward, rollout = (timeline.compute_seconds[name] for name in ("forward", "backward", ROLLOUT))
        compute = seconds - self._data_seconds - rollout - sum(map(sum, timeline.waits.values()))
        return {
            "own_compute": self._core_clock.without_queueing(compute) if self._core_clock else compute,
            "data": self._data_seconds,
            "bubble": sum(timeline.waits["pp"]),
            ROLLOUT: rollout,
            "forward": forward,
            "backward": backward,
            "optimizer": compute - forward - backward,  # with the little that follows it, such as reading the loss
            **{f"waits/{axis}": ranks.binned(timeline.waits[axis]) for axis in ranks.WIRE_AXES},
            **{f"work/{kind}": flops[kind] for kind in WORK_KINDS},
        }

    def _throughput(self, seen: ranks.Ranks, seconds: float) -> dict[str, float]:
        layout = self._layout
        tokens = Tokens(*seen["tokens"].sum(0) / (layout.tp * layout.cp * layout.pp))  # these count the same rows
        counts = {"tokens": tokens.total, "real_tokens": tokens.real, "trained_tokens": tokens.trained}
        row: dict[str, float] = {name: round(count) for name, count in counts.items()}
        row |= {"step_seconds": seconds} | {f"{name}_per_second": count / seconds for name, count in row.items()}
        if self._peak_tflops:
            row["mfu"] = float(tokens.model_flops) / (seconds * self._peak_tflops * 1e12 * layout.world_size)
        return row


def dense_weights(model: nn.Module) -> int:
    """Count the local weights that every token is multiplied by. Call it before ZeRO-3 partitions them."""
    return sum(
        weight.numel()
        for module in model.modules()
        if not isinstance(module, nn.Embedding | TensorParallelEmbedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2  # not a stack of experts
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def known_peak_tflops(device: torch.device, bf16: bool) -> float | None:
    return next((peak for part, peak in _PEAK_TFLOPS.items() if bf16 and part in device_name(device)), None)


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
