"""A hash of the code that a model runs, which may be edited without a new version."""

import ast
import hashlib
import importlib.util
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ds_tp.hf.patches import home_of, patches

_PROBED = ("hf", "models", "probe", "sharding", "tensor_parallel", "context_parallel", "expert_parallel", "kernels")
_NOT_FOLLOWED = {"ds_tp", "torch", "transformers", *sys.stdlib_module_names}


def code_hash(model: Any) -> str | None:
    """Hash our code, the files of the model's classes and of their patches, and everything that those import.

    Returns None if some of that code has no file, as in an interactive session.
    """
    classes, patched = {type(model.config), *map(type, model.modules())}, patches(model)
    functions = {function for functions in patched.values() for function in functions}
    files = _hash(frozenset({base for kind in classes for base in kind.__mro__} | functions))
    if files is None or not all(patched.values()):
        return None
    lines = {name: [(home_of(each), each.__code__.co_firstlineno) for each in found] for name, found in patched.items()}
    return hashlib.sha256(repr((files, sorted(lines.items()))).encode()).hexdigest()


@cache  # by the objects, so that a module that was reloaded is read again
def _hash(definitions: frozenset[Any]) -> str | None:
    files = {path for name in _PROBED for path in Path(__file__).parents[1].glob(f"{name}/**/*.py")}
    names = {each.__module__ if isinstance(each, type) else home_of(each) for each in definitions}
    for name in names:
        if _top(name) in {"torch", *sys.stdlib_module_names}:
            continue
        module = sys.modules.get(name)
        if not (file := Path(getattr(module, "__file__", None) or "")).is_file():
            return None
        _add(file, name, getattr(module, "__package__", None), set(map(_top, names)), files)
    digests = sorted(hashlib.sha256(path.name.encode() + path.read_bytes()).digest() for path in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _add(file: Path, name: str, package: str | None, homes: set[str], files: set[Path]) -> None:
    """Add a module's file and its imports. Installed packages are entered only if they are `homes` of the classes."""
    if file in files:
        return
    files.add(file)
    is_installed = any(map(file.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()]))
    if file.suffix != ".py" or _top(name) in _NOT_FOLLOWED or (is_installed and _top(name) not in homes):
        return
    for imported in _imports(file, package):
        for spec in () if _top(imported) in _NOT_FOLLOWED else _specs(imported):
            if spec.origin and Path(spec.origin).is_file():
                _add(Path(spec.origin), spec.name, spec.parent, homes, files)


def _imports(file: Path, package: str | None) -> Iterator[str]:
    """The dotted names that a file imports, inside functions too."""
    with suppress(SyntaxError):  # half edited; its bytes are in the hash
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """The import spec of each module along a dotted name, found without importing any."""
    top, *parts = name.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = importlib.util.find_spec(top)
        while spec:
            yield spec
            folders = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", folders) if parts and folders else None


def _top(name: str) -> str:
    return name.partition(".")[0]
