"""The chunked divergence against autograd on whole logits, however each model's head is sharded."""

import itertools

import torch

from ds_tp.kernels.cross_entropy import soft_cap
from ds_tp.sharding import splits
from ds_tp.tensor_parallel.chunked_divergence import ShardedLogits, chunked_divergence
from ds_tp.tensor_parallel.group import TensorParallel
from tests.support.ranks import SHARED
from tests.support.tiny import shared_context

TOKENS, VOCABULARY = 14, 11
FORMS = ("sequence parallel", "split", "logits")


def _model(width, softcap, form):
    """Returns the sharded model, its full log-probabilities, and each shard with the part that it is of a tensor."""
    pg = shared_context({"tp": 2}).tp_pg
    rank = pg.rank()
    span = splits.even_split(VOCABULARY, 2)[rank]
    columns = slice(span.start, span.stop)
    rows = slice(rank * TOKENS // 2, (rank + 1) * TOKENS // 2) if form == "sequence parallel" else slice(None)
    inputs, weight = (
        torch.randn(size, width, dtype=torch.float64, requires_grad=True) for size in (TOKENS, VOCABULARY)
    )
    logits = inputs @ weight.T
    parts = [(logits, (..., columns))] if form == "logits" else [(inputs, rows), (weight, columns)]
    local = [full[part].detach().clone().requires_grad_() for full, part in parts]
    tp = TensorParallel(pg, form == "sequence parallel")
    sharded = ShardedLogits(local[0], local[1] if local[1:] else None, softcap, tp)
    return sharded, soft_cap(logits, softcap).log_softmax(1), list(zip(local, parts, strict=True))


def _kl(log_a, log_b):
    return (log_a.exp() * (log_a - log_b)).sum(1)


def _compare():
    before, splits.MIN_CHUNK_LOGITS = splits.MIN_CHUNK_LOGITS, VOCABULARY * 12  # the last chunk is shorter
    torch.manual_seed(0)
    for form, teacher_form, beta in itertools.product(FORMS, FORMS, (0.0, 0.3, 1.0)):
        (student, log_p, trained), (teacher, log_q, _) = _model(4, 2.0, form), _model(6, None, teacher_form)
        log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp()).log()
        mixed = beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)
        expected = {0: _kl(log_q, log_p), 1: _kl(log_p, log_q)}.get(beta, mixed)
        divergence, entropy = chunked_divergence(student, teacher, beta, VOCABULARY)
        torch.testing.assert_close((divergence, entropy), (expected, -_kl(log_p, 0)))
        upstream = torch.randn_like(expected)
        divergence.backward(upstream)
        for local, (full, part) in trained:
            (grad,) = torch.autograd.grad(expected, full, upstream, retain_graph=True)
            torch.testing.assert_close(local.grad, grad[part])
    splits.MIN_CHUNK_LOGITS = before


def test_values_and_gradients_equal_those_of_whole_logits():
    SHARED.run(2, _compare)
