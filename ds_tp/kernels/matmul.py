"""A linear layer's three matmuls. The parallel layers and the loss multiply by their weights only through these.

    forward   outputs = inputs @ weight.T
    dgrad     inputs_grad = outputs_grad @ weight
    wgrad     weight_grad = outputs_grad.T @ inputs

A weight is `[out, in]`, and activations are `[tokens, features]`. `grouped.py` has the same for stacks of experts.
A packed weight is decoded when a `Matmul` is prepared, and its values go with that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ds_tp.kernels.forms import precise
from ds_tp.kernels.packed import PackedWeight, decoded, decoded_stack

LIES_APART = "ds_tp_lies_apart"
"""An attribute of parameters that are `stacked` with each other, though others come between them in the model."""


class Matmul(NamedTuple):
    """A multiplication by a layer's weights. It is prepared once, and may then run on several pieces of the tokens."""

    matrix: Tensor

    @property
    def width(self) -> int:
        """The number of features in the result."""
        return self.matrix.shape[1]

    def __call__(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """`rows` and `out` may also be `[batch, tokens, features]`, with any stride between their batches."""
        if rows.ndim == 3:
            return torch.bmm(rows, self.matrix.expand(len(rows), -1, -1), out=out)
        return torch.mm(rows, self.matrix, out=out)


def forward(*weights: Tensor) -> Matmul:
    """The matmul from the inputs to the outputs of all these weights, side by side."""
    return Matmul(stacked(weights).T)


def dgrad(*weights: Tensor) -> Matmul:
    """The matmul from the gradient of those outputs to the gradient of the inputs."""
    return Matmul(stacked(weights))


def wgrad(outputs_grad: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of the weights, stacked."""
    return outputs_grad.T @ inputs


def accumulate_wgrad(total: Tensor | None, outputs_grad: Tensor, inputs: Tensor) -> Tensor:
    """Add a wgrad to `total`, in place and in fp32 at least: a bf16 sum would drop the later terms' low bits."""
    grad = outputs_grad.T
    if grad.is_cuda and grad.itemsize == 2:  # cuBLAS adds a 16-bit product straight into an fp32 matrix
        if total is None:
            return torch.mm(grad, inputs, out_dtype=torch.float32)
        return torch.addmm(total, grad, inputs, out_dtype=torch.float32, out=total)
    if total is None:
        return precise(grad @ inputs)
    return total.addmm_(grad, inputs) if total.dtype == grad.dtype else total.add_(grad @ inputs)


def stacked(weights: Sequence[Tensor]) -> Tensor:
    """Stack the weights into one matrix. It is a view if they are adjacent in memory, as `initialize` puts them."""
    first = weights[0]
    if len(weights) == 1:
        return decoded(first)
    if any(isinstance(weight, PackedWeight) for weight in weights):
        return decoded_stack(weights)
    adjacent = all(
        before.is_contiguous()
        and after.is_contiguous()
        and before.untyped_storage() is after.untyped_storage()
        and before.storage_offset() + before.numel() == after.storage_offset()
        for before, after in pairwise(weights)
    )
    if not adjacent:
        return torch.cat(list(weights))
    return first.as_strided((sum(map(len, weights)), first.shape[1]), (first.shape[1], 1))
