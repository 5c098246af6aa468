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
from ds_tp.kernels.matmul import LIES_APART

Dtypes = Mapping[nn.Parameter, torch.dtype]


def fusable_order(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Order the parameters so that q, k and v are adjacent in a flat buffer, as are gate and up.

    Each such set can then be multiplied as one matrix, and so can its adapters' factors.
    """

    def kind(parameter: nn.Parameter) -> tuple[bool, bool]:
        return len(getattr(parameter, "ds_shape", parameter.shape)) < 2, hasattr(parameter, LIES_APART)

    return sorted(parameters, key=kind)


def allocate(dtypes: Dtypes, device: torch.device) -> None:
    """Give zeroed memory to parameters on the meta device."""
    for parameter, memory in _flat_memory(dtypes, device):
        adopt(parameter, memory)


def pack(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move the weights of a model that already has values into the same flat buffers that `allocate` makes."""
    for parameter, memory in _flat_memory(parameter_dtypes(model, dtype), device):
        parameter.data = memory.copy_(parameter.data)


def _flat_memory(dtypes: Dtypes, device: torch.device) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yield each parameter with its place in a flat buffer.

    The trained weights get a separate buffer: ZeRO then frees it, and no adapter lies between q, k and v.
    """
    for is_trained, dtype in product((False, True), dict.fromkeys(dtypes.values())):
        parameters = fusable_order(each for each in dtypes if (each.requires_grad, dtypes[each]) == (is_trained, dtype))
        sizes = [parameter.numel() for parameter in parameters]
        flat = torch.zeros(sum(sizes), device=device, dtype=dtype)
        for parameter, memory in zip(parameters, flat.split(sizes) if sizes else (), strict=True):
            yield parameter, memory.view(parameter.shape)


def allocate_partitioned(
    model: nn.Module, topology: Topology, dtypes: Dtypes, offload: Mapping[str, Any] | None = None
) -> None:
    """Give parameters on the meta device ZeRO-3's partitions, one module at a time, so no rank holds more.

    `offload` is the `offload_param` block. The engine would not move the partitions of frozen weights itself.
    """
    place = {"remote_device": "cpu", "pin_memory": offload.get("pin_memory", True)} if offload else {}
    for module in reversed(list(model.modules())):
        empty = [parameter for parameter in module.parameters(recurse=False) if parameter.is_meta]
        for parameter in empty:
            adopt(parameter, torch.zeros(parameter.shape, device=topology.device, dtype=dtypes[parameter]))
        if empty:
            dtype = torch.float32  # it must be given one, but each parameter keeps its own
            deepspeed.zero.Init(
                module, data_parallel_group=topology.dp_cp_pg, dtype=dtype, mem_efficient_linear=False, **place
            )


def adopt(parameter: nn.Parameter, memory: Tensor) -> None:
    """Make `memory` the parameter's data, in place, so that ties and placements survive."""
    replacement = nn.Parameter(memory.data, parameter.requires_grad)
    replacement.__dict__.update(parameter.__dict__)
    torch.utils.swap_tensors(parameter, replacement)


def is_partitioned(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def unpartition(model: nn.Module) -> None:
    """Undo `deepspeed.zero.Init`, and give the model full parameters on the host. All ranks must call it.

    transformers loads a model under it once it has seen a ZeRO-3 config. That partitions the full weights over all
    ranks, but ZeRO must partition each rank's tp shard over dp x cp. Tied weights stay tied.
    """
    full: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if hasattr(parameter, "ds_id") and parameter not in full:
                with GatheredParameters(parameter):
                    full[parameter] = nn.Parameter(parameter.data.to("cpu", copy=True), parameter.requires_grad)
            setattr(module, name, full.get(parameter, parameter))
        # A class that was first imported under zero.Init has lost the wrapper of its `__init__` that sets this.
        if "_kernel_funcs" in vars(module):
            type(module)._kernel_funcs = module._kernel_funcs  # type: ignore[attr-defined]
    F.linear = getattr(InsertPostInitMethodToModuleSubClasses, "linear_bk", F.linear)  # zero.Init never restores it
