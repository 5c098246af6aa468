"""CPU stand-ins for CUDA's attention operators, written from their contracts, so that our use of them has values.

They check our indexing against our reading of those contracts, and no more.
"""

import math
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F

from ds_tp.context_parallel import attention
from ds_tp.kernels import choice

calls = []  # the names of the forward operators, as they run


def _scores(q, k, scale, visible):
    """Heads come before tokens, here and in the next two. `visible` is a boolean mask or an additive one."""
    q, k = (tensor.to(torch.promote_types(q.dtype, torch.float32)) for tensor in (q, _for_each_head(k, q)))
    scores = q @ k.mT * scale
    return scores.masked_fill(~visible, -math.inf) if visible.dtype == torch.bool else scores + visible


def _forward(q, k, v, scale, visible):
    assert q.shape[3] % 8 == 0 and all(tensor.stride(3) == 1 for tensor in (q, k, v))
    scores = _scores(q, k, scale, visible)
    return (scores.softmax(3) @ _for_each_head(v, q).to(scores.dtype)).to(q.dtype), scores.logsumexp(3)


def _backward(grad, q, k, v, out, lse, scale, visible):
    """From the output and the log-sum-exp that it is given, as the real kernels work."""
    assert lse.shape == q.shape[:3] and lse.itemsize >= 4
    weights = (_scores(q, k, scale, visible) - lse.unsqueeze(3)).exp()
    grad, wide_q, keys, values, out = (_for_each_head(tensor, q).to(lse.dtype) for tensor in (grad, q, k, v, out))
    scores_grad = weights * (grad @ values.mT - (grad * out).sum(3, keepdim=True)) * scale
    dk, dv = (terms.unflatten(1, (k.shape[1], -1)).sum(2) for terms in (scores_grad.mT @ wide_q, weights.mT @ grad))
    return [tensor.to(q.dtype) for tensor in (scores_grad @ keys, dk, dv)]


def _for_each_head(kv, q):
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], 1)


def _band(queries, keys, shift, left, right):
    """Query i sees keys from i + shift - left to i + shift + right. A negative limit is none."""
    distance = torch.arange(keys) - torch.arange(queries).unsqueeze(1) - shift
    return ((left < 0) | (distance >= -left)) & ((right < 0) | (distance <= right))


def _flash_mask(q, k, edges, key_edges, longest, causal, window_size_left=-1, window_size_right=-1):
    """The last query of each document is lined up with its last key."""
    limits = window_size_left, 0 if causal else window_size_right
    if edges is None:
        return _band(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], *limits)
    assert edges.dtype == key_edges.dtype == torch.int32 and (edges[0], edges[-1]) == (0, q.shape[2])
    sizes = [[stop - start for start, stop in pairwise(both.tolist())] for both in (edges, key_edges)]
    assert max(sizes[0]) <= longest
    return torch.block_diag(*(_band(rows, keys, keys - rows, *limits) for rows, keys in zip(*sizes, strict=True)))


def _heads_first(edges, *tensors):
    """Flash takes `[batch, tokens, heads, head_dim]`, and with documents `[tokens, heads, head_dim]`."""
    assert all(tensor.ndim == (4 if edges is None else 3) for tensor in tensors)
    return [(tensor if edges is None else tensor[None]).transpose(1, 2) for tensor in tensors]


def _tokens_first(edges, *tensors):
    return [(tensor.transpose(1, 2) if edges is None else tensor[0].transpose(0, 1)).contiguous() for tensor in tensors]


def flash(q, k, v, edges, key_edges, longest, _longest_key, dropout, causal, _debug, *, scale, **window):
    calls.append("flash" if edges is None else "flash with documents")
    assert dropout == 0
    q, k, v = _heads_first(edges, q, k, v)
    out, lse = _forward(q, k, v, scale, _flash_mask(q, k, edges, key_edges, longest, causal, **window))
    unused = torch.empty(0)
    return *_tokens_first(edges, out), lse if edges is None else lse[0], unused, unused, unused


def flash_backward(grad, q, k, v, out, lse, edges, key_edges, longest, _longest_key, *options, scale, **window):
    dropout, causal, random_state, _ = options
    assert dropout == 0 and random_state.dtype == torch.uint64 and lse.is_contiguous()
    grad, q, k, v, out = _heads_first(edges, grad, q, k, v, out)
    visible = _flash_mask(q, k, edges, key_edges, longest, causal, **window)
    return tuple(
        _tokens_first(edges, *_backward(grad, q, k, v, out, lse if edges is None else lse[None], scale, visible))
    )


def _dense_mask(q, k, bias, causal):
    """The other two operators line the first query up with the first key."""
    if bias is None:
        return _band(q.shape[2], k.shape[2], 0, -1, 0 if causal else -1)
    assert not causal and bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype and bias.stride(2) % 8 == 0
    return bias


def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
    calls.append("efficient")
    assert wants_lse and dropout == 0 and k.shape[1] == q.shape[1]
    out, lse = _forward(q, k, v, scale, _dense_mask(q, k, bias, causal))
    return out, F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf), torch.empty(0), torch.empty(0)


def efficient_backward(grad, q, k, v, bias, out, lse, _seed, _offset, dropout, wanted, causal=False, *, scale):
    assert dropout == 0 and wanted == [True, True, True, False] and k.shape[1] == q.shape[1]
    assert lse.is_contiguous() and lse.shape[2] % 32 == 0 and out.transpose(1, 2).is_contiguous()
    grads = _backward(grad, q, k, v, out, lse[..., : q.shape[2]], scale, _dense_mask(q, k, bias, causal))
    return *grads, torch.empty(0)


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
    calls.append("cudnn")
    assert bias is None and wants_lse and dropout == 0
    out, lse = _forward(q, k, v, scale, _dense_mask(q, k, None, causal))
    unused = torch.empty(0)
    return out, lse.unsqueeze(3), unused, unused, q.shape[2], k.shape[2], unused, unused, unused


def cudnn_backward(grad, q, k, v, out, lse, _seed, _offset, bias, edges, key_edges, *options, scale):
    queries, keys, dropout, causal = options
    assert bias is edges is key_edges is None and dropout == 0 and (queries, keys) == (q.shape[2], k.shape[2])
    # A plan is found by the strides of q, k and v, and then reads the others as they lay when it was built.
    assert lse.is_contiguous() and all(tensor.transpose(1, 2).is_contiguous() for tensor in (grad, out))
    assert lse.shape == (*q.shape[:3], 1)
    return tuple(_backward(grad, q, k, v, out, lse.squeeze(3), scale, _dense_mask(q, k, None, causal)))


@cache
def register():
    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("_flash_attention_forward", flash)
    library.impl("_flash_attention_backward", flash_backward)
    library.impl("_scaled_dot_product_efficient_attention", efficient)
    library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward)
    library.impl("_scaled_dot_product_cudnn_attention", cudnn)
    library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward)
    return library


@contextmanager
def attending_with(kernel, on_fixed_shapes=None):
    """Force the choice of kernel, on any device."""
    register()
    chosen = {False: kernel, True: on_fixed_shapes or kernel}
    forced = {"attention_kernel": cache(lambda *facts: chosen[facts[-1]])}
    with mock.patch.multiple(attention, **forced), mock.patch.multiple(choice, **forced):
        yield
