"""What an MLP computes between its two matmuls: a bias, an activation and a gate, in one kernel each way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_tp.kernels.activations import Formula, recognize
from ds_tp.kernels.choice import compiles
from ds_tp.kernels.forms import compiled
from ds_tp.kernels.grouped import biased

aten = torch.ops.aten

_SWIGLU = Formula("silu")


class Gate:
    """A model's `function` of each token's features. It is compiled if it is recognised, and otherwise runs as it is.

    `forward` and `backward` are for experts. They take `[rows, features]`, and add each row's expert's bias first.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        *,
        is_gated: bool = True,
        limit: float | None = None,
        alpha: float | None = None,
    ) -> None:
        self.function = function
        self.formula = recognize(function, is_gated=is_gated, limit=limit, alpha=alpha)

    def __call__(self, features: Tensor) -> Tensor:
        if not (self.formula == _SWIGLU or self._compiles_for(features)):
            return self.function(features)
        return self.checkpointed(features)

    def checkpointed(self, features: Tensor) -> Tensor:
        """The same result, but backward keeps only `features`, whatever the function."""
        return _Gated.apply(self, features.reshape(-1, features.shape[-1])).view(*features.shape[:-1], -1)

    def forward(self, features: Tensor, bias: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
        if self._compiles_for(features):
            return _forward(features, self.formula, bias, ends)
        return self.function(biased(features, bias, ends)).to(features.dtype)

    def backward(
        self,
        grad: Tensor,
        features: Tensor,
        bias: Tensor | None = None,
        ends: Tensor | None = None,
        *,
        features_grad: Tensor,
        result: Tensor | None = None,
    ) -> None:
        """Writes the gradient into `features_grad`. If `result` is given, forward's is computed again into it."""
        if self._compiles_for(features):
            _backward(grad, features, self.formula, bias, ends, features_grad, result)
        elif self.formula == _SWIGLU:
            _swiglu_backward(grad, biased(features, bias, ends), features_grad, result)
        else:
            leaf = biased(features, bias, ends).detach().requires_grad_()
            with torch.enable_grad():
                again = self.function(leaf)
            features_grad.copy_(torch.autograd.grad(again, leaf, grad)[0])
            if result is not None:
                result.copy_(again.detach())

    def _compiles_for(self, features: Tensor) -> bool:
        return self.formula is not None and compiles(features.device)


@compiled
def _forward(features: Tensor, formula: Formula, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    return formula.forward(biased(features, bias, ends)).to(features.dtype)  # autocast squares in fp32


@compiled
def _backward(
    grad: Tensor,
    features: Tensor,
    formula: Formula,
    bias: Tensor | None,
    ends: Tensor | None,
    features_grad: Tensor,
    result: Tensor | None,
) -> None:
    features = biased(features, bias, ends)
    features_grad.copy_(formula.backward(grad, features))
    if result is not None:
        result.copy_(formula.forward(features))


def _swiglu_backward(grad: Tensor, features: Tensor, features_grad: Tensor, result: Tensor | None) -> None:
    """Writes both halves in place, where autograd would join them with a copy."""
    (gate, up), (gate_grad, up_grad) = features.chunk(2, -1), features_grad.chunk(2, -1)
    aten.silu.out(gate, out=up_grad)
    if result is not None:
        torch.mul(up_grad, up, out=result)
    up_grad.mul_(grad)
    aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, features: Tensor) -> Tensor:
        ctx.gate = gate
        ctx.save_for_backward(features)
        return gate.forward(features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (features,) = ctx.saved_tensors
        features_grad = torch.empty_like(features)
        ctx.gate.backward(grad, features, features_grad=features_grad)
        return None, features_grad
