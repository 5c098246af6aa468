"""RMS norm over the last dimension."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.choice import compiles
from ds_tp.kernels.forms import compiled, maybe_compiled, precise

_TILE_ELEMENTS = 2**26
_Grads = tuple[Tensor, Tensor | None]  # of the rows, and of the weight if it trains


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise, and scale by `offset + weight` in fp32: in bf16, 1 + weight would lose the weight's low bits."""
    if hidden_states.shape[-1] != len(weight):
        raise RuntimeError(f"A norm of size {len(weight)} was given a tensor of shape {tuple(hidden_states.shape)}.")
    if hidden_states.is_cuda and hidden_states.dtype == weight.dtype and not (offset or compiles(hidden_states.device)):
        return F.rms_norm(hidden_states, weight.shape, weight, eps)  # torch has a fused kernel there
    return _RMSNorm.apply(hidden_states.reshape(-1, len(weight)), weight, eps, offset).view(hidden_states.shape)


def head_rms_norm(heads: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """`rms_norm` of a view into a wider tensor. It saves a copy, so that backward does not keep that one alive."""
    is_run_of_heads = heads.shape[3:] == weight.shape and heads.stride()[2:] == (len(weight), 1)
    if is_run_of_heads and not heads.is_contiguous() and compiles(heads.device):
        return _HeadNorm.apply(heads.flatten(0, 1), weight, eps, offset).view(heads.shape)
    return rms_norm(heads.contiguous(), weight, eps, offset)


def gated_rms_norm(hidden_states: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`rms_norm` times `silu(gate)`. Backward keeps only the inputs."""
    rows, gate = (each.reshape(-1, len(weight)) for each in (hidden_states, gate))
    return _GatedNorm.apply(rows, gate, weight, eps).view(hidden_states.shape)


def _formula(rows: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The result, and the factor that makes each row's mean square 1."""
    wide = precise(rows)
    scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / len(weight) + eps).rsqrt()
    return (wide * scale).mul_(offset + weight.to(wide.dtype)).to(rows.dtype), scale


def _copying_formula(heads: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor, Tensor]:
    rows = heads.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    return rows, *_formula(rows, weight, eps, offset)


def _backward_formula(grad: Tensor, rows: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool) -> _Grads:
    unit = rows * scale
    unit_grad = grad * (offset + weight.to(unit.dtype))
    along_unit = (unit_grad * unit).mean(-1, keepdim=True)
    rows_grad = (unit_grad - unit * along_unit) * scale
    return rows_grad.to(rows.dtype), (grad * unit).sum(0).to(weight.dtype) if trains else None


def _plain_backward(grad: Tensor, rows: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool) -> _Grads:
    """The gradients, in half as many passes over the rows as the formula takes when it is not fused."""
    unit, gain = rows * scale, offset + weight.to(scale.dtype)
    terms = grad * unit
    along_unit = (terms @ gain).unsqueeze(-1) / len(weight)
    rows_grad = (grad * gain).addcmul_(unit, along_unit, value=-1).mul_(scale)
    return rows_grad.to(rows.dtype), terms.sum(0).to(weight.dtype) if trains else None


def _gated_formula(rows: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, scale = _formula(precise(rows), weight, eps, 0.0)
    return normed.mul_(F.silu(precise(gate))).to(rows.dtype), scale


def _gated_backward_formula(
    grad: Tensor, rows: Tensor, gate: Tensor, weight: Tensor, scale: Tensor, trains: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows_grad, weight_grad = _backward_formula(grad * F.silu(precise(gate)), rows, weight, scale, 0.0, trains)
    gate_grad = torch.ops.aten.silu_backward(rows * scale * weight * grad, precise(gate))
    return rows_grad, gate_grad.to(gate.dtype), weight_grad


def _tiles(rows: Tensor) -> list[slice]:
    """Plain torch code makes several fp32 temporaries of what it is given, so it takes many rows a tile at a time."""
    height = max(1, _TILE_ELEMENTS // rows.shape[1])
    return [slice(start, start + height) for start in range(0, len(rows), height)]


def _tiled_forward(rows: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    if rows.numel() <= _TILE_ELEMENTS:
        return _formula(rows, weight, eps, offset)
    result, scale = torch.empty_like(rows), precise(rows.new_empty(len(rows), 1))
    for tile in _tiles(rows):
        result[tile], scale[tile] = _formula(rows[tile], weight, eps, offset)
    return result, scale


def _tiled_backward(grad: Tensor, rows: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool) -> _Grads:
    if rows.numel() <= _TILE_ELEMENTS:
        return _plain_backward(grad, rows, weight, scale, offset, trains)
    rows_grad, terms = torch.empty_like(rows), list[Any]()
    for tile in _tiles(rows):
        rows_grad[tile], term = _plain_backward(grad[tile], rows[tile], precise(weight), scale[tile], offset, trains)
        terms.append(term)
    return rows_grad, torch.stack(terms).sum(0).to(weight.dtype) if trains else None


_forward = maybe_compiled(_formula, plain=_tiled_forward)
_backward = maybe_compiled(_backward_formula, plain=_tiled_backward)
_copying_forward = compiled(_copying_formula)
_gated_forward, _gated_backward = maybe_compiled(_gated_formula), maybe_compiled(_gated_backward_formula)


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


class _HeadNorm(torch.autograd.Function):
    """One kernel reads `[tokens, heads, head_dim]`, and writes both the result and the copy as rows."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        rows, result, scale = _copying_forward(heads, weight, eps, offset)
        ctx.offset, ctx.shape = offset, heads.shape
        ctx.save_for_backward(rows, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows_grad, weight_grad = _backward(grad, *ctx.saved_tensors, ctx.offset, ctx.needs_input_grad[1])
        return rows_grad.view(ctx.shape), weight_grad, None, None


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        result, scale = _gated_forward(rows, gate, weight, eps)
        ctx.save_for_backward(rows, gate, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gated_backward(grad, *ctx.saved_tensors, ctx.needs_input_grad[2]), None
