"""An adapter, as a child of the module whose weight it adapts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.models.blocks.split import is_transposed
from ds_tp.models.lora.projection import project_down
from ds_tp.models.lora.record import ROWS, SUFFIX, Target
from ds_tp.models.patching import override_attrs, wrap_forward


class Adapter(nn.Module):
    def __init__(self, target: Target, A: Tensor, B: Tensor) -> None:
        super().__init__()
        self.target, self.is_enabled = target, True
        self.A, self.B = (nn.Parameter(each.detach().contiguous(), each.requires_grad) for each in (A, B))
        self.dropout = nn.Dropout(target.dropout)

    def forward(self, features: Tensor | None = None) -> Tensor:
        """Compute what the adapter adds to a linear layer's output, or without `features` to its weight."""
        if features is None:
            return self.target.delta(self.A, self.B)
        if self.dropout.training and self.dropout.p:  # torch's would keep the mask, and a copy of the features
            return F.linear(project_down(features, [self])[0], self.B)
        return F.linear(F.linear(features.to(self.A.dtype), self.A) * self.target.scale, self.B)


def adapter_of(module: nn.Module, weight: str = "weight") -> Adapter | None:
    return getattr(module, weight + SUFFIX, None)


def enabled_adapter(module: nn.Module, weight: str = "weight") -> Adapter | None:
    adapter = adapter_of(module, weight)
    return adapter if adapter is not None and adapter.is_enabled else None


def attach(model: nn.Module, adapters: Mapping[str, Adapter]) -> None:
    """Add the adapters to their modules, which then compute as under peft. A split block fuses them later."""
    for name, adapter in adapters.items():
        path, _, weight = name.rpartition(".")
        host = model.get_submodule(path)
        host.add_module(weight + SUFFIX, adapter.train(host.training))
        is_plain = type(host) is nn.Linear or is_transposed(host) or adapter.target.dropout
        wrap_forward(host, partial(_beside, host) if is_plain else partial(_merged, host, weight))


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapter) and module.is_enabled]
    for adapter in adapters:
        adapter.is_enabled = False
    try:
        with override_attrs({(module, ROWS): None for module in model.modules() if hasattr(module, ROWS)}):
            yield
    finally:
        for adapter in adapters:
            adapter.is_enabled = True


def is_disabled(model: nn.Module) -> bool:
    return any(isinstance(module, Adapter) and not module.is_enabled for module in model.modules())


def _beside(host: nn.Module, forward: Callable[..., Tensor], features: Tensor) -> Tensor:
    """Add the adapter's output to the layer's."""
    output, adapter = forward(features), enabled_adapter(host)
    return output if adapter is None else output + adapter(features).to(output.dtype)


def _merged(host: nn.Module, weight: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a module with the adapter merged into its weight, for modules that are not plain linear layers."""
    base, adapter = getattr(host, weight), enabled_adapter(host, weight)
    with override_attrs({} if adapter is None else {(host, weight): base + adapter().to(base.dtype)}):
        return forward(*args, **kwargs)
