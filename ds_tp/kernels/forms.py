"""Small pure functions in their two forms.

Only such functions are compiled, never a layer: so the compiler meets no collective, no hook and no autograd,
and each backward pass is a function of its own.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ds_tp.kernels.choice import compiles

Result = TypeVar("Result")


def compiled(formula: Callable[..., Result]) -> Callable[..., Result]:
    """`formula` as one fused kernel, compiled on first use. The first dimension of its tensors is the tokens."""
    # All other sizes are constants to the kernel, which lets it load whole vectors. It must not choose
    # its order of summing by timing: ranks that hold copies of a weight would round differently, and drift apart.
    kernel = cache(lambda: torch.compile(formula, dynamic=False, options={"deterministic": True}))

    def run(*arguments: Any) -> Result:
        return kernel()(*(_any_length(value) if isinstance(value, Tensor) else value for value in arguments))

    return run


def either(plain: Callable[..., Result], formula: Callable[..., Result]) -> Callable[..., Result]:
    """The compiled `formula` where the first argument's device compiles, and `plain` elsewhere."""
    fast = compiled(formula)
    return lambda first, *others: (fast if compiles(first.device) else plain)(first, *others)


def precise(tensor: Tensor) -> Tensor:
    """In fp32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _any_length(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()  # or the compiler would tell parameters, views and trained tensors apart
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
