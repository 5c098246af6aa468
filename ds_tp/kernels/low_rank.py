"""LoRA's two products, each as one matmul for all the adapters that share an input. Rows are tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.kernels.forms import maybe_compiled, precise


def project_down(features: Tensor, factors: Sequence[Tensor], scale: float, dropout: float) -> tuple[Tensor, Tensor]:
    """Compute `scale * dropout(features) @ A.T` for each factor A, side by side.

    The factors have one rank, and each gets its own dropout mask. The second result is `features` again: pass it to
    their other readers, and backward adds this gradient to theirs without an extra pass.
    """
    reduced, passed_on = _Down.apply(features, scale, dropout, *factors)
    return reduced, passed_on if features.requires_grad else features


def add_up_projection(output: Tensor, reduced: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """Add `reduced @ block_diag(factors).T` to `output`, which is overwritten."""
    return _Up.apply(output, reduced, *factors)


def _scaled_product(left: Tensor, right: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
    """A batched matmul, which applies the scale for free."""
    out = left.new_empty(*left.shape[:2], right.shape[2]) if out is None else out
    return out.baddbmm_(left, right, beta=0, alpha=scale)


def _by_copy(side_by_side: Tensor, copies: int) -> Tensor:
    """From `[tokens, copies x width]` to `[copies, tokens, width]`."""
    return side_by_side.unflatten(1, (copies, -1)).transpose(0, 1)


def _add_kept_terms(total: Tensor, terms: Tensor, kept: Tensor) -> Tensor:
    """`terms` and `kept` are `[tokens, copies, features]`."""
    return (total + (precise(terms) * kept).sum(1)).to(total.dtype)


def _on_diagonal(*blocks: Tensor) -> Tensor:
    return torch.block_diag(*blocks)


_add_kept, _block_diagonal = maybe_compiled(_add_kept_terms), maybe_compiled(_on_diagonal)


class _Down(torch.autograd.Function):
    """Its matmuls are batched over copies of the features: one copy per dropout mask, or a single one."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, scale: float, dropout: float, *factors: Tensor) -> tuple[Tensor, Tensor]:
        copies, matrix = len(factors) if dropout else 1, torch.cat(factors) if len(factors) > 1 else factors[0]
        inputs, kept = features.to(matrix.dtype).expand(copies, -1, -1), None
        if dropout:
            inputs, kept = torch.native_dropout(inputs, dropout, True)
        reduced = matrix.new_empty(len(features), len(matrix))
        _scaled_product(inputs, matrix.unflatten(0, (copies, -1)).mT, scale, out=_by_copy(reduced, copies))
        ctx.scale, ctx.dropout, ctx.factors = scale, dropout, len(factors)
        ctx.set_materialize_grads(features.requires_grad)
        ctx.save_for_backward(inputs, kept, matrix)
        return reduced, features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, reduced_grad: Tensor, others_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, kept, matrix = ctx.saved_tensors
        copies, features_grad = len(inputs), None
        grad, matrices = _by_copy(reduced_grad, copies), matrix.unflatten(0, (copies, -1))
        if ctx.needs_input_grad[0] and kept is None:
            features_grad = torch.addmm(others_grad.to(matrix.dtype), reduced_grad, matrix, alpha=ctx.scale)
        elif ctx.needs_input_grad[0]:
            terms = _scaled_product(grad, matrices, ctx.scale / (1 - ctx.dropout))
            features_grad = _add_kept(others_grad, terms.transpose(0, 1), kept.transpose(0, 1))
        matrix_grad = _scaled_product(grad.mT, inputs, ctx.scale).flatten(0, 1)
        return features_grad, None, None, *matrix_grad.chunk(ctx.factors)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, reduced: Tensor, *factors: Tensor) -> Tensor:
        matrix = _block_diagonal(*factors) if len(factors) > 1 else factors[0]
        ctx.heights, ctx.ranks = zip(*(factor.shape for factor in factors), strict=True)
        ctx.save_for_backward(reduced, matrix)
        return output.detach().addmm_(reduced, matrix.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reduced, matrix = ctx.saved_tensors
        bands = (grad.T @ reduced).split(ctx.heights)
        return grad, grad @ matrix, *(band.split(ctx.ranks, 1)[at] for at, band in enumerate(bands))
