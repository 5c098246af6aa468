"""Code that a script has attached to a model. Sharding would bypass it, or show it only a part of each tensor."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ds_tp.errors import UserError

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TESTED_LIBRARIES = ("deepspeed", "ds_tp", "peft", "transformers", "trl")


def module_hooks(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[str]:
    """Describes each of the script's hooks on these modules."""
    for name, module in modules:
        if _are_foreign(getattr(module, kind) for kind in _MODULE_HOOKS):
            yield f"{name} has a hook"


def parameter_hooks(parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[str]:
    for name, parameter in parameters:
        if _are_foreign(getattr(parameter, kind) for kind in PARAMETER_HOOKS):
            yield f"{name} has a hook on its gradient"


def global_hooks() -> Iterator[str]:
    if _are_foreign(getattr(nn.modules.module, f"_global{kind}") for kind in _MODULE_HOOKS):
        yield "a hook is registered for all modules"


def replaced_forwards(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[str]:
    for name, module in modules:
        is_of_class = getattr(module.forward, "__func__", None) is type(module).forward
        if not is_of_class and _library_of(module.forward) not in _TESTED_LIBRARIES:
            yield f"the forward of {name or 'the model'} was replaced"


def refuse_attached(*descriptions: Iterable[str]) -> None:
    if found := next((each for group in descriptions for each in group), None):
        raise UserError(
            f"A parallel model cannot run code that is attached to it: {found}. Its blocks are fused and sharded, so "
            "the code would be skipped, or see only a part of each tensor. Remove it. To change what a block computes, "
            "give the model a class of your own that builds that block."
        )


def drop_training_hooks(module: nn.Module) -> None:
    """Give the module new tables of forward hooks, without DeepSpeed's and ours. The old tables stay as they are."""
    for kind in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(module, kind).items()
        vars(module)[kind] = OrderedDict(each for each in hooks if _library_of(each[1]) not in ("deepspeed", "ds_tp"))


def _are_foreign(registries: Iterable[dict[int, Any] | None]) -> bool:
    return any(_library_of(hook) not in _TESTED_LIBRARIES for each in registries if each for hook in each.values())


def _library_of(code: Any) -> str:
    """The top-level package in which a callable was written. torch's wrappers do not count."""
    if isinstance(code, partial | MethodType):
        return _library_of(code.func if isinstance(code, partial) else code.__func__)
    # functools.wraps copies `__module__`, but not the globals.
    library = getattr(code, "__globals__", {}).get("__name__", type(code).__module__).partition(".")[0]
    return _library_of(code.__wrapped__) if library == "torch" and hasattr(code, "__wrapped__") else library
