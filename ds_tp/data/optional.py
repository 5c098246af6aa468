"""The libraries that only some sources need."""

import importlib
from types import ModuleType

from ds_tp.data.sources.paths import Source
from ds_tp.errors import UserError


def import_extra(module: str, source: Source) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"Reading {source} needs {module}. In a clone of ds_tp, run: pip install '.[datasets]'"
        ) from error
