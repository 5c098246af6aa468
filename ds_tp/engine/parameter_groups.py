"""Splitting the optimizer's groups, so that each holds one kind of weight."""

import re
from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.optim import Optimizer

from ds_tp.engine.experts import ep_of, expert_group_name
from ds_tp.engine.tower import IS_TOWER
from ds_tp.errors import UserError
from ds_tp.models.stage import stage_of
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding

_KINDS = ("norm", "bias", "embedding")
_NORM_CLASS = re.compile("Norm(?![a-z])")
_NORM_NAME = re.compile(r"layernorm|rmsnorm|(^|[._])norm($|\.)")  # those that transformers' Trainer spares


def spared_parameters(model: nn.Module, kinds: Collection[str]) -> set[nn.Parameter]:
    """The parameters of these `kinds`, which get no weight decay."""
    if unknown := set(kinds).difference(_KINDS):
        raise UserError(f"no_decay takes a list of {', '.join(_KINDS)}, not {min(unknown)!r}.")
    spared = set()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_a = {
                "norm": _NORM_CLASS.search(type(module).__name__) or _NORM_NAME.search(name.lower()),
                "bias": "bias" in name.lower(),
                "embedding": isinstance(module, nn.Embedding | TensorParallelEmbedding),
            }
            if any(is_a[kind] for kind in kinds):
                spared.add(parameter)
    # The last pipeline stage holds a tied embedding as its head, and must decay it as the first does.
    if "embedding" in kinds and (stage := stage_of(model)) and stage.tied_weight is not None:
        spared.add(stage.tied_weight)
    return spared


def separate_groups(
    optimizer: Optimizer, spared: set[nn.Parameter], ep: int, tower: Collection[nn.Parameter] = ()
) -> None:
    """Give separate groups to the weights that have no weight decay, to experts, to a tower, and to fp32 weights."""

    def is_fp32(parameter: nn.Parameter) -> bool:
        return parameter.dtype == torch.float32

    _split_off(optimizer, lambda parameter: parameter in spared, weight_decay=0.0)
    _split_off(optimizer, ep_of, moe=True, name=expert_group_name(ep))
    _split_off(optimizer, set(tower).__contains__, **{IS_TOWER: True})
    _split_off(optimizer, is_fp32)  # ZeRO flattens each group into one buffer, which has one dtype
    optimizer.param_groups.sort(key=lambda group: any(map(is_fp32, group["params"])))  # the 16-bit groups go first


def _split_off(optimizer: Optimizer, is_chosen: Callable[[nn.Parameter], object], **settings: object) -> None:
    """Move each group's chosen weights into a new group, which differs from it only in these `settings`."""
    for group in list(optimizer.param_groups):
        chosen = list(filter(is_chosen, group["params"]))
        if chosen and len(chosen) == len(group["params"]):
            group.update(settings)
        elif chosen:
            group["params"] = [parameter for parameter in group["params"] if not is_chosen(parameter)]
            optimizer.add_param_group(group | settings | {"params": chosen})
