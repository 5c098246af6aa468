"""One rank's part of a cross-entropy: the softmax over the columns of the logits that it holds."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ds_tp.kernels.choice import compiles
from ds_tp.kernels.forms import compiled, maybe_compiled, precise


class LocalSoftmax(NamedTuple):
    """The softmax over this rank's soft-capped logits. Its tensors have one value per token, in fp32 at least.

    `grad(share, at_label, dtype)` is the gradient of the logits: `share` x softmax, minus `at_label` in the label's
    column. It can be called only once.
    """

    log_sum: Tensor
    picked: Tensor  # the logit in the label's column
    grad: Callable[[Tensor, Tensor, torch.dtype], Tensor]


def local_softmax(logits: Tensor, columns: Tensor, softcap: float | None, in_place: bool = False) -> LocalSoftmax:
    """`logits` is `[tokens, features]`, and `columns` is `[tokens, 1]`. `in_place` lets `grad` overwrite the logits."""
    return _fused(logits, columns, softcap, in_place) if compiles(logits.device) else _plain(logits, columns, softcap)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def scaled(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor * scale`, rounded once to `dtype`. CUDA would round a scale with no dimensions to bf16 first."""
    return torch.mul(tensor, scale.view(1), out=torch.empty_like(tensor, dtype=dtype))


def _plain(logits: Tensor, columns: Tensor, softcap: float | None) -> LocalSoftmax:
    """Keeps the softmax in fp32, and turns it into the gradient in place."""
    logits = soft_cap(logits, softcap)
    slope = None if softcap is None else soft_cap_slope(logits, softcap)
    softmax = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    # torch's softmax drops small terms from its sum. Over a large vocabulary the probabilities then miss 1 by
    # enough to show in the gradients' fourth digit, so they are summed again, accurately.
    total = softmax.sum(1)

    def grad(share: Tensor, at_label: Tensor, dtype: torch.dtype) -> Tensor:
        softmax.mul_((share / total).unsqueeze(1)).scatter_add_(1, columns, -at_label.unsqueeze(1))
        return (softmax if slope is None else softmax.mul_(slope)).to(dtype)

    log_sum = precise(logits.amax(1)) - (softmax.amax(1) / total).log()
    return LocalSoftmax(log_sum, precise(logits.gather(1, columns).squeeze(1)), grad)


def _fused(logits: Tensor, columns: Tensor, softcap: float | None, in_place: bool) -> LocalSoftmax:
    """Keeps the logits as they are, and takes their exponentials twice: no fp32 copy is ever written."""
    top, total, log_sum, picked = _statistics(logits, columns, softcap)

    def grad(share: Tensor, at_label: Tensor, dtype: torch.dtype) -> Tensor:
        return _gradient(logits, columns, softcap, top, total, share, at_label, dtype, in_place)

    return LocalSoftmax(log_sum, picked, grad)


@compiled
def _statistics(logits: Tensor, columns: Tensor, softcap: float | None) -> tuple[Tensor, ...]:
    capped = soft_cap(precise(logits), softcap)
    top = capped.amax(1, keepdim=True)
    total = (capped - top).exp().sum(1)
    return top, total, top.squeeze(1) + total.log(), soft_cap(precise(logits.gather(1, columns).squeeze(1)), softcap)


@compiled
def _gradient(
    logits: Tensor,
    columns: Tensor,
    softcap: float | None,
    top: Tensor,
    total: Tensor,
    share: Tensor,
    at_label: Tensor,
    dtype: torch.dtype,
    in_place: bool,
) -> Tensor:
    capped = soft_cap(precise(logits), softcap)
    is_label = torch.arange(logits.shape[1], device=logits.device) == columns
    grad = (capped - top).exp() * (share / total).unsqueeze(1) - is_label * at_label.unsqueeze(1)
    grad = grad if softcap is None else grad * soft_cap_slope(capped, softcap)
    return logits.copy_(grad) if in_place and dtype == logits.dtype else grad.to(dtype)


def soft_cap_slope(capped: Tensor, cap: float) -> Tensor:
    return 1 - (capped / cap).square()


def _moments(logits: Tensor, softcap: float | None) -> Tensor:
    """The moments of each token's local logits, as `[6, tokens]`.

    They are the top logit, its column, and the sums of x, e, e * x and e * e, where x = logit - top and e = exp(x).
    """
    capped = soft_cap(precise(logits), softcap)
    top, column = capped.max(1)
    below = capped - top.unsqueeze(1)
    weights = below.exp()
    sums = below.sum(1), weights.sum(1), (weights * below).sum(1), weights.square().sum(1)
    return torch.stack([top, column.to(top.dtype), *sums])


local_moments = maybe_compiled(_moments)
