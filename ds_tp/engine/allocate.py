"""Giving a model's weights their memory: flat buffers on the device, or ZeRO-3's partitions."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, InsertPostInitMethodToModuleSubClasses
from torch import Tensor, nn

from ds_tp.comm.topology import Topology
from ds_tp.hf.empty import parameter_dtypes

Dtypes = Mapping[nn.Parameter, torch.dtype]


def fusable_order(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """In this order q, k and v lie side by side in a flat buffer, as do gate and up, and multiply as one."""
    return sorted(parameters, key=lambda parameter: len(getattr(parameter, "ds_shape", parameter.shape)) < 2)


def allocate(dtypes: Dtypes, device: torch.device) -> None:
    """Give zeroed memory to parameters on the meta device."""
    for parameter, memory in _flat_memory(dtypes, device):
        _adopt(parameter, memory)


def pack(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move the weights that a model has already into the same layout."""
    for parameter, memory in _flat_memory(parameter_dtypes(model, dtype), device):
        parameter.data = memory.copy_(parameter.data)


def _flat_memory(dtypes: Dtypes, device: torch.device) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """The trained weights get a buffer of their own: ZeRO frees it, and no adapter comes between q, k and v."""
    for is_trained, dtype in product((False, True), dict.fromkeys(dtypes.values())):
        parameters = fusable_order(each for each in dtypes if (each.requires_grad, dtypes[each]) == (is_trained, dtype))
        sizes = [parameter.numel() for parameter in parameters]
        flat = torch.zeros(sum(sizes), device=device, dtype=dtype)
        for parameter, memory in zip(parameters, flat.split(sizes) if sizes else (), strict=True):
            yield parameter, memory.view(parameter.shape)


def allocate_partitioned(
    model: nn.Module, topology: Topology, dtypes: Dtypes, offload: Mapping[str, Any] | None = None
) -> None:
    """For ZeRO-3: one module at a time, children first, so that no rank ever holds more.

    `offload` is the `offload_param` block. The engine would not move the partitions of frozen weights itself.
    """
    place = {"remote_device": "cpu", "pin_memory": offload.get("pin_memory", True)} if offload else {}
    for module in reversed(list(model.modules())):
        empty = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
        for parameter in empty:
            _adopt(parameter, torch.zeros(parameter.shape, device=topology.device, dtype=dtypes[parameter]))
        if empty:
            dtype = empty[0].dtype  # each parameter keeps its own
            deepspeed.zero.Init(
                module, data_parallel_group=topology.dp_cp_pg, dtype=dtype, mem_efficient_linear=False, **place
            )


def _adopt(parameter: nn.Parameter, memory: Tensor) -> None:
    """In place, so that ties and placements survive."""
    replacement = nn.Parameter(memory.data, parameter.requires_grad)
    replacement.__dict__.update(parameter.__dict__)
    torch.utils.swap_tensors(parameter, replacement)


def is_partitioned(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def unpartition(model: nn.Module) -> None:
    """Give the model new, whole parameters on the host. Ties hold. All ranks must call it."""
    whole: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if hasattr(parameter, "ds_id") and parameter not in whole:
                with GatheredParameters(parameter):
                    whole[parameter] = nn.Parameter(parameter.data.to("cpu", copy=True), parameter.requires_grad)
            setattr(module, name, whole.get(parameter, parameter))
    F.linear = getattr(InsertPostInitMethodToModuleSubClasses, "linear_bk", F.linear)  # it leaves its own in place
