"""RMS norm over the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.choice import compiles
from ds_tp.kernels.forms import either, precise

_Grads = tuple[Tensor, Tensor | None]  # of the rows, and of the weight if it trains


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Scales by `offset + weight`, in fp32: in bf16, 1 + weight would lose the weight's bits."""
    if hidden_states.shape[-1] != len(weight):
        raise RuntimeError(f"A norm of size {len(weight)} was given a tensor of shape {tuple(hidden_states.shape)}.")
    if hidden_states.is_cuda and not (offset or compiles(hidden_states.device)):
        return F.rms_norm(hidden_states, weight.shape, weight, eps)  # torch has a fused kernel there
    return _RMSNorm.apply(hidden_states.reshape(-1, len(weight)), weight, eps, offset).view(hidden_states.shape)


def _formula(rows: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The result, and the factor that makes each row's mean square 1."""
    wide = precise(rows)
    scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / len(weight) + eps).rsqrt()
    return (wide * scale).mul_(offset + weight.to(wide.dtype)).to(rows.dtype), scale


def _backward_formula(grad: Tensor, rows: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool) -> _Grads:
    unit = rows * scale
    unit_grad = grad * (offset + weight.to(unit.dtype))
    along_unit = (unit_grad * unit).mean(-1, keepdim=True)
    rows_grad = (unit_grad - unit * along_unit) * scale
    return rows_grad.to(rows.dtype), (grad * unit).sum(0).to(weight.dtype) if trains else None


def _plain_backward(grad: Tensor, rows: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool) -> _Grads:
    """Half the passes over the rows that the formula makes when it is not fused."""
    unit, gain = rows * scale, offset + weight.to(scale.dtype)
    terms = grad * unit
    along_unit = (terms @ gain).unsqueeze(-1) / len(weight)
    rows_grad = (grad * gain).addcmul_(unit, along_unit, value=-1).mul_(scale)
    return rows_grad.to(rows.dtype), terms.sum(0).to(weight.dtype) if trains else None


_forward, _backward = either(_formula, _formula), either(_plain_backward, _backward_formula)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        result, scale = _forward(rows, weight, eps, offset)
        ctx.offset = offset
        ctx.save_for_backward(rows, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, ctx.offset, ctx.needs_input_grad[1]), None, None
