"""CPU forms of the operators that torch has only on CUDA, or that take other arguments there."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table

from ds_tp.kernels.forms import precise
from tests.support.nccl import attention_operators

aten = torch.ops.aten


def _softmax(operator, scores, dim, half_to_float):
    return operator(scores.float() if half_to_float else scores, dim, False)


def _softmax_backward(operator, grad, output, dim, _input_dtype):
    return operator(grad, output, dim, output.dtype)


def _matmul_with_out_dtype(operator, *arguments, **options):
    *factors, dtype = arguments
    return operator(*(factor.to(dtype) for factor in factors), **options)


def _matmul(operator, *factors, **options):
    """Many CPUs multiply in 16 bits a hundred times slower. The result is rounded as it is filled in."""
    return operator(*map(precise, factors), **options)


def _flash_sdpa(q, k, v, dropout=0.0, causal=False, _debug=False, *, scale=None):
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout, causal, scale=scale)
    return out, lse, *[None] * 7


def _flash_sdpa_backward(grad, q, k, v, out, lse, _edges, _key_edges, _q, _k, dropout, causal, *_seed, scale=None):
    return _efficient_sdpa_backward(grad, q, k, v, None, out, lse, None, None, dropout, None, causal, scale=scale)[:3]


def _efficient_sdpa(q, k, v, bias, _wants_lse, dropout=0.0, causal=False, *, scale=None):
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout, causal, attn_mask=bias, scale=scale)
    return out, F.pad(lse, (0, -lse.shape[2] % 32), value=math.inf), None, None


def _efficient_sdpa_backward(grad, q, k, v, bias, out, lse, _seed, _offset, dropout, _wanted, causal=False, scale=None):
    tensors = grad, q, k, v, out, lse[..., : q.shape[2]]
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *backward(*tensors, dropout, causal, attn_mask=bias, scale=scale), None


REPLACED = {
    aten._scaled_dot_product_flash_attention.default: _flash_sdpa,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_sdpa_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient_sdpa,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_sdpa_backward,
    aten._flash_attention_forward.default: attention_operators.flash,
    aten._flash_attention_backward.default: attention_operators.flash_backward,
    aten.histc.default: lambda values, *bins, **limits: aten.histc(values.float(), *bins, **limits),
    aten.log_sigmoid_forward.default: lambda values: (aten.log_sigmoid_forward(values)[0], None),
    aten.log_sigmoid_backward.default: lambda grad, values, _buffer: grad * torch.sigmoid(-values),
    aten.mm.dtype: partial(_matmul_with_out_dtype, torch.mm),
    aten.mm.dtype_out: partial(_matmul_with_out_dtype, torch.mm),
    aten.addmm.dtype: partial(_matmul_with_out_dtype, torch.addmm),
    aten.addmm.dtype_out: partial(_matmul_with_out_dtype, torch.addmm),
}
REPLACED |= {each: partial(_matmul, each) for each in (aten.mm.default, aten.bmm.default, aten.addmm.default)}
REPLACED |= {each: partial(_softmax, each) for each in (aten._softmax.default, aten._log_softmax.default)}
REPLACED |= {
    each: partial(_softmax_backward, each)
    for each in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
}
REPLACED |= {
    each: decomposition_table[each] for each in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
}
