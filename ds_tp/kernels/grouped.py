"""Grouped matmuls: one call multiplies each expert's rows by that expert's matrix.

Rows are sorted by expert, and `ends[i]` is where those of expert i end.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.forms import maybe_compiled
from ds_tp.kernels.packed import decoded

_ALIGNMENT = 16  # bytes; torch asks it of each operand's address and strides


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply `[rows, in]` by `[experts, in, out]`."""
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    return F.grouped_mm(_aligned(rows), _aligned(decoded(matrices)), offs=ends)


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor, idle: Sequence[int] | None = None) -> Tensor:
    """`left.T @ right` for each expert's rows, stacked: the gradient of the matrices.

    It is zero for an expert with no rows. `idle` lists those, where the host knows them.
    """
    if not len(left):
        return left.new_zeros(len(ends), left.shape[1], right.shape[1])
    result = F.grouped_mm(_aligned(left).T, _aligned(right), offs=ends).contiguous()
    if _writes_empty_groups(result.device):
        return result
    if idle is None:
        return result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    for expert in idle:
        result[expert].zero_()
    return result


def grouped_sum(rows: Tensor, ends: Tensor, idle: Sequence[int] | None = None) -> Tensor:
    """The sum of each expert's rows. A matmul adds them up in fp32, where CUDA's `index_add` would round each step."""
    ones = torch.ones(len(rows), _ALIGNMENT // rows.itemsize, dtype=rows.dtype, device=rows.device)
    return grouped_outer(ones, rows, ends, idle)[:, 0].contiguous()


def row_biases(bias: Tensor, ends: Tensor, positions: Tensor) -> Tensor:
    """Look up the bias of the expert to which each of these row positions belongs."""
    return bias.index_select(0, torch.bucketize(positions.to(ends.dtype), ends, right=True))


def biased(rows: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """Each row plus its expert's bias, if there is one."""
    if bias is None or ends is None:
        return rows
    return rows + row_biases(bias, ends, torch.arange(len(rows), device=rows.device))


add_biases = maybe_compiled(biased)


@cache
def _writes_empty_groups(device: torch.device) -> bool:
    """Whether an expert with no rows gets zeros. It does on CPUs and on Hopper; Blackwell has left garbage."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) <= (9, 0)


def _aligned(tensor: Tensor) -> Tensor:
    """The same values, aligned as the grouped matmul needs. The widths of real models need no copy."""
    if tensor.stride(-1) != 1 and tensor.stride(-2) == 1:
        return _aligned(tensor.mT).mT
    unit, width = _ALIGNMENT // tensor.itemsize, tensor.shape[-1]
    if tensor.is_contiguous() and not (width % unit or tensor.storage_offset() % unit):
        return tensor
    return F.pad(tensor, (0, -width % unit)).clone(memory_format=torch.contiguous_format)[..., :width]
