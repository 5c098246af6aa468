"""The short causal convolution of a recurrent mixer, on packed documents.

Each channel of a token is a weighted sum of that channel of the last few tokens. An index says where those tokens are,
so one call serves any number of documents, and tokens that came from other ranks.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.forms import maybe_compiled, precise


class Taps(NamedTuple):
    """Indices into a table of the local tokens, then the halo's, and last a row of zeros.

    Attributes:
        sources: `[tokens, width]`, the row that each token multiplies by each column of the weight.
        readers: `[table's rows, width]`, the inverse of `sources`. It is `tokens` where no token reads that row.
    """

    sources: Tensor
    readers: Tensor


def causal_convolution(
    tokens: Tensor, halo: Tensor, taps: Taps, weight: Tensor, bias: Tensor | None, *, silu: bool
) -> Tensor:
    """Convolve `tokens`, `[tokens, channels]`, with `weight`, `[channels, width]`. Backward keeps only the inputs."""
    tokens = tokens.contiguous()  # a view would keep the fused projection's other outputs alive
    return _Convolution.apply(tokens, F.pad(halo, (0, 0, 0, 1)), weight, bias, taps, silu)


def _tapped(table: Tensor, index: Tensor) -> Iterator[Tensor]:
    return (precise(table.index_select(0, column)) for column in index.unbind(1))


def _weighted_sum(terms: Iterable[Tensor], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    total: Any = bias
    for term, column in zip(terms, precise(weight).T.contiguous(), strict=True):
        total = term * column if total is None else torch.addcmul(total, term, column)
    return total


@maybe_compiled
def _forward(tokens: Tensor, halo: Tensor, sources: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    summed = _weighted_sum(_tapped(torch.cat([tokens, halo]), sources), weight, bias)
    return (F.silu(summed) if silu else summed).to(tokens.dtype)


@maybe_compiled
def _backward(
    grad: Tensor,
    tokens: Tensor,
    halo: Tensor,
    sources: Tensor,
    readers: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    terms, grad = list(_tapped(torch.cat([tokens, halo]), sources)), precise(grad)
    if silu:
        grad = torch.ops.aten.silu_backward(grad, _weighted_sum(terms, weight, bias))
    table_grad = _weighted_sum(_tapped(F.pad(grad, (0, 0, 0, 1)), readers), weight)
    return table_grad.to(tokens.dtype), torch.stack([(grad * term).sum(0) for term in terms], 1), grad.sum(0)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, halo: Tensor, weight: Tensor, bias: Tensor | None, taps: Taps, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(tokens, halo, weight, bias)
        ctx.taps, ctx.silu = taps, silu
        return _forward(tokens, halo, taps.sources, weight, bias, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, halo, weight, bias = ctx.saved_tensors
        table_grad, weight_grad, bias_grad = _backward(grad, tokens, halo, *ctx.taps, weight, bias, ctx.silu)
        return *table_grad.split([len(tokens), len(halo)]), weight_grad, None if bias is None else bias_grad, None, None
