"""Gathering ZeRO-3's partitions for generation.

DeepSpeed's hooks would gather every weight for every token, and would record those passes in the trace by which it
prefetches. So we read the partitions ourselves, and change none of its state.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from ds_tp.comm import collectives
from ds_tp.comm.control import on_every_rank
from ds_tp.comm.host import available_host_bytes
from ds_tp.environment import ranks_on_node
from ds_tp.models.patching import wrap_forward
from ds_tp.models.stage import Stage

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for the cache and the prompt's activations


@contextmanager
def gathered_weights(stage: Stage) -> Iterator[bool]:
    """Gather as many layers as fit for the whole block, and any others for each pass. Yields whether there are such.

    All ranks must enter it, within `generating`. Below ZeRO-3 it does nothing.
    """
    if not stage.is_zero_3:
        yield False
        return
    layers, device = stage.spec.layers, stage.topology.device
    in_layers = set(layers.parameters())
    outside = [parameter for parameter in stage.model.parameters() if parameter not in in_layers]
    room = _SHARE_OF_FREE_MEMORY * free_bytes(device) - _full_bytes(outside)
    fitting = sum(total <= room for total in accumulate(_full_bytes(layer.parameters()) for layer in layers))
    kept = min(on_every_rank("Generating", lambda: fitting))
    for layer in layers[kept:]:
        wrap_forward(layer, partial(_gathering, list(layer.parameters()), device))
    with _gathered([*outside, *layers[:kept].parameters()], device):
        yield kept < len(layers)


def free_bytes(device: torch.device) -> int:
    """The memory that this rank can still take on its device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return available_host_bytes() // ranks_on_node()


def _full_bytes(parameters: Iterable[Any]) -> int:
    return sum(parameter.ds_numel * parameter.itemsize for parameter in parameters)


@contextmanager
def _gathered(parameters: list[Any], device: torch.device) -> Iterator[None]:
    before = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            partition = parameter.ds_tensor.to(device, non_blocking=True)
            padded = collectives.all_gather(partition, parameter.ds_process_group)()
            parameter.data = padded[: parameter.ds_numel].view(parameter.ds_shape)
        yield
    finally:
        for parameter, data in zip(parameters, before, strict=True):
            parameter.data = data


def _gathering(
    parameters: list[nn.Parameter], device: torch.device, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _gathered(parameters, device):
        return forward(*args, **kwargs)
