"""Running a small pure function either compiled or as plain torch code.

Only such functions are compiled, never a layer. So the compiler meets no collective, no hook and no autograd, and each
backward pass is a separate function.
"""

from collections.abc import Callable, Hashable
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ds_tp.kernels.choice import COMPILE_OPTIONS, compiles

Result = TypeVar("Result")


def compiled(formula: Callable[..., Result]) -> Callable[..., Result]:
    """Make `formula` one fused kernel, compiled on first use for each set of widths, dtypes and constants.

    The first dimension of its tensors is the tokens, and may have any length.
    """

    @cache
    def kernel(_signature: Hashable) -> Callable[..., Result]:
        # torch compiles one code object at most eight times, and then runs it uncompiled. So each gets a copy.
        code = formula.__code__.replace()
        twin = FunctionType(code, formula.__globals__, formula.__name__, formula.__defaults__, formula.__closure__)
        # All other sizes are constants to the kernel, which lets it load whole vectors.
        return torch.compile(twin, dynamic=False, options=COMPILE_OPTIONS)

    def run(*arguments: Any) -> Result:
        signature = tuple((each.shape[1:], each.dtype) if isinstance(each, Tensor) else each for each in arguments)
        return kernel(signature)(*(_any_length(each) if isinstance(each, Tensor) else each for each in arguments))

    return run


def maybe_compiled(formula: Callable[..., Result], plain: Callable[..., Result] | None = None) -> Callable[..., Result]:
    """Run `formula` compiled where the first argument's device compiles. Elsewhere run `plain`, or else `formula`."""
    fast, slow = compiled(formula), plain or formula
    return lambda first, *others: (fast if compiles(first.device) else slow)(first, *others)


def precise(tensor: Tensor) -> Tensor:
    """Convert to fp32, unless the tensor is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _any_length(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()  # or the compiler would tell parameters, views and trained tensors apart
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
