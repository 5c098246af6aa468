"""Summing the gradient of a replicated weight that each tp rank applies to different tokens or heads.

During a pass, a view from `sum_gradients` stands in for each such weight. Backward then sums a bucket of them in one
all-reduce, before the gradients are accumulated and before ZeRO takes them.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.distributed import ProcessGroup

from ds_tp.models.state import Weights
from ds_tp.tensor_parallel.mappings import all_reduced, sum_gradients


class PartialGrad(NamedTuple):
    """A parameter whose gradient is the sum of one term from each of these tp ranks."""

    module: nn.Module
    name: str
    ranks: range

    @property
    def parameter(self) -> Any:
        return self.module._parameters[self.name]

    @property
    def key(self) -> tuple[nn.Module, str]:
        return self.module, self.name


def partial_grads_of(module: nn.Module, pg: ProcessGroup, but: Container[Any] = ()) -> list[PartialGrad]:
    """List the module's parameters, except those in `but`, as gradients to be summed over all ranks of `pg`."""
    return [
        PartialGrad(owner, name, range(pg.size()))
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter not in but
    ]


class PartialGrads:
    """A stage's partial gradients. One bucket takes all the vectors, and each layer has another for its matrices."""

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg = pg
        self._outside_layers: list[PartialGrad] = []
        self._vectors: dict[int, list[PartialGrad]] = {}  # by layer, those that the whole group sums
        self._others: dict[int, list[PartialGrad]] = {}

    def add_outside_layers(self, grads: Iterable[PartialGrad]) -> None:
        self._outside_layers += grads

    def add_layer(self, index: int, grads: Iterable[PartialGrad]) -> None:
        self._vectors[index], self._others[index] = [], []
        for grad in grads:
            is_vector = grad.parameter.ndim < 2 and len(grad.ranks) == self._pg.size()
            (self._vectors if is_vector else self._others)[index].append(grad)

    def bucket_for(self, layers: range) -> Weights:
        """Before a chunk runs: the stand-ins for its layers' vectors, and for the weights outside the layers."""
        vectors = (grad for index in layers for grad in self._vectors.get(index, ()))
        return self._summed([*self._outside_layers, *vectors])

    def outside_layers(self, bucket: Weights) -> Weights:
        return _select(bucket, self._outside_layers)

    def weights_in(self, index: int, bucket: Weights) -> Weights:
        """Before a layer runs: the stand-ins for all its weights."""
        return {**_select(bucket, self._vectors[index]), **self._summed(self._others[index])}

    def bucketed_parameters(self) -> list[nn.Parameter]:
        """The parameters that `bucket_for` reads."""
        return [grad.parameter for grads in (self._outside_layers, *self._vectors.values()) for grad in grads]

    def parameters_in(self, index: int) -> list[nn.Parameter]:
        return [grad.parameter for grad in (*self._vectors[index], *self._others[index])]

    def _summed(self, grads: list[PartialGrad]) -> Weights:
        by_ranks = defaultdict(list)
        for grad in grads:
            is_replaced = grad.name in vars(grad.module)  # by DPO's frozen reference
            if grad.parameter.requires_grad and len(grad.ranks) > 1 and not is_replaced:
                by_ranks[grad.ranks].append(grad)
        return {
            grad.key: view
            for ranks, alike in by_ranks.items()
            for grad, view in zip(
                alike, sum_gradients([each.parameter for each in alike], self._pg, ranks), strict=True
            )
        }


def _select(weights: Weights, grads: Iterable[PartialGrad]) -> Weights:
    return {grad.key: weights[grad.key] for grad in grads if grad.key in weights}


def sum_without_bucket(parameter: nn.Parameter, pg: ProcessGroup) -> None:
    """Sum a parameter's gradient in a hook. A plan needs this, as a script may use its weights outside any stage."""
    is_trained = parameter.requires_grad  # A frozen weight needs the hook too, in case it is unfrozen.
    parameter.requires_grad_().register_hook(partial(all_reduced, pg=pg))
    parameter.requires_grad_(is_trained)
