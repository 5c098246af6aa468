"""The host side of a rank: its threads, its memory, and copies to its device."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ds_tp.environment import read_launch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2, which names no controller, and for v1: the files of the limit and the usage, and memory.stat's prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def available_host_bytes() -> int:
    """Return the memory that the node's ranks together can still take: the node's, or the cgroup's if that is less."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms()]))


def peak_host_bytes() -> int:
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def transient_host_bytes() -> int:
    """Return the memory that this process has given back since its peak, and may take again."""
    return max(0, peak_host_bytes() - psutil.Process().memory_info().rss)


def _cgroup_headrooms() -> Iterator[int]:
    """Yield what is left under each memory limit on this process: its cgroup's, and those of the cgroups above it."""
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, prefix = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        # A container may see its cgroup at the root, whatever the path says.
        for folder in (_CGROUP_ROOT / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # the folder is not mounted here, or its limit is "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                page_cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + page_cache


def share_cores() -> None:
    """Divide the node's cores among its ranks, unless OMP_NUM_THREADS is set. By default each would take them all."""
    if "OMP_NUM_THREADS" not in os.environ and (launch := read_launch()):
        cores = psutil.cpu_count(logical=False) or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // launch.local_size)))


def tune_for_cpu() -> None:
    """For a rank that computes on the CPU: share the cores, and keep freed memory. The user's own variables win."""
    share_cores()
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        # glibc would hand each large tensor back to the kernel, and fault its pages in again at every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    deprioritize_gloo()


def set_sched_batch(thread_id: int) -> None:
    """Make a waking thread take an idle core or wait for its turn. Its share of CPU time is unchanged."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it, which costs only speed
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


def deprioritize_gloo() -> None:
    """Stop gloo's socket thread from preempting the sender: it would spin on a lock that the sender holds."""
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                set_sched_batch(int(thread.name))
