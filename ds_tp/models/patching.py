"""The ways in which we change a model's modules from outside, and tell which code they run.

Each leaves the model's class and the names of its parameters as they are. Printing a model shows what was done to it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.hf.patches import functions_in, is_upstream, is_written_upstream

Wrapper = Callable[..., Any]
"""A function that takes the `forward` that it wraps, the hidden states, and the call's other arguments."""

_APPLIED = "ds_tp_wrappers"


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Make the module run `wrapper(forward, hidden_states, ...)`, also when it gets its hidden states by keyword."""
    inner = module.forward
    first = first_argument(module)

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *(args or [kwargs.pop(first)]), **kwargs)

    module.forward = forward
    _show(module, _name_of(wrapper))


def replace_forward(module: nn.Module, forward: Callable[..., Any], name: str | None = None) -> None:
    """Make the module run `forward` in place of the original."""
    module.forward = forward
    vars(module).pop(_APPLIED, None)
    _show(module, name or _name_of(forward))


def restore_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Put back what `vars(module)` held as its `forward`. With None, the module runs its class's."""
    vars(module).pop("forward", None)
    if forward:
        module.forward = forward


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """After the block, each of the model's modules has the attributes and buffers that it had before."""
    before = {module: dict(vars(module)) for module in model.modules()}
    for module in before:
        vars(module)["_buffers"] = dict(module._buffers)
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "func", function).__name__.lstrip("_")


def _show(module: nn.Module, name: str) -> None:
    vars(module)[_APPLIED] = *vars(module).get(_APPLIED, ()), name
    vars(module)["extra_repr"] = MethodType(_extra_repr, module)


def _extra_repr(module: nn.Module) -> str:
    applied = f"runs={' > '.join(reversed(vars(module)[_APPLIED]))}"  # the outermost first
    return ", ".join(filter(None, [type(module).extra_repr(module), applied]))


@contextmanager
def override_attrs(attributes: Mapping[tuple[nn.Module, str], Any]) -> Iterator[None]:
    """Replace parameters or methods for the module's code alone. torch and DeepSpeed still see the originals."""
    hidden = {(module, name): module.__dict__[name] for module, name in attributes if name in module.__dict__}
    for (module, name), value in attributes.items():
        module.__dict__[name] = value
    try:
        yield
    finally:
        for module, name in attributes:
            del module.__dict__[name]
        for (module, name), value in hidden.items():
            module.__dict__[name] = value


def without_hooks(module: nn.Module) -> AbstractContextManager[None]:
    """Call the module's parts with no hooks, as often as need be.

    ZeRO-3's hooks expect the same calls on all ranks. A split block needs none, since its layer gathers its weights.
    """
    parts = (part for part in module.modules() if part is not module)
    return override_attrs({(part, "_call_impl"): part.forward for part in parts})


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # training may follow
        return torch.full((), torch.nan, dtype=dtype, device=device)


def placeholder(like: Tensor, *shape: int) -> Tensor:
    """An input of which a module may use only the shape. It holds NaN, so the probe notices any other use."""
    return _nan(like.dtype, like.device).expand(shape)


def undecorated_forward(module: nn.Module) -> Any:
    """The function behind the `forward` of the module's class, or None if its decorators cannot be left out.

    transformers' own can: they only rename deprecated arguments, or choose a hub kernel.
    """
    functions = [*functions_in(type(module).forward)]
    return functions[-1] if functions and all(map(is_written_upstream, functions[:-1])) else None


def with_globals(method: Any, module: nn.Module, **names: Any) -> Callable[..., Any]:
    """A copy of a method of `module`, in which some global names have other values."""
    twin = FunctionType(
        method.__code__, method.__globals__ | names, method.__name__, method.__defaults__, method.__closure__
    )
    twin.__kwdefaults__ = method.__kwdefaults__
    return MethodType(twin, module)


def has_code_of(module: nn.Module, *kinds: type) -> bool:
    """Whether the module has the same code as one of these classes. transformers copies code under new names."""
    code = list(map(instructions_of, _methods(type(module))))
    alike = (kind for kind in kinds if list(map(instructions_of, _methods(kind))) == code)
    return any(all(map(is_upstream, _methods(kind))) for kind in alike)  # a patched class proves nothing


def _methods(kind: type) -> list[object]:
    return [getattr(kind, name, None) for name in ("forward", "_norm")]


def first_argument(module: nn.Module) -> str:
    return next(iter(inspect.signature(module.forward).parameters))


def hidden_of(output: Any) -> Tensor:
    """The hidden states in the output of a block or a layer, which returns them alone or first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def sequence_dim(hidden_states: Tensor) -> int:
    """The dimension of the tokens: 1, or 0 in a layer that flattens its one row away."""
    return int(hidden_states.ndim > 2)


def with_hidden(output: Any, hidden_states: Tensor) -> Any:
    return hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])


def mapped(value: Any, kind: type, function: Callable[..., Any]) -> Any:
    """Apply `function` to each instance of `kind` in nested tuples, lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    return type(value)(mapped(item, kind, function) for item in value) if type(value) in (tuple, list) else value


def instructions_of(function: object) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts[1:])  # the first constant is the docstring
