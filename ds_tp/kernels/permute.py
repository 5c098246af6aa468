"""Moving tokens into their experts' order and back. Both directions gather, so no sum is atomic and runs repeat."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.kernels.forms import maybe_compiled
from ds_tp.kernels.grouped import row_biases


class Permutation(NamedTuple):
    """A stable sort of the tokens' copies by their keys.

    Attributes:
        order: for each sorted row, the copy that it is.
        places: `[tokens, copies]`; for each copy, its row.
        counts: the rows of each key.
        ends: where each key's rows end.
    """

    order: Tensor
    places: Tensor
    counts: Tensor
    ends: Tensor

    def permute(self, hidden_states: Tensor) -> Tensor:
        """From `[tokens, features]` to the sorted rows."""
        return _Permute.apply(hidden_states, self.order, self.places)

    def combine(self, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        """For each token, the sum of its rows times their `weights`, which are `[tokens, copies]`."""
        return _Combine.apply(rows, weights, self.order, self.places, dtype)


def key_dtype(count: int) -> torch.dtype:
    """The narrowest dtype that holds `count` keys. A radix sort takes one kernel for each byte."""
    return torch.uint8 if count <= 2**8 else torch.int16 if count <= 2**15 else torch.int32


def sort_copies(keys: Tensor, count: int) -> Permutation:
    """Sort the `[tokens, copies]` keys, each below `count`, without waiting for the device."""
    sorted_keys, order = keys.to(key_dtype(count)).flatten().sort(stable=True)
    places = torch.empty_like(order)
    counts, ends = _invert(sorted_keys, order, count, places)
    return Permutation(order, places.view(keys.shape), counts, ends)


def _invert_formula(sorted_keys: Tensor, order: Tensor, count: int, places: Tensor) -> tuple[Tensor, Tensor]:
    """Fills in `places`, and gives the counts and the ends."""
    places[order] = torch.arange(len(order), device=order.device)
    keys = torch.arange(count, device=order.device).to(sorted_keys.dtype)
    starts, ends = (torch.searchsorted(sorted_keys, keys, right=right) for right in (False, True))
    return ends - starts, ends.int()


def _plain_gather(rows: Tensor, index: Tensor, out: Tensor, bias: Tensor | None, ends: Any) -> None:
    torch.index_select(rows, 0, index, out=out)
    if bias is not None:
        out += row_biases(bias, ends, index)


def _gather_formula(rows: Tensor, index: Tensor, out: Tensor, bias: Tensor | None, ends: Any) -> None:
    out.copy_(rows[index] if bias is None else rows[index] + row_biases(bias, ends, index))


def gather_rows(
    rows: Tensor, index: Tensor, out: Tensor | None = None, bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """Gather `rows[index]`. With a `bias`, the rows are sorted by expert, and each gets its expert's bias."""
    out = rows.new_empty(len(index), rows.shape[1]) if out is None else out
    if len(index):
        _gather(rows, index, out, bias, None if bias is None else ends)
    return out


def _permute_formula(hidden_states: Tensor, order: Tensor, copies: int) -> Tensor:
    return hidden_states.index_select(0, order // copies)


def _combine_formula(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    terms = rows.index_select(0, places.flatten()).unflatten(0, places.shape)
    return (terms if weights is None else terms * weights.unsqueeze(-1)).sum(1).to(dtype)


def _combine_backward_formula(
    grad: Tensor, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor
) -> tuple[Tensor, Tensor]:
    spread = _permute_formula(grad, order, places.shape[1])
    weights_grad = (spread * rows).sum(1, dtype=weights.dtype)[places]
    return spread.mul_(weights.flatten()[order].unsqueeze(1)).to(rows.dtype), weights_grad


_invert = maybe_compiled(_invert_formula)
_gather = maybe_compiled(_gather_formula, plain=_plain_gather)
_permute = maybe_compiled(_permute_formula)
_combine = maybe_compiled(_combine_formula)
_combine_backward = maybe_compiled(_combine_backward_formula)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _permute(hidden_states, order, places.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _combine(grad, *ctx.saved_tensors, None, grad.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, weights, order, places)
        return _combine(rows, places, weights, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_combine_backward(grad, *ctx.saved_tensors), None, None, None
