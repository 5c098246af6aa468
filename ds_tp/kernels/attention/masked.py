"""The kernels that take a window as a mask: the CPU's, and the memory-efficient one on CUDA."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads, transposed

aten = torch.ops.aten

MASK_TILE = 256
_CPU_KEY_TILE = 512  # the CPU kernel skips masked keys only in runs of this many
_CPU_CAUSAL_TILE = 128


class _MaskedKernel(AttentionKernel):
    """A kernel with no support for windows. It gets an additive mask, for one strip of queries at a time."""

    @abstractmethod
    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Here and in `_backward`, heads come before tokens."""

    @abstractmethod
    def _backward(self, tensors: list[Tensor], mask: Tensor | None, causal: bool, scale: float) -> Grads:
        """`tensors` are grad, q, k, v, out and lse."""

    def _strip(self, tile: AttentionTile, queries: int) -> int | None:
        """The number of queries in a strip, or None for a single call with no mask."""
        return None if tile.window_left is None else MASK_TILE

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        results = []
        for queries, keys, mask in strips(q, k, tile, self._strip(tile, q.shape[1])):
            strip_q, strip_k, strip_v = transposed(q[:, queries], k[:, keys], v[:, keys])
            results.append(self._forward(strip_q, strip_k, strip_v, mask, tile.causal and mask is None, scale))
        out, lse = results[0] if len(results) == 1 else (torch.cat(parts, 2) for parts in zip(*results, strict=True))
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        size = self._strip(tile, q.shape[1])
        if size is None:
            dq, dk, dv = transposed(*self._backward(transposed(grad, q, k, v, out, lse), None, tile.causal, scale))
            return dq, dk, dv
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k, dtype=lse.dtype), torch.zeros_like(v, dtype=lse.dtype)
        for queries, keys, mask in strips(q, k, tile, size):
            strip = grad[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], lse[:, queries]
            dq[:, queries], strip_dk, strip_dv = transposed(*self._backward(transposed(*strip), mask, False, scale))
            dk[:, keys] += strip_dk
            dv[:, keys] += strip_dv
        return dq, dk, dv


def strips(q: Tensor, k: Tensor, tile: AttentionTile, size: int | None) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Runs of `size` queries, each with the keys that any of them sees, and the additive mask between the two."""
    if size is None:
        yield slice(None), slice(None), None
        return
    window_left = q.shape[1] if tile.window_left is None else tile.window_left
    for start in range(0, q.shape[1], size):
        stop = min(start + size, q.shape[1])
        keys = slice(max(0, start - window_left), stop if tile.causal else k.shape[1])
        width = keys.stop - keys.start
        # CUDA's kernel wants each row of the mask to start on a multiple of 16 elements.
        blocked = q.new_full((stop - start, math.ceil(width / 16) * 16), -math.inf)
        diagonal = start - keys.start
        mask = blocked.tril(diagonal - window_left - 1)
        if tile.causal:
            mask += blocked.triu(diagonal + 1)
        yield slice(start, stop), keys, mask[:, :width]


class CpuFlash(_MaskedKernel):
    name = "CPU flash attention"

    def _strip(self, tile: AttentionTile, queries: int) -> int | None:
        is_short = tile.causal and 2 * _CPU_CAUSAL_TILE < queries <= _CPU_KEY_TILE
        return _CPU_CAUSAL_TILE if is_short else super()._strip(tile, queries)

    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)

    def _backward(self, tensors: list[Tensor], mask: Tensor | None, causal: bool, scale: float) -> Grads:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(*tensors, 0.0, causal, attn_mask=mask, scale=scale)


class CudaEfficient(_MaskedKernel):
    """The memory-efficient kernel, for fp32 and for GPUs before Ampere. It needs a kv head for each query head."""

    name = "memory-efficient attention"
    head_dim_multiple = 8

    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        k, v, bias = self._expanded(q, k, v, mask)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, causal, scale=scale)
        return out, lse[..., : q.shape[2]]

    def _backward(self, tensors: list[Tensor], mask: Tensor | None, causal: bool, scale: float) -> Grads:
        grad, q, k, v, out, lse = tensors
        kv_heads = k.shape[1]
        k, v, bias = self._expanded(q, k, v, mask)
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        lse = F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf).contiguous()  # as the forward kernel pads it
        no_seed = torch.zeros((), dtype=torch.long, device="meta" if q.is_meta else "cpu")
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, bias, out, lse, no_seed, no_seed, 0.0, [True, True, True, False], causal, scale=scale
        )
        return dq, dk.unflatten(1, (kv_heads, -1)).sum(2), dv.unflatten(1, (kv_heads, -1)).sum(2)

    @staticmethod
    def _expanded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        group = q.shape[1] // k.shape[1]
        bias = None if mask is None else mask.expand(*q.shape[:2], *mask.shape)
        return k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), bias
