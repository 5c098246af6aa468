"""What a block is given when it is sharded, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ds_tp.models.patching import Wrapper
from ds_tp.sharding.placement import Placement, placement_of
from ds_tp.tensor_parallel.group import TensorParallel


class PartialGrad(NamedTuple):
    """A parameter of whose gradient each of these tp ranks computes one term."""

    module: nn.Module
    name: str
    ranks: range


def summed(tp: TensorParallel, module: nn.Module, skipped: set[nn.Parameter]) -> list[PartialGrad]:
    """Every parameter of the module, but those `skipped`."""
    return [
        PartialGrad(owner, name, range(tp.pg.size()))
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter not in skipped
    ]


@dataclass(frozen=True)
class BlockContext:
    """The ranks over which a block is sharded, and what it is run for."""

    tp: TensorParallel
    ep_pg: Any = None  # if the model has experts that can be sharded
    observe_choices: Callable[[nn.Module, Tensor], None] = lambda *_: None  # of each experts module's tokens
    recomputes_experts: bool = False
    is_generating: bool = False  # then transformers' attention and cache run, and each row is one document


class Applied(NamedTuple):
    """What a sharded block needs of the code around it."""

    wrappers: Sequence[Wrapper] = ()  # for its `forward`, the innermost first
    partial_grads: Sequence[PartialGrad] = ()  # to be summed over tp
    delayed_wgrads: Sequence[Tensor] = ()  # the weights whose wgrad should wait for the next collective


def place(parameter: nn.Parameter, placement: Placement) -> None:
    """Cut a parameter down to this rank's part. It stays the same object, so ties hold."""
    if placement_of(parameter) is None:
        parameter.data, parameter.grad = placement.take(parameter.data), None
        placement.tag(parameter)
    elif placement_of(parameter) != placement:
        raise ValueError("a weight is shared by two layers that split it in different ways")


def sequence_dim(hidden_states: Tensor) -> int:
    """Some layers flatten their one row away."""
    return int(hidden_states.ndim > 2)
