"""The bytes that an engine keeps on its device from step to step."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.optim import Optimizer

from ds_tp.comm.topology import Topology
from ds_tp.engine.experts import data_group_of


class StateBytes(NamedTuple):
    weights: int
    gradients: int
    optimizer: int  # its state, and the fp32 copies of the weights that it updates


def state_bytes(engine: DeepSpeedEngine, optimizer: Optimizer, topology: Topology) -> StateBytes:
    """Gradients come and go, so they are counted and not measured. So is a state that no step has made yet."""
    parameters, device = list(engine.module.parameters()), topology.device
    weights = _storages((getattr(parameter, "ds_tensor", parameter) for parameter in parameters), device)
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    if engine.zero_optimization_stage() == 3:  # it hands them to the optimizer only during a step
        masters = engine.optimizer.fp32_partitioned_groups_flat
    state = (value for own in optimizer.state.values() for value in own.values() if isinstance(value, Tensor))
    kept = _storages([*masters, *state], device)
    optimizer_bytes = sum(size for address, size in kept.items() if address not in weights)
    if not optimizer.state:
        moments = 2 if "betas" in optimizer.defaults else bool(optimizer.defaults.get("momentum"))
        optimizer_bytes += moments * sum(master.nbytes for master in masters if master.device.type == device.type)

    is_partitioned = engine.zero_optimization_stage() >= 2
    elements = sum(
        getattr(parameter, "ds_numel", parameter.numel())
        // (data_group_of(parameter, topology).size() if is_partitioned else 1)
        for parameter in parameters
        if parameter.requires_grad
    )
    model_dtype, accumulation_dtype = engine.get_data_types()
    # Stage 2 takes a 16-bit model's fp32 sums on the device, even with offload.
    can_offload = engine.zero_optimization_stage() == 3 or (is_partitioned and accumulation_dtype == model_dtype)
    is_on_host = can_offload and device.type != "cpu" and engine.zero_use_cpu_optimizer()
    gradients = 0 if is_on_host else elements * accumulation_dtype.itemsize
    return StateBytes(sum(weights.values()), gradients, optimizer_bytes)


def _storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, int]:
    """Sizes by address, so that views of one buffer count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == device.type)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
