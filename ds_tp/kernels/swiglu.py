"""`silu(gate) * up`, from the two side by side."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.forms import either

aten = torch.ops.aten


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_and_up.reshape(-1, gate_and_up.shape[-1])).view(*gate_and_up.shape[:-1], -1)


def _formula(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def _backward_formula(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return torch.cat([aten.silu_backward(grad * up, gate), grad * F.silu(gate)], -1)


def _plain_backward(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    """Writes both halves in place, where the formula would join them with a copy."""
    both = torch.empty_like(gate_and_up)
    (gate, up), (gate_grad, up_grad) = gate_and_up.chunk(2, -1), both.chunk(2, -1)
    aten.silu.out(gate, out=up_grad).mul_(grad)
    aten.silu_backward(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
    return both


_forward, _backward = either(_formula, _formula), either(_plain_backward, _backward_formula)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        return _forward(gate_and_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _backward(grad, *ctx.saved_tensors)
