"""cuDNN's attention, for blocks whose shapes come again at every step."""

import torch
from torch import Tensor

from ds_tp.kernels.attention.flash import CudaFlash
from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads, transposed

aten = torch.ops.aten

MAX_PLANS = 8  # a ring has three shapes
TOKEN_MULTIPLE = 128  # cuDNN's tile


class CudaCudnn(AttentionKernel):
    """cuDNN's kernel, which supports neither a window nor packed documents.

    cuDNN builds a plan for each shape, which takes as long as many steps. So only the first few shapes get one,
    and the others go to FlashAttention.
    """

    name = "cuDNN attention"
    head_dim_multiple = 8

    def __init__(self) -> None:
        self._flash = CudaFlash()
        self._planned: set[tuple[torch.Size, torch.Size, bool]] = set()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        if not self._has_plan(q, k, tile):
            return self._flash.forward(q, k, v, tile, scale)
        kernel = aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = kernel(*_laid_out(q, k, v), None, True, 0.0, tile.causal, scale=scale)
        return out.transpose(1, 2), lse.squeeze(3).transpose(1, 2)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        if not self._has_plan(q, k, tile):
            return self._flash.backward(grad, q, k, v, out, lse, tile, scale)
        tensors = *_laid_out(grad, q, k, v, out), lse.transpose(1, 2).contiguous().unsqueeze(3)
        no_seed = q.new_empty((), dtype=torch.long)
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, no_seed, no_seed, None, None, None, q.shape[1], k.shape[1], 0.0, tile.causal, scale=scale
        )
        dq, dk, dv = transposed(*grads)
        return dq, dk, dv

    def _has_plan(self, q: Tensor, k: Tensor, tile: AttentionTile) -> bool:
        shapes = q.shape, k.shape, tile.causal
        if len(self._planned) < MAX_PLANS and q.shape[1] % TOKEN_MULTIPLE == k.shape[1] % TOKEN_MULTIPLE == 0:
            self._planned.add(shapes)
        return shapes in self._planned


def _laid_out(*tensors: Tensor) -> list[Tensor]:
    """Give all tensors one memory layout, since torch looks a plan up by the strides of q, k and v alone."""
    return transposed(*(tensor.contiguous() for tensor in tensors))
