"""Which form of a recurrence runs: the kernels of a package such as fla, or torch code.

For the mixers that we shard, `kernels/choice.py` decides. The others, generation and the references run transformers'
code. transformers chooses between the forms as it imports a model's file, and offers no switch. So to run its torch
code, we put that in the place of the function that chooses.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ds_tp.kernels.choice import fla_fault, runs_fla
from ds_tp.models.patching import wrap_forward
from ds_tp.models.spec import find_layers
from ds_tp.models.stage import stage_of

_INSTALL_COMMANDS = {"fla": "pip install fla-core", "mamba_ssm": "pip install mamba-ssm"}


class _Dispatcher(NamedTuple):
    """A function of a model's file that calls `package` if it is installed, and `torch_function` if not."""

    namespace: dict[str, Any]
    name: str
    torch_function: Callable[..., Any]
    package: str
    is_installed: bool


def torch_form(model: nn.Module) -> AbstractContextManager[None]:
    """In this block, all models of the same classes run their recurrences and convolutions as torch code."""
    return _bypassing(_dispatchers(model))


def avoid_unusable_kernels(model: nn.Module, device: torch.device) -> None:
    """From now on, this model runs torch code where an installed package would fail or be wrong on `device`."""
    if unusable := [each for each in _dispatchers(model) if each.is_installed and _obstacle(each.package, device)]:
        if device.type == "cuda":  # only `ds-tp train` has a banner
            warnings.warn(f"This model's recurrence runs as {_describe_original(model, device)}.", stacklevel=1)
        for layer in find_layers(model):
            wrap_forward(layer, partial(_call_bypassing, unusable))


def describe_recurrence(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    """Say which form runs, for the banner. The result is empty if the model has no recurrence with several forms."""
    stage = stage_of(model)
    blocks = stage.spec.all_blocks if stage and stage.spec.findings.sharding else []
    if not any(getattr(block, "scans", None) and not block.runs_by_document for block in blocks):
        return _describe_original(model, device)
    if runs_fla(device, dtype):
        return "fla's kernels"
    obstacle = _obstacle("fla", device) or (dtype.itemsize > 2 and "fla's kernels are not exact in fp32")
    return f"ds_tp's torch form: {obstacle or 'for the much faster kernels, ' + _INSTALL_COMMANDS['fla']}"


def _describe_original(model: nn.Module, device: torch.device) -> str:
    dispatchers = _dispatchers(model)
    packages = sorted({each.package for each in dispatchers} & _INSTALL_COMMANDS.keys())
    installed = {each.package for each in dispatchers if each.is_installed}
    return "; ".join(_describe(package, package in installed, device) for package in packages)


def _describe(package: str, is_installed: bool, device: torch.device) -> str:
    if obstacle := _obstacle(package, device):
        return f"transformers' torch loop: {obstacle}"
    if is_installed:
        return f"{package}'s kernels"
    return f"transformers' torch loop, which is much slower than {package}'s kernels: {_INSTALL_COMMANDS[package]}"


def _obstacle(package: str, device: torch.device) -> str | None:
    """Why the package's kernels must not run on this device, whether they are installed or not."""
    if device.type != "cuda":
        return f"{package}'s kernels need a GPU"
    return fla_fault(device) if package == "fla" else None


def _dispatchers(model: nn.Module) -> list[_Dispatcher]:
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return [each for file in sorted({kind.__module__ for kind in classes}) for each in _dispatchers_in(file)]


@cache
def _dispatchers_in(file: str) -> list[_Dispatcher]:
    found, namespace = [], vars(sys.modules[file]) if file in sys.modules else {}
    for name, value in list(namespace.items()):
        if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
            value = _closure(type(value).forward, "func").get("func")  # `kernels` wraps a function in a module
        if closure := _closure(value, "is_new_implementation"):
            chosen = closure["torch_function"], closure["package"], closure["is_new_implementation"]
            found.append(_Dispatcher(namespace, name, *chosen))
    return found


def _closure(function: object, having: str) -> Mapping[str, Any]:
    """The variables that a function closes over, if `having` is among them."""
    if inspect.isfunction(function) and having in function.__code__.co_freevars:
        return inspect.getclosurevars(function).nonlocals
    return {}


@contextmanager
def _bypassing(dispatchers: Sequence[_Dispatcher]) -> Iterator[None]:
    before = [each.namespace[each.name] for each in dispatchers]
    for each in dispatchers:
        each.namespace[each.name] = each.torch_function
    try:
        yield
    finally:
        for each, function in zip(dispatchers, before, strict=True):
            each.namespace[each.name] = function


def _call_bypassing(dispatchers: Sequence[_Dispatcher], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _bypassing(dispatchers):
        return forward(*args, **kwargs)
