"""Causal attention across the cp ranks, in whichever mode the batch was split for."""

import math
from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm.meter import count_work
from ds_tp.context_parallel.look_ahead import MutualSpan
from ds_tp.context_parallel.ring import AttentionCache, Ring
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.context_parallel.ulysses import ulysses_attention, ulysses_local_heads
from ds_tp.kernels.attention.plain import PlainAttention
from ds_tp.kernels.choice import attention_kernel, cap_or_dropout_kernel
from ds_tp.sharding.random import draw_seed
from ds_tp.tensor_parallel.functional import autocast_dtype


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    split: SequenceSplit,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    dropout_seed: int | None = None,
    sinks: Tensor | None = None,
    cache: AttentionCache | None = None,
    mutual_spans: Iterable[MutualSpan] = (),
) -> Tensor:
    """Attend within each document. All tensors are `[batch, this rank's tokens, heads, head_dim]`.

    `k` and `v` may have fewer heads than `q`, and `v` may have another head size.

    Args:
        window: the number of tokens that each token sees, itself included.
        softcap: scores become `softcap * tanh(scores / softcap)`.
        dropout: the probability of dropping an attention weight.
        dropout_seed: decides the masks, together with the cp rank. By default it is drawn from torch's CPU generator.
            Give each call a new one, and a different one to each tp or dp rank whose mask should differ.
        sinks: `[heads]`, one more logit in each head's softmax, which has no value. As with any weight, the cp ranks'
            gradients add up to the full gradient.
        cache: may supply the result of an earlier, equal call. It must do so on all cp ranks or on none.
        mutual_spans: disjoint spans in which each token also sees all the later ones, whatever the window.
    """
    _check_shapes(q, k, v, split, sinks)
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it must be at least 1.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}; it must be at least 0 and below 1.")
    if dtype := autocast_dtype(q):  # as torch's attention does; rotary positions may have left q and k in fp32
        q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    value_dim, head_dim = v.shape[3], max(q.shape[3], v.shape[3])

    spans = tuple(mutual_spans)
    if (softcap or dropout) and not q.is_meta:  # meta tensors have no scores to cap or drop
        kernel = cap_or_dropout_kernel(q.device, q.dtype, head_dim, softcap, dropout)
        kernel = PlainAttention(softcap, dropout) if spans and kernel.takes_block_mask else kernel
    else:
        # Only training meets the same shapes again and again.
        fixed_shapes = q.requires_grad and not (split.is_packed or spans) and (window is None or window >= split.length)
        kernel = attention_kernel(q.device, q.dtype, head_dim, fixed_shapes)
    if dropout and dropout_seed is None:
        dropout_seed = draw_seed()
    ring = Ring(split, kernel, window, scale, dropout_seed if dropout else None, cache, spans)
    if sinks is not None and split.ulysses_size > 1:
        heads = ulysses_local_heads(q.shape[2], k.shape[2], split).query
        sinks = sinks[heads.start : heads.stop]

    def attend(*qkv: Tensor) -> Tensor:
        padded = (_padded(tensor, head_dim + -head_dim % kernel.head_dim_multiple) for tensor in qkv)
        # The CPU kernel silently misreads any other stride in the last dimension.
        q, k, v = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in padded)
        count_work("attention", lambda: 4 * q.shape[2] * head_dim * split.pairs(window))
        out = ring.attend(q, k, v, sinks)
        return out if out.shape[3] == value_dim else out[..., :value_dim]

    # The kernels and the messages take one head size. Zeros change no score, and give columns that are cut off.
    q, k, v = (_padded(tensor, head_dim) for tensor in (q, k, v))
    return ulysses_attention(q, k, v, split, attend) if split.ulysses_size > 1 else attend(q, k, v)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, split: SequenceSplit, sinks: Tensor | None) -> None:
    if q.ndim != 4 or q.shape[:2] != split.local_shape:
        raise ValueError(f"q has shape {tuple(q.shape)}, but this rank's [batch, tokens] is {split.local_shape}.")
    if k.shape[:-1] != v.shape[:-1] or k.shape != (*q.shape[:2], k.shape[2], q.shape[3]) or q.shape[2] % k.shape[2]:
        raise ValueError(f"k {tuple(k.shape)} and v {tuple(v.shape)} do not go with q {tuple(q.shape)}.")
    if sinks is not None and sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}, but q has {q.shape[2]} heads.")


def _padded(tensor: Tensor, head_dim: int) -> Tensor:
    return tensor if tensor.shape[3] == head_dim else F.pad(tensor, (0, head_dim - tensor.shape[3]))
