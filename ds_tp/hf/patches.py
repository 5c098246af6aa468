"""Finding code with which a script or a library has replaced transformers' own, in a class or in its module."""

import sys
from collections.abc import Iterator
from functools import partial, partialmethod
from types import FunctionType
from typing import Any

_UPSTREAM = {"torch", "transformers", "accelerate", "kernels", "huggingface_hub", *sys.stdlib_module_names}


def patches(model: Any) -> dict[str, list[Any]]:
    """The functions in the model's classes and their modules that were written elsewhere, by dotted name."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    found = {}
    for kind in classes:
        for name, value in vars(kind).items():
            if not name.startswith("__") and (_is_foreign(value, kind.__module__) or _is_borrowed(kind, name)):
                found[f"{kind.__module__}.{kind.__qualname__}.{name}"] = list(functions_in(value))
    for file in {kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}:
        for name, value in vars(sys.modules[file]).items():
            if _is_foreign(value, file):
                found[f"{file}.{name}"] = list(functions_in(value))
    return found


def is_upstream(function: object) -> bool:
    """Whether the function and its decorators all come from transformers or from the libraries that it builds on."""
    return all(map(is_written_upstream, functions_in(function)))


def is_written_upstream(function: FunctionType) -> bool:
    return home_of(function).partition(".")[0] in _UPSTREAM


def functions_in(value: Any) -> Iterator[FunctionType]:
    """A function and all that it wraps, the outermost first."""
    if isinstance(value, FunctionType):
        yield value
    if isinstance(value, partial | partialmethod):
        yield from functions_in(value.func)
    elif isinstance(value, FunctionType | staticmethod | classmethod) and hasattr(value, "__wrapped__"):
        yield from functions_in(value.__wrapped__)


def home_of(function: FunctionType) -> str:
    """The module in which a function was written. `functools.wraps` makes `__module__` name another one."""
    return function.__globals__.get("__name__", "")


def _is_foreign(value: object, file: str) -> bool:
    return any(home_of(each) != file and not is_written_upstream(each) for each in functions_in(value))


def _is_borrowed(kind: type, name: str) -> bool:
    """Whether a transformers class has been given another class's `forward`, or one that is not a function."""
    if name != "forward" or not kind.__module__.startswith("transformers."):
        return False
    names = [function.__code__.co_qualname for function in functions_in(vars(kind)[name])]
    return f"{kind.__qualname__}.forward" not in names
