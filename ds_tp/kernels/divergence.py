"""One rank's part of the divergence between two distributions, over the columns of the logits that it holds.

For a student p, a teacher q and their mixture m = (1 - beta) p + beta q, the divergence is

    KL(q || p) at beta 0,    KL(p || q) at beta 1,    and beta KL(q || m) + (1 - beta) KL(p || m) in between.

It is a sum over the vocabulary. If g is its gradient by log p, its gradient by the student's logits is g - p sum(g).
Logits are `[tokens, features]`, and each `log_sum` is `[tokens]`, over the full vocabulary. Without a teacher,
log q is 0.
"""

import math

import torch
from torch import Tensor

from ds_tp.kernels.cross_entropy import soft_cap, soft_cap_slope
from ds_tp.kernels.forms import maybe_compiled, precise


@maybe_compiled
def local_log_sum(logits: Tensor, softcap: float | None) -> Tensor:
    return soft_cap(precise(logits), softcap).logsumexp(1)


@maybe_compiled
def local_sums(
    logits: Tensor,
    softcap: float | None,
    log_sum: Tensor,
    teacher_logits: Tensor | None,
    teacher_softcap: float | None,
    teacher_log_sum: Tensor | None,
    beta: float,
) -> Tensor:
    """This rank's terms of the divergence, of the student's entropy and of sum(g), as `[3, tokens]`."""
    log_p = _log_probs(logits, softcap, log_sum)
    log_q = _teacher_log_probs(teacher_logits, teacher_softcap, teacher_log_sum, log_p)
    g = _by_log_p(log_p, log_q, beta).sum(1)
    if beta == 1:
        divergence = g
    else:
        of_teacher = (log_q.exp() * (log_q - _log_mixture(log_p, log_q, beta))).sum(1)
        divergence = of_teacher if beta == 0 else beta * of_teacher + g
    return torch.stack([divergence, -(log_p.exp() * log_p).sum(1), g])


@maybe_compiled
def logits_grad(
    logits: Tensor,
    softcap: float | None,
    log_sum: Tensor,
    teacher_logits: Tensor | None,
    teacher_softcap: float | None,
    teacher_log_sum: Tensor | None,
    beta: float,
    sum_of_g: Tensor,
    divergence_grad: Tensor,
) -> Tensor:
    log_p = _log_probs(logits, softcap, log_sum)
    log_q = _teacher_log_probs(teacher_logits, teacher_softcap, teacher_log_sum, log_p)
    grad = (_by_log_p(log_p, log_q, beta) - log_p.exp() * sum_of_g.unsqueeze(1)) * divergence_grad.unsqueeze(1)
    if softcap is not None:
        grad = grad * soft_cap_slope(soft_cap(precise(logits), softcap), softcap)
    return grad.to(logits.dtype)


def _log_probs(logits: Tensor, softcap: float | None, log_sum: Tensor) -> Tensor:
    return soft_cap(precise(logits), softcap) - log_sum.unsqueeze(1)


def _teacher_log_probs(logits: Tensor | None, softcap: float | None, log_sum: Tensor | None, log_p: Tensor) -> Tensor:
    return torch.zeros_like(log_p) if logits is None or log_sum is None else _log_probs(logits, softcap, log_sum)


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    return log_p if beta == 0 else torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))


def _by_log_p(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """g, without any multiple of p, which would cancel in the logits' gradient."""
    if beta == 0:
        return -log_q.exp()
    if beta == 1:
        return log_p.exp() * (log_p - log_q)
    return (1 - beta) * log_p.exp() * (log_p - _log_mixture(log_p, log_q, beta))
