"""What is computed from a router's logits: the chosen experts' weights, and the sums of the balancing loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.kernels.forms import maybe_compiled


class Routed(NamedTuple):
    """A router's outputs, whose `choices` are known to be the top k of its `logits`."""

    logits: Tensor
    weights: Tensor
    choices: Tensor


def top_k_weights(logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` softmax probabilities, scaled to a sum of 1 if it `normalizes`, and their experts."""
    choices = logits.detach().topk(top_k).indices
    return _Weights.apply(logits, choices, normalizes, dtype), choices


def choice_and_probability_sums(logits: Tensor, choices: Tensor, membership: Tensor) -> Tensor:
    """`[2, sequences, experts]`: how often an expert is among the `choices`, and the sum of its probabilities."""
    return _Sums.apply(logits, choices, membership)


def _spread(values: Tensor, choices: Tensor, experts: int) -> Tensor:
    """`[tokens, experts]`, with `values` at the `choices` and zeros elsewhere."""
    if not torch.compiler.is_compiling():
        return values.new_zeros(len(values), experts).scatter_(1, choices, values)
    columns = torch.arange(experts, device=values.device)  # a scatter would be a kernel of its own
    terms = zip(values.split(1, 1), choices.split(1, 1), strict=True)
    return sum(torch.where(choice == columns, value, 0) for value, choice in terms)  # type: ignore[return-value]


def _is_chosen(logits: Tensor, choices: Tensor) -> Tensor:
    return _spread(torch.ones_like(choices, dtype=torch.float32), choices, logits.shape[1])


def _weights_formula(logits: Tensor, choices: Tensor, normalizes: bool, dtype: torch.dtype) -> Tensor:
    wide = logits.float()
    return (wide.gather(1, choices).softmax(1) if normalizes else wide.softmax(1).gather(1, choices)).to(dtype)


def _weights_backward_formula(grad: Tensor, logits: Tensor, choices: Tensor, normalizes: bool) -> Tensor:
    if normalizes:  # A mask keeps all of it as wide as the logits, and so in one kernel.
        logits = logits.masked_fill(_is_chosen(logits, choices) == 0, -torch.inf)
    return _softmax_backward_formula(_spread(grad, choices, logits.shape[1]), logits)


def _plain_weights_backward(grad: Tensor, logits: Tensor, choices: Tensor, normalizes: bool) -> Tensor:
    if not normalizes:
        return _weights_backward_formula(grad, logits, choices, normalizes)
    return _spread(_softmax_backward_formula(grad, logits.gather(1, choices)), choices, logits.shape[1])


def _softmax_backward_formula(grad: Tensor, logits: Tensor) -> Tensor:
    probabilities = logits.float().softmax(1)
    return (probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))).to(logits.dtype)


def _terms_formula(logits: Tensor, choices: Tensor) -> Tensor:
    return torch.stack([_is_chosen(logits, choices), logits.float().softmax(1)])


_weights = maybe_compiled(_weights_formula)
_weights_backward = maybe_compiled(_weights_backward_formula, plain=_plain_weights_backward)
_softmax_backward = maybe_compiled(_softmax_backward_formula)
_terms = maybe_compiled(_terms_formula)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, choices: Tensor, normalizes: bool, dtype: torch.dtype) -> Tensor:
        ctx.normalizes = normalizes
        ctx.save_for_backward(logits, choices)
        return _weights(logits, choices, normalizes, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _weights_backward(grad, *ctx.saved_tensors, ctx.normalizes), None, None, None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, choices: Tensor, membership: Tensor) -> Tensor:
        ctx.save_for_backward(logits, membership)
        return torch.bmm(membership.expand(2, -1, -1), _terms(logits, choices))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, membership = ctx.saved_tensors
        return _softmax_backward(membership.T @ grad[1], logits), None, None
