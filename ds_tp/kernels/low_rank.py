"""LoRA's two products, batched over the adapters that share an input. Rows are tokens.

Backward keeps no copy of the factors, which `initialize` puts side by side in memory, and no dropout mask: a mask is a
hash of a seed and of each element's position, so the kernel that needs it computes it again.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.kernels.forms import maybe_compiled, precise
from ds_tp.kernels.matmul import stacked


class DownProjection(NamedTuple):
    """`scale * dropout(features) @ A.T` for the factors A of several adapters of one rank, side by side.

    Each factor gets its own mask. So the matmuls are batched over copies of the features: one per mask, or only one.
    """

    adapters: int
    scale: float
    dropout: float = 0.0
    seed: int = 0

    def forward(self, features: Tensor, factors: Sequence[Tensor]) -> Tensor:
        matrices = self._matrices(factors)
        inputs = _dropped(features, *self._mask) if self.dropout else features[None]
        reduced = features.new_empty(len(features), sum(map(len, factors)))
        _scaled_product(inputs, matrices.mT, self._gain, out=_by_copy(reduced, len(matrices)))
        return reduced

    def backward(
        self, reduced_grad: Tensor, features: Tensor, factors: Sequence[Tensor], others_grad: Tensor | None
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """The features' gradient, added to `others_grad` if there is one and otherwise left out, and the factors'."""
        matrices, features_grad = self._matrices(factors), None
        grad = _by_copy(reduced_grad, len(matrices))
        if others_grad is None:
            inputs = _dropped(features, *self._mask) if self.dropout else features[None]
        elif self.dropout:
            terms = _scaled_product(grad, matrices, self._gain).transpose(0, 1)
            features_grad, inputs = _dropout_backward(features, terms, others_grad, *self._mask)
        else:
            features_grad, inputs = (
                torch.addmm(others_grad, reduced_grad, matrices[0], alpha=self._gain),
                features[None],
            )
        return features_grad, _scaled_product(grad.mT, inputs, self._gain).flatten(0, 1).chunk(self.adapters)

    def _matrices(self, factors: Sequence[Tensor]) -> Tensor:
        return stacked(factors).unflatten(0, (self.adapters if self.dropout else 1, -1))

    @property
    def _gain(self) -> float:
        return self.scale / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def _mask(self) -> tuple[Tensor, int, float]:
        # As a scalar on the host, the seed is an argument of a compiled kernel, and not a constant of it.
        return torch.tensor(self.seed % 2**31, dtype=torch.int32, device="cpu"), self.adapters, self.dropout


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


def _scrambled(bits: Tensor) -> Tensor:
    """Hash int32 values in place: every bit affects the high bits of the result. The products wrap around."""
    bits *= 0x7FEB352D
    bits ^= bits >> 16
    return bits.mul_(0x846CA68B - 2**32)


def _masks(features: Tensor, seed: Tensor, copies: int, dropout: float) -> list[Tensor]:
    """For each copy of the features, the elements that survive dropout."""

    def keys(start: int, count: int, parity: int) -> Tensor:
        numbers = torch.arange(start, start + count, dtype=torch.int32, device=features.device)
        return _scrambled((2 * numbers + parity) ^ seed)

    (tokens, width), highest_dropped = features.shape, math.ceil(dropout * 2**32) - 2**31 - 1
    rows = keys(0, tokens, 0)[:, None]
    return [_scrambled(rows ^ keys(copy * width, width, 1)) > highest_dropped for copy in range(copies)]


def _dropped_formula(features: Tensor, seed: Tensor, copies: int, dropout: float) -> Tensor:
    return features * torch.stack(_masks(features, seed, copies, dropout))


def _backward_formula(
    features: Tensor, terms: Tensor, total: Tensor, seed: Tensor, copies: int, dropout: float
) -> tuple[Tensor, Tensor]:
    """Add to `total` the `terms`, `[tokens, copies, width]`, that are kept. Also returns the dropped features again."""
    total, dropped = precise(total), []
    for term, mask in zip(terms.unbind(1), _masks(features, seed, copies, dropout), strict=True):
        dropped.append(torch.where(mask, features, 0))
        # Its zeros are those of the dropped features. With nothing in common, the two results would take a kernel each.
        total = total + torch.where(mask, term, dropped[-1])
    return total.to(features.dtype), torch.cat(dropped).view(copies, *features.shape)


_dropped, _dropout_backward = maybe_compiled(_dropped_formula), maybe_compiled(_backward_formula)


def _batches(output: Tensor, reduced: Tensor, factors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each run of factors of one shape: their columns of `output` and of `reduced`, and themselves, as batches."""
    runs = [list(run) for _, run in groupby(factors, lambda factor: factor.shape)]
    heights, ranks = ([len(run) * run[0].shape[dim] for run in runs] for dim in (0, 1))
    for run, outputs, inputs in zip(runs, output.split(heights, 1), reduced.split(ranks, 1), strict=True):
        if inputs.shape[1]:  # a layer with no adapter has a factor of rank 0
            yield _by_copy(outputs, len(run)), _by_copy(inputs, len(run)), stacked(run).unflatten(0, (len(run), -1))


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, reduced: Tensor, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(reduced, *factors)
        output = output.detach()
        for outputs, inputs, matrices in _batches(output, reduced, factors):
            outputs.baddbmm_(inputs, matrices.mT)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reduced, *factors = ctx.saved_tensors
        reduced_grad = reduced.new_empty(reduced.shape)
        for grads, inputs_grad, matrices in _batches(grad, reduced_grad, factors):
            _scaled_product(grads, matrices, 1.0, out=inputs_grad)
        heights, ranks = zip(*(factor.shape for factor in factors), strict=True)
        bands = (grad.T @ reduced).split(heights)
        return grad, reduced_grad, *(band.split(ranks, 1)[at] for at, band in enumerate(bands))
