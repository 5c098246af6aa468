"""Attention with its whole score matrix, as the textbook has it."""

import torch

import ds_tp
from ds_tp.comm import collectives


def visible(position_ids, window=None, spans=()):
    """`[batch, query, key]`"""
    document, at = (position_ids == 0).cumsum(1), torch.arange(position_ids.shape[1], device=position_ids.device)
    distance = at[:, None] - at
    is_seen = (distance >= 0).repeat(len(document), 1, 1)
    for row, tokens in spans:
        is_seen[row, tokens.start : tokens.stop, tokens.start : tokens.stop] = True
    return (document[:, :, None] == document[:, None]) & is_seen & (distance < (window or len(at)))


def plain_attention(q, k, v, position_ids, window=None, softcap=None, sinks=None, kept=1, spans=()):
    """`kept` is dropout's factors, `[batch, head, query, key]`."""
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible(position_ids.to(q.device), window, spans)[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : k.shape[1]] * kept, v)


def attention_errors(context, tensors, position_ids, dtype, window=None, options=None, **modes):
    batch = ds_tp.ContextParallelCollator(context, **modes)({"input_ids": position_ids, "position_ids": position_ids})
    tensors = [tensor.to(context.device, dtype) for tensor in tensors]
    return errors_on_split(batch.split, tensors, position_ids, window, **(options or {}))


def errors_on_split(split, tensors, position_ids, window=None, softcap=None, has_sinks=False, dropout=0.0, spans=()):
    """Relative errors against fp64 of the output, and of each input's gradient. `tensors`: q, k, v, upstream."""
    *qkv, upstream = tensors
    sinks = [torch.linspace(-1, 3, upstream.shape[2]).to(upstream)] * has_sinks
    exact = [tensor.detach().double().requires_grad_() for tensor in qkv + sinks]
    kept = drawn_dropout(split, qkv[0], qkv[1], window, dropout, seed=7, spans=spans) if dropout else 1
    expected = plain_attention(*exact[:3], position_ids, window, softcap, *exact[3:], kept=kept, spans=spans)
    truths = expected, *torch.autograd.grad(expected, exact, upstream.double())

    own = [tensor.detach().requires_grad_() for tensor in [*map(split.take, qkv), *sinks]]
    options = {"softcap": softcap, "sinks": own[3] if has_sinks else None, "dropout": dropout, "dropout_seed": 7}
    out = ds_tp.context_parallel_attention(*own[:3], split, window=window, mutual_spans=spans, **options)
    grads = torch.autograd.grad(out, own, split.take(upstream))
    actual = [split.gather(tensor.detach()) for tensor in (out, *grads[:3])]
    actual += [collectives.all_reduce(grad, split.pg)() for grad in grads[3:]]
    return [
        float((mine.double() - true.detach()).norm() / true.detach().norm().clamp(min=1e-3))
        for mine, true in zip(actual, truths, strict=True)
    ]


def drawn_dropout(split, q, k, window, dropout, seed, spans=()):
    """The factors that a seed gives, `[batch, head, query, key]`. With one-hot values, the output is the weights."""
    values = torch.eye(split.length).to(k)[None, :, None].expand(*k.shape[:3], -1)
    qkv = map(split.take, (torch.zeros_like(q), k, values))
    options = {"window": window, "dropout": dropout, "dropout_seed": seed, "mutual_spans": spans}
    weights = ds_tp.context_parallel_attention(*qkv, split, **options)
    return (split.gather(weights) != 0).transpose(1, 2).double() / (1 - dropout)


def random_tensors(rows, length, heads, kv_heads, head_dim, value_dim=None):
    generator, value_dim = torch.Generator().manual_seed(0), value_dim or head_dim
    shapes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim), (heads, value_dim)
    return [torch.randn(rows, length, *shape, generator=generator) for shape in shapes]
