"""FlashAttention on CUDA."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads

aten = torch.ops.aten


class CudaFlash(AttentionKernel):
    """FlashAttention, for bf16 and fp16. It supports grouped kv heads, sliding windows and packed documents."""

    packs_documents = True
    head_dim_multiple = 8

    @property
    def name(self) -> str:  # type: ignore[override]
        """torch puts the version that was activated behind the same two operators."""
        return f"FlashAttention-{(current_flash_attention_impl() or 'FA2').removeprefix('FA')}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        sizes, options = self._arguments(q, k, tile, scale)
        out, lse, *_ = aten._flash_attention_forward(*self._laid_out(tile, q, k, v), *sizes, False, **options)
        return out.view(q.shape), lse.T.unflatten(0, q.shape[:2]) if tile.documents else lse.transpose(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        sizes, options = self._arguments(q, k, tile, scale)
        lse = (lse.flatten(0, 1).T if tile.documents else lse.transpose(1, 2)).contiguous()
        dropout_state = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        tensors = self._laid_out(tile, grad, q, k, v, out)
        dq, dk, dv = aten._flash_attention_backward(*tensors, lse, *sizes, *dropout_state, **options)
        return dq.view(q.shape), dk.view(k.shape), dv.view(v.shape)

    @staticmethod
    def _laid_out(tile: AttentionTile, *tensors: Tensor) -> list[Tensor]:
        return [tensor.flatten(0, 1) if tile.documents else tensor for tensor in tensors]

    @staticmethod
    def _arguments(q: Tensor, k: Tensor, tile: AttentionTile, scale: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if tile.documents:
            edges, longest = tile.documents
            sizes: tuple[Any, ...] = edges, edges, longest, longest
        else:
            sizes = None, None, q.shape[1], k.shape[1]
        # This kernel lines the last query up with the last key; -1 is no limit.
        left = -1 if tile.window_left is None else tile.window_left + k.shape[1] - q.shape[1]
        options = {"scale": scale, "window_size_left": left, "window_size_right": 0 if tile.causal else -1}
        return (*sizes, 0.0, tile.causal), options
