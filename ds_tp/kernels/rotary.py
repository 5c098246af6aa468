"""Rotary positions, in the half-split form that transformers uses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_tp.kernels.forms import maybe_compiled


class Rotation(NamedTuple):
    """The angles' cosines and sines, each `[batch x tokens, 1, head_dim / 2]`."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def from_tables(cls, cos: Tensor, sin: Tensor) -> "Rotation":
        """Build it from transformers' tables, whose two halves are equal."""
        return cls(*(table.chunk(2, -1)[0].flatten(0, 1).unsqueeze(1) for table in (cos, sin)))

    def apply(self, heads: Tensor) -> Tensor:
        """`heads` is `[batch, tokens, heads, head_dim]`."""
        return _Rotate.apply(heads, *self)


def apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, ...]:
    """Replaces transformers' `apply_rotary_pos_emb`. Features beyond the tables' width are not rotated."""
    rotation, width = Rotation.from_tables(cos, sin), cos.shape[-1]

    def rotated(heads: Tensor) -> Tensor:
        if heads.shape[-1] == width:
            return rotation.apply(heads)
        return torch.cat([rotation.apply(heads[..., :width]), heads[..., width:]], -1)

    return tuple(rotated(each.movedim(unsqueeze_dim, 2)).movedim(2, unsqueeze_dim) for each in (q, k))


def _formula(heads: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - sign * second * sin, second * cos + sign * first * sin], -1)


def _plain(heads: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    halves = heads.unflatten(-1, (2, -1))
    rotated = torch.empty_like(heads, memory_format=torch.contiguous_format)
    first, second = torch.mul(halves, cos.unsqueeze(-2), out=rotated.view(halves.shape)).unbind(-2)
    first.addcmul_(halves[..., 1, :], sin, value=-sign)
    second.addcmul_(halves[..., 0, :], sin, value=sign)
    return rotated


_rotate = maybe_compiled(_formula, plain=_plain)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads.flatten(0, 1), cos, sin, 1).view(heads.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(grad.flatten(0, 1), *ctx.saved_tensors, -1).view(grad.shape), None, None
