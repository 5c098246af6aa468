"""Attention from matmuls, for what torch's fused kernels lack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads
from ds_tp.kernels.attention.masked import strips

CPU_STRIP = 64  # few queries, so that their scores stay in the cache
GPU_STRIP = 256
_LOG2_E = math.log2(math.e)


class _Strip(NamedTuple):
    """Its tensors are `[batch x kv heads, queries x query heads per kv head, keys]`, and the next strip reuses them."""

    queries: slice
    keys: slice
    scores: Tensor  # under a soft cap, the tanh
    logits: Tensor  # capped and masked, in base 2
    kept: Tensor | None  # dropout's factors


@dataclass(frozen=True)
class PlainAttention(AttentionKernel):
    """Attention with a soft cap or dropout, on any device. It works in fp32 at least, a strip of queries at a time.

    The log-sum-exp is of the scores before dropout, so tiles merge as they do without it.
    """

    softcap: float | None = None
    dropout: float = 0.0

    name = "plain attention"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        shape, kv_heads = q.shape, k.shape[2]
        q, k, v = (_by_kv_head(tensor, kv_heads) for tensor in (q, k, v))
        out, lse = torch.zeros_like(q), q.new_empty(*q.shape[:3], 1)
        for queries, keys, _, logits, kept in self._strips(q, k, tile, scale):
            top = logits.amax(2, keepdim=True)
            weights = logits.sub_(top).exp2_()
            total = weights.sum(2, keepdim=True)
            if kept is not None:
                weights *= kept
            _rows(out, queries).baddbmm_(weights, v[:, keys, 0]).div_(total)
            _rows(lse, queries).copy_(total.log_().add_(top, alpha=1 / _LOG2_E))
        return _by_token(out, shape[0]), _by_token(lse, shape[0]).squeeze(3)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        batch, kv_heads = len(q), k.shape[2]
        along_out = (grad.to(lse.dtype) * out).sum(3, keepdim=True)
        tensors = grad, q, k, v, along_out, lse.unsqueeze(3) * _LOG2_E
        grad, q, k, v, along_out, lse = (_by_kv_head(tensor, kv_heads) for tensor in tensors)
        dq, dk, dv = (torch.zeros_like(tensor) for tensor in (q, k, v))
        for queries, keys, scores, logits, kept in self._strips(q, k, tile, scale):
            weights, strip_grad = logits.sub_(_rows(lse, queries)).exp2_(), _rows(grad, queries)
            scores_grad = torch.bmm(strip_grad, v[:, keys, 0].mT, out=torch.empty_like(weights))
            if kept is not None:
                scores_grad *= kept
            scores_grad.sub_(_rows(along_out, queries)).mul_(weights)
            if self.softcap is not None:
                torch.ops.aten.tanh_backward(scores_grad, scores, grad_input=scores_grad)
            dv[:, keys, 0].baddbmm_((weights if kept is None else weights.mul_(kept)).mT, strip_grad)
            dk[:, keys, 0].baddbmm_(scores_grad.mT, _rows(q, queries), alpha=scale)
            _rows(dq, queries).baddbmm_(scores_grad, k[:, keys, 0], alpha=scale)
        return _by_token(dq, batch), _by_token(dk, batch), _by_token(dv, batch)

    def _strips(self, q: Tensor, k: Tensor, tile: AttentionTile, scale: float) -> Iterator[_Strip]:
        """Yield the strips. Forward and backward both use this, and so draw the same dropout masks."""
        size, cap = CPU_STRIP if q.is_cpu else GPU_STRIP, self.softcap or 1.0
        generator = torch.Generator("cpu" if q.is_meta else q.device).manual_seed(tile.dropout_seed)
        scratch = q.new_empty(3 if self.dropout else 2, q[:, :size, :, 0].numel() * k.shape[1])
        for queries, keys, mask in strips(q, k, tile, size):
            assert mask is not None
            strip_q, strip_k = _rows(q, queries), k[:, keys, 0]
            shape = *strip_q.shape[:2], strip_k.shape[1]
            scores, logits, *spare = (buffer[: math.prod(shape)].view(shape) for buffer in scratch)
            scores.baddbmm_(strip_q, strip_k.mT, beta=0, alpha=scale / cap)
            if self.softcap is not None:
                scores.tanh_()
            by_query = *q[:, queries].shape[:3], shape[2]
            torch.add(mask.unsqueeze(1), scores.view(by_query), alpha=cap * _LOG2_E, out=logits.view(by_query))
            kept = spare[0].bernoulli_(1 - self.dropout, generator=generator).div_(1 - self.dropout) if spare else None
            yield _Strip(queries, keys, scores, logits, kept)


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """To `[batch x kv heads, tokens, heads per kv head, width]`: one matmul then serves all heads that share keys."""
    grouped = tensor.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    return grouped.contiguous().to(torch.promote_types(tensor.dtype, torch.float32)).flatten(0, 1)


def _by_token(tensor: Tensor, batch: int) -> Tensor:
    return tensor.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)


def _rows(tensor: Tensor, queries: slice) -> Tensor:
    return tensor[:, queries].view(len(tensor), -1, tensor.shape[3])
