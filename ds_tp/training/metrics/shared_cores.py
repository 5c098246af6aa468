"""A rank's own compute time on a node with more CPU ranks than cores."""

import os
import time
from pathlib import Path

import torch

from ds_tp.environment import read_launch

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


def shares_cores(device: torch.device) -> bool:
    launch = read_launch()
    if device.type != "cpu" or launch is None or not _SCHEDULER_STATISTICS.exists():
        return False
    return launch.local_size > len(os.sched_getaffinity(0))


class CoreClock:
    """The kernel may favour some of the ranks for a long time, and that should not pass for a slow device."""

    def __init__(self) -> None:
        self._running, self._queued = time.thread_time(), _queued_seconds()

    def without_queueing(self, compute_seconds: float) -> float:
        """Some of the queueing was not in compute, but compute took at least the time on a core."""
        return max(time.thread_time() - self._running, compute_seconds - (_queued_seconds() - self._queued))


def _queued_seconds() -> float:
    return int(_SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9
