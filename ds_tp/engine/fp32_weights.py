"""The weights that stay in fp32 in a 16-bit model. DeepSpeed alone keeps them so only at ZeRO stage 3."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import nn
from torch.optim import Optimizer

from ds_tp.comm.control import on_every_rank
from ds_tp.engine.allocate import Dtypes
from ds_tp.engine.replacing import replacing
from ds_tp.hf.empty import parameter_dtypes


def engine_dtypes(model: nn.Module, dtype: torch.dtype, zero: Mapping[str, Any], pp: int) -> Dtypes:
    """Each parameter's dtype in the engine. All ranks must call it.

    In two cases every trained weight has 16 bits, and fp32 only in the optimizer. `offload_param` keeps them all in one
    buffer. And ZeRO takes the run's dtype from a trained weight, so there must be one that has it.
    """
    dtypes = parameter_dtypes(model, dtype)
    trained = [parameter for parameter in dtypes if parameter.requires_grad]
    found = {dtypes[parameter] for parameter in trained}
    if pp > 1:
        found = found.union(*on_every_rank("Building the engine", lambda: found))
    if dtype not in found or (zero["stage"] == 3 and "offload_param" in zero):
        dtypes |= dict.fromkeys(trained, dtype)
    return dtypes


def without_casting() -> AbstractContextManager[None]:
    """The engine would give every parameter the 16-bit dtype, frozen ones too."""
    return replacing(DeepSpeedEngine, "_cast_module_mixed_precision", lambda *_, **__: None)


def separate_fp32(optimizer: Optimizer) -> None:
    """ZeRO flattens each group into one buffer, so fp32 weights get groups of their own, after the 16-bit ones."""
    for group in list(optimizer.param_groups):
        in_fp32 = list(filter(_is_fp32, group["params"]))
        if 0 < len(in_fp32) < len(group["params"]):
            group["params"] = [parameter for parameter in group["params"] if not _is_fp32(parameter)]
            optimizer.add_param_group(group | {"params": in_fp32})
    optimizer.param_groups.sort(key=lambda group: any(map(_is_fp32, group["params"])))


def _is_fp32(parameter: nn.Parameter) -> bool:
    return parameter.dtype == torch.float32
