"""The trainer's optimizer, split in two: it keeps its settings, and a copy inside the engine takes its parameters.

The schedule, the callbacks and the trainer's checkpoint then see the same groups in every layout, though DeepSpeed
flattens, splits and adds to those of the copy.
"""

from collections import defaultdict
from collections.abc import Mapping
from copy import copy

from torch import nn, optim
from torch.optim import Optimizer

from ds_tp.errors import UserError

_ELEMENTWISE = (optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop)
_ORIGIN = "ds_tp_group"


def check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    if type(optimizer) not in _ELEMENTWISE:
        raise UserError(
            f"The optimizer is {type(optimizer).__name__}, and one with statistics over a whole tensor changes when "
            f"that is sharded. Use torch's {', '.join(kind.__name__ for kind in _ELEMENTWISE)}."
        )
    if any(optimizer.state.values()):
        raise UserError("The optimizer has taken steps already, and its state is not sharded. Pass a new one.")
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if left_out := [name for name, each in model.named_parameters() if each.requires_grad and each not in given]:
        raise UserError(f"The optimizer lacks {left_out[0]}. Add it, or set its requires_grad to False.")
    if any(each.requires_grad for each in given - set(model.parameters())):
        raise UserError("The optimizer has a parameter that is not the model's, and would not be trained. Remove it.")


def hand_over(
    optimizer: Optimizer, successors: Mapping[nn.Parameter, nn.Parameter], trained: list[nn.Parameter]
) -> Optimizer:
    """Return the engine's copy of the optimizer, with its parameters in the order of `trained` and no empty group.

    `successors` maps each original parameter to the sharded model's. They differ for an adapter, which gets new ones.
    """
    inner = copy(optimizer)
    inner.state, inner.param_groups = defaultdict(dict), []
    for number, group in enumerate(optimizer.param_groups):
        members, group["params"] = set(map(successors.get, group["params"])), []
        group.pop("param_names", None)
        if parameters := [parameter for parameter in trained if parameter in members]:
            inner.add_param_group(group | {"params": parameters, _ORIGIN: number})
    return inner


def copy_settings(optimizer: Optimizer, inner: Optimizer) -> None:
    """Copy each group's current settings, such as its rate, to the engine's optimizer."""
    for group in inner.param_groups:
        settings = optimizer.param_groups[group[_ORIGIN]]
        group.update({name: settings[name] for name in inner.defaults if name in settings})
