"""`parallelism: auto`: choosing a layout for the ranks that were started."""

import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.comm.host import available_host_bytes
from ds_tp.config import Config
from ds_tp.engine.devices import runs_on_cpu
from ds_tp.planner.cluster import CPU, PRESETS, Cluster
from ds_tp.planner.job import Layout, Workload, describe
from ds_tp.planner.request import pins_in, without_layout
from ds_tp.planner.search import plan
from ds_tp.report import units

PLANNED = "planned"  # in a checkpoint's metadata: its layout was the planner's choice


class Device(NamedTuple):
    """Where one rank runs."""

    host: str
    name: str
    gpu: str | None  # its unique id, or None on a CPU
    memory: int
    host_memory: int

    @classmethod
    def of_this_rank(cls, host_memory: int) -> "Device":
        if runs_on_cpu():
            return cls(socket.gethostname(), "CPU", None, host_memory, host_memory)
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return cls(socket.gethostname(), gpu.name, str(gpu.uuid), gpu.total_memory, host_memory)


def choose_layout(config: Config, resumed: Mapping[str, Any]) -> tuple[Config, str]:
    """Return the config with a layout for this job's ranks, and a description of it. All ranks must call it.

    `resumed` is the metadata of the checkpoint that the run goes on from, if there is one.
    """
    devices = on_every_rank("Finding the devices", lambda: Device.of_this_rank(available_host_bytes()))
    layout, description = on_first_rank("Planning the layout", lambda: _choose(config, resumed, devices))
    return layout.applied_to(config).resolved(), description


def _choose(config: Config, resumed: Mapping[str, Any], devices: list[Device]) -> tuple[Layout, str]:
    if layout := _earlier_choice(config, resumed, len(devices)):
        return layout, f"{describe(layout)}, as chosen before the resume"
    cluster = cluster_of(devices)
    layout, need, *_ = plan(Workload.of(without_layout(config)), cluster, len(devices), pins_in(config))[0]
    return layout, f"{describe(layout)}; expected to need {units.size(need.total)} of {units.size(cluster.memory)}"


def _earlier_choice(config: Config, resumed: Mapping[str, Any], ranks: int) -> Layout | None:
    """The checkpoint's layout, if the planner chose it for as many ranks, and nothing that it rested on has changed."""
    if not resumed.get(PLANNED):
        return None
    earlier = Config(**resumed["config"])
    then, now = ((each.batch_size, each.data.seq_len, each.precision) for each in (earlier, config))
    layout = Layout.of(earlier)
    return layout if earlier.parallelism.world_size == ranks and then == now and layout.obeys(pins_in(config)) else None


def cluster_of(devices: list[Device]) -> Cluster:
    """The memory of the smallest of these devices, with the speeds of the nearest preset."""
    first, sharing = devices[0], Counter((device.host, device.gpu) for device in devices)
    preset = CPU if first.gpu is None else PRESETS["a100" if "A100" in first.name else "h100"]
    return preset.model_copy(
        update={
            "name": first.name,
            "gpus_per_node": max(Counter(device.host for device in devices).values()),
            "memory": min(device.memory / sharing[device.host, device.gpu] for device in devices),
            "host_memory": min(device.host_memory for device in devices),
        }
    )
