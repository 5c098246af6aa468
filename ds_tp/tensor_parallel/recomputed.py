"""Activations that are cheaper to compute again in backward than to keep."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_RECIPE = "ds_tp_recipe"


class Recomputed(NamedTuple):
    """`function(*inputs)`, not yet computed. A layer that is given one keeps the inputs, and not the result.

    The function works token by token on `inputs[0]`; the other inputs are weights.
    """

    function: Callable[..., Tensor] | None
    inputs: tuple[Tensor, ...]

    def compute(self) -> Tensor:
        return self.function(*self.inputs) if self.function else self.inputs[0]

    def recompute(self) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor | None]]]:
        """Compute the result again. Also returns the function from its gradient to the inputs' gradients.

        That gives None for a frozen weight.
        """
        if self.function is None:
            return self.inputs[0], lambda grad: (grad,)
        leaves = [each.detach().requires_grad_(at == 0 or each.requires_grad) for at, each in enumerate(self.inputs)]
        with torch.enable_grad():
            result = self.function(*leaves)

        def to_inputs(grad: Tensor) -> list[Tensor | None]:
            grads = iter(torch.autograd.grad(result, [leaf for leaf in leaves if leaf.requires_grad], grad))
            return [next(grads) if leaf.requires_grad else None for leaf in leaves]

        return result.detach(), to_inputs

    def value(self) -> Tensor:
        """Compute the result as a differentiable tensor, whose graph saves only the inputs."""
        return _Recompute.apply(self.function, *self.inputs) if self.function else self.inputs[0]

    def labelled_value(self) -> Tensor:
        """Compute the result, and label it so that `recipe_of` can recover this `Recomputed` from it.

        Autograd records the function as it is, so it should be one that saves only its inputs.
        """
        value = self.compute()
        if value.requires_grad:  # On the storage, since ZeRO-3's hooks hand on an alias.
            value.untyped_storage().__dict__[_RECIPE] = self, _identity(value)
        return value


def _identity(tensor: Tensor) -> object:
    """A value that changes if the tensor is viewed in another way, or is modified in place."""
    return tensor.shape, tensor.stride(), tensor._version


def recipe_of(activation: Tensor) -> Tensor | Recomputed:
    """Recover the `Recomputed` behind a `labelled_value`, reusing its result once. Other tensors pass through."""
    recipe, identity = activation.untyped_storage().__dict__.get(_RECIPE, (None, None))
    if not activation.requires_grad or identity != _identity(activation):
        return activation
    # The layer keeps `function` as long as its graph, so that must not close over the recipe's inputs.
    done, compute = [activation.detach()], recipe.function

    def function(*inputs: Tensor) -> Tensor:
        return done.pop().reshape(inputs[0].shape) if done else compute(*inputs)

    return Recomputed(function, recipe.inputs)


def as_recomputed(activation: Tensor | Recomputed) -> Recomputed:
    return activation if isinstance(activation, Recomputed) else Recomputed(None, (activation,))


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, to_inputs = Recomputed(ctx.function, ctx.saved_tensors).recompute()
        return None, *to_inputs(grad)
