"""A model's own random initialisation, drawn by parameter name, so that every layout gets the same model.

The model is built once with its matrices on the meta device, which shows how it fills each. Most are plain normal, and
any box of those is drawn separately. The others are made in full, one at a time, by the model's `_init_weights`.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from ds_tp.errors import UserError
from ds_tp.hf.empty import partial_model
from ds_tp.hf.fields import HfConfig
from ds_tp.sharding.placement import Box
from ds_tp.sharding.random import derive_seed, normal_box, seeded

_aten = torch.ops.aten


@dataclass
class _Normal:
    mean: float = 0.0
    std: float = 1.0
    zeroed: list[range] = field(default_factory=list)  # runs of elements, such as the padding token's row


class _NormalFills(TorchDispatchMode):
    """Finds the meta tensors that are last filled by `normal_`, and at most zeroed in part after that."""

    def __init__(self) -> None:
        super().__init__()
        self.fills: dict[torch.UntypedStorage, _Normal] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = (kwargs or {}).get("out", args[0] if args else None)
        if func._schema.is_mutable and isinstance(target, Tensor) and target.device.type == "meta":
            storage, start = target.untyped_storage(), int(target.storage_offset())
            if func is _aten.normal_.default and target.nbytes == storage.nbytes():
                self.fills[storage] = _Normal(*args[1:])
            elif func is _aten.zero_.default and target.is_contiguous() and storage in self.fills:
                self.fills[storage].zeroed.append(range(start, start + target.numel()))
            else:
                self.fills.pop(storage, None)
        return func(*args, **(kwargs or {}))


class _SkippedFills(TorchFunctionMode):
    """Detects `trunc_normal_` and `orthogonal_`, which skip a meta tensor, by the fact that they read `is_meta`."""

    def __init__(self, trace: _NormalFills) -> None:
        super().__init__()
        self._fills = trace.fills

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.is_meta:
            self._fills.pop(args[0].untyped_storage(), None)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Traced:
    model: Any
    owners: dict[str, str]  # for each name of a tensor, the name under which it is initialised
    values: dict[str, Tensor]  # of vectors and buffers
    normals: dict[str, _Normal]


class RandomWeights:
    def __init__(self, hf_config: HfConfig, seed: int) -> None:
        self._hf_config, self._seed = hf_config, seed
        self._made: dict[str, Tensor] = {}  # the last full matrix, since a rank reads it in several boxes

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        traced = self._traced
        if name not in traced.owners:
            raise UserError(f"A {self._hf_config.model_type} model has no tensor {name}.")
        name = traced.owners[name]
        if name in traced.values:
            return box.of(traced.values[name]).clone()
        if normal := traced.normals.get(name):
            return _draw(normal, derive_seed(self._seed, name), shape, box)
        if name not in self._made:
            self._made.clear()
            self._made[name] = _initialised(traced.model, name, derive_seed(self._seed, name))
        return box.of(self._made[name]).clone()

    @cached_property
    def _traced(self) -> _Traced:
        with _NormalFills() as trace, _SkippedFills(trace):
            model = partial_model(self._hf_config, derive_seed(self._seed), is_kept=lambda weight: weight.ndim < 2)
        tensors, tied = model.state_dict(), model.all_tied_weights_keys
        fills = {name: trace.fills.get(tensor.untyped_storage()) for name, tensor in tensors.items()}
        return _Traced(
            model,
            owners={name: tied.get(name, name) for name in tensors},
            values={name: tensor.contiguous().clone() for name, tensor in tensors.items() if not tensor.is_meta},
            normals={name: fill for name, fill in fills.items() if fill},
        )


def _draw(normal: _Normal, seed: int, shape: tuple[int, ...], box: Box) -> Tensor:
    values = normal_box(seed, shape, box).mul_(normal.std).add_(normal.mean)
    for part in (part for elements in normal.zeroed for part in Box.full(shape).cut(elements)):
        if (shared := part.intersect(box)).size:
            values[shared.within(box)] = 0
    return values


@torch.no_grad()
def _initialised(model: Any, name: str, seed: int) -> Tensor:
    """Initialise one matrix as its module and then each enclosing module would. Siblings may depend on each other."""
    path = name.split(".")[:-1]
    lineage = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    module = lineage[0]
    empty = {key: weight for key, weight in module.named_parameters(recurse=False) if weight.is_meta}
    with seeded(seed), torch.device("cpu"):
        for key, weight in empty.items():
            setattr(module, key, nn.Parameter(torch.full(weight.shape, math.nan)))
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        for depth, outer in enumerate(lineage):
            next(part for part in lineage[depth:] if isinstance(part, PreTrainedModel))._init_weights(outer)
    values = model.get_parameter(name).detach()
    for key, weight in empty.items():
        setattr(module, key, weight)
    if values.isnan().any():
        raise UserError(
            f"{type(model).__name__}._init_weights does not fill {name}, so model.init=random cannot be used."
        )
    return values.contiguous()
