"""Soft-capped attention, in kernels that torch's FlexAttention compiles.

`flex_attention` gives its backward only through autograd, which would keep every hop's keys, and which knows only that
hop's output. So we call the two operators behind it, as we do FlashAttention's.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention

from ds_tp.kernels.attention.block_mask import BLOCK, BlockMask
from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads
from ds_tp.kernels.forms import compiled, precise

operators = torch.ops.higher_order

_LN_2 = math.log(2)  # the operators' log-sum-exp is in base 2
_OPTIONS = {  # what `flex_attention` gives them
    "BACKEND": "TRITON",
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
}
_SMALL_TILES = {f"BLOCK_{side}": 32 for side in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_stages": 1}


@dataclass(frozen=True)
class FlexAttention(AttentionKernel):
    """Attends to all tokens in one call, with a block mask, so no shape depends on the documents or the hop.

    `small_tiles` is for where torch's own tile sizes need more shared memory than the card has.
    """

    softcap: float
    small_tiles: bool = False

    name = "FlexAttention"
    takes_block_mask = True
    head_dim_multiple = 16

    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        assert tile.mask is not None
        blocks = (_by_block(tensor, tile.mask) for tensor in (q, k, v))
        out, lse = _forward(self.softcap, scale, self.small_tiles, *blocks, *tile.mask)
        return _by_row(out, q), _by_row(lse * _LN_2, q)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        assert tile.mask is not None
        blocks = (_by_block(tensor, tile.mask) for tensor in (q, k, v, out, grad))
        # The kernel ignores the log-sum-exp's strides. It is laid out here, since the compiler drops a `contiguous()`.
        by_head = _by_block(lse, tile.mask).permute(2, 0, 1).flatten() / _LN_2
        dq, dk, dv = _backward(self.softcap, scale, self.small_tiles, by_head, *blocks, *tile.mask)
        return _by_row(dq, q), _by_row(dk, q), _by_row(dv, q)


def _by_block(tensor: Tensor, mask: BlockMask) -> Tensor:
    """Rows end to end, as `[blocks, BLOCK, ...]`. The compiler then knows that no block needs a bounds check."""
    tensor = tensor.flatten(0, 1)
    if padding := len(mask.start) - len(tensor):
        tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, padding))
    return tensor.contiguous().unflatten(0, (-1, BLOCK))


def _by_row(tensor: Tensor, like: Tensor) -> Tensor:
    """Convert the operators' `[1, heads, padded tokens, ...]` back to `[batch, tokens, heads, ...]`."""
    return tensor[0].transpose(0, 1)[: like.shape[:2].numel()].unflatten(0, like.shape[:2])


# Dynamo cannot follow a direct call of these operators. The stages of the compiler after it can.
@torch.compiler.allow_in_graph
def _attend(softcap: float, scale: float, small_tiles: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = map(_heads_first, tensors[:3])
    out, lse, _ = operators.flex_attention(q, k, v, partial(_cap, softcap), *_masking(scale, small_tiles, tensors[3:]))
    return out, lse


@torch.compiler.allow_in_graph
def _attend_backward(softcap: float, scale: float, small_tiles: bool, lse: Tensor, *tensors: Tensor) -> Grads:
    q, k, v, out, grad = map(_heads_first, tensors[:5])
    lse = lse.view(q.shape[:3])
    cap, masking = (partial(_cap, softcap), partial(_cap_backward, softcap)), _masking(scale, small_tiles, tensors[5:])
    dq, dk, dv, _ = operators.flex_attention_backward(
        q, k, v, precise(out), lse, grad, torch.zeros_like(lse), *cap, *masking
    )
    return dq, dk, dv


# The lambdas give Dynamo a frame in which it meets those two as calls.
_forward = compiled(lambda *arguments: _attend(*arguments))
_backward = compiled(lambda *arguments: _attend_backward(*arguments))


def _heads_first(blocks: Tensor) -> Tensor:
    return blocks.flatten(0, 1).transpose(0, 1).unsqueeze(0)


def _masking(scale: float, small_tiles: bool, tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """The last arguments of both operators: the mask, the scale, options, and the tensors of the cap and the mask."""
    tables = BlockMask(*tensors)._asdict()
    start, stop = tables.pop("start"), tables.pop("stop")
    blocks = tables["kv_num_blocks"].shape[0]
    for name, table in tables.items():
        tables[name] = table.view(1, 1, blocks, -1) if name.endswith("indices") else table.view(1, 1, blocks)
    sparse = flex_attention.BlockMask(
        seq_lengths=(BLOCK * blocks, BLOCK * blocks),
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=_is_visible,  # type: ignore[arg-type]
        **tables,
    )
    return sparse.as_tuple(), scale, _OPTIONS | (_SMALL_TILES if small_tiles else {}), (), (start, stop)


def _is_visible(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    return (start[query] <= key) & (key < stop[query])


def _cap(softcap: float, score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
    return torch.tanh(score * (1 / softcap)) * softcap


def _cap_backward(
    softcap: float, score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor, grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `_cap`'s tensors."""
    tanh = torch.tanh(score * (1 / softcap))
    return [grad * (1 - tanh * tanh), None, None, None, None]
