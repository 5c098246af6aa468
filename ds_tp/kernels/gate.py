"""What an MLP computes between its two matmuls: a bias, an activation and a gate, in one kernel each way.

A model's own function is compiled if it is recognised as one of the formulas here.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.choice import compiles
from ds_tp.kernels.forms import compiled
from ds_tp.kernels.grouped import biased

aten = torch.ops.aten

_LAPLACE_MEAN, _LAPLACE_STD = 0.707107, 0.282095


def _laplace(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * torch.erf((x - _LAPLACE_MEAN) / (_LAPLACE_STD * 2**0.5))


def _laplace_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * torch.exp(-0.5 * ((x - _LAPLACE_MEAN) / _LAPLACE_STD) ** 2) / (_LAPLACE_STD * (2 * torch.pi) ** 0.5)


# Each function of x, and the function from its result's gradient and x to the gradient of x.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (F.silu, lambda grad, x: aten.silu_backward(grad, x)),
    "gelu": (F.gelu, lambda grad, x: aten.gelu_backward(grad, x)),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "gelu_10": (lambda x: F.gelu(x).clamp(max=10), lambda grad, x: aten.gelu_backward(grad, x) * (x < 10)),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), lambda grad, x: aten.silu_backward(grad, 1.702 * x)),
    "relu": (F.relu, lambda grad, x: grad * (x > 0)),
    "relu2": (lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)),
    "relu6": (F.relu6, lambda grad, x: grad * ((x > 0) & (x < 6))),
    "leaky_relu": (F.leaky_relu, lambda grad, x: torch.where(x > 0, grad, 0.01 * grad)),
    "hardswish": (F.hardswish, lambda grad, x: aten.hardswish_backward(grad, x)),
    "mish": (F.mish, lambda grad, x: aten.mish_backward(grad, x)),
    "laplace": (_laplace, _laplace_backward),
    "sigmoid": (torch.sigmoid, lambda grad, x: aten.sigmoid_backward(grad, x.sigmoid())),
    "tanh": (torch.tanh, lambda grad, x: aten.tanh_backward(grad, x.tanh())),
    "linear": (lambda x: x, lambda grad, x: grad),
}


class Formula(NamedTuple):
    """`activation(alpha * gate) / alpha * (up + up_offset)`, or with no `up` the first factor alone.

    Attributes:
        layout: how gate and up lie in the features. None if there is no up.
        limit: the bound on the gate from above, and on up from both sides.
        limits_result: the gate is bounded after its activation, and not before.
    """

    activation: str
    layout: Literal["halves", "interleaved"] | None = "halves"
    limit: float | None = None
    limits_result: bool = False
    alpha: float = 1.0
    up_offset: float = 0.0

    def forward(self, features: Tensor) -> Tensor:
        if self.layout is None:
            return self._gate_factor(features)
        gate, up = self._split(features)
        return self._gate_factor(gate) * self._up_factor(up)

    def backward(self, grad: Tensor, features: Tensor) -> Tensor:
        if self.layout is None:
            return self._gate_backward(grad, features)
        gate, up = self._split(features)
        gate_grad, up_grad = self._gate_backward(grad * self._up_factor(up), gate), grad * self._gate_factor(gate)
        if self.limit is not None:
            up_grad = up_grad * (up.abs() < self.limit)
        return torch.stack([gate_grad, up_grad], -2 if self.layout == "halves" else -1).flatten(-2)

    def _split(self, features: Tensor) -> tuple[Tensor, ...]:
        return features.chunk(2, -1) if self.layout == "halves" else (features[..., ::2], features[..., 1::2])

    def _activated(self, gate: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation][0](self.alpha * gate) / self.alpha

    def _gate_factor(self, gate: Tensor) -> Tensor:
        if self.limit is None:
            return self._activated(gate)
        if self.limits_result:
            return self._activated(gate).clamp(max=self.limit)
        return self._activated(gate.clamp(max=self.limit))

    def _up_factor(self, up: Tensor) -> Tensor:
        return (up if self.limit is None else up.clamp(-self.limit, self.limit)) + self.up_offset

    def _gate_backward(self, grad: Tensor, gate: Tensor) -> Tensor:
        gate_grad = ACTIVATIONS[self.activation][1](grad, self.alpha * gate)
        if self.limit is None:
            return gate_grad
        return gate_grad * ((self._activated(gate) if self.limits_result else gate) < self.limit)


_SWIGLU = Formula("silu")


def recognize(
    function: Callable[[Tensor], Tensor], *, is_gated: bool, limit: float | None = None, alpha: float | None = None
) -> Formula | None:
    """Find the formula whose values and gradients equal those of `function`, if there is one.

    Models write the same function in many ways, so it is recognised by its results for inputs from 0.001 to 1e5.
    `limit` and `alpha` are constants that it may use.
    """
    with torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        magnitudes = torch.logspace(-3, 5, 120, dtype=torch.float64)
        values = torch.cat([-magnitudes, magnitudes])
        features = values[torch.randperm(4 * len(values), generator=torch.Generator().manual_seed(0)) % len(values)]
        features = features.view(-1, 12).requires_grad_()
        try:
            result = function(features.clone())
            grad = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view_as(result)
            (features_grad,) = torch.autograd.grad(result, features, grad)
        except Exception:  # it needs a particular width, device or dtype, so it is none of our formulas
            return None
        features = features.detach()
        for formula in _candidates(is_gated, limit, alpha):
            if _agree(formula.forward(features), result) and _agree(formula.backward(grad, features), features_grad):
                return formula
    return None


def _candidates(is_gated: bool, limit: float | None, alpha: float | None) -> Iterator[Formula]:
    bounds = [(None, False), *([] if limit is None else [(limit, False), (limit, True)])]
    layouts = ("halves", "interleaved") if is_gated else (None,)
    for activation, layout, bound, scale, offset in product(ACTIVATIONS, layouts, bounds, {1.0, alpha or 1.0}, (0, 1)):
        yield Formula(activation, layout, *bound, scale, offset)  # type: ignore[arg-type]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the two are equal up to the rounding of fp32, in which some models compute."""
    return ours.shape == theirs.shape and torch.allclose(ours, theirs.double(), rtol=2e-6, atol=1e-7)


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
        """Write the gradient into `features_grad`. If `result` is given, recompute forward's result into it."""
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
