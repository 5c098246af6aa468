"""The balancing loss of each sequence, and the experts' loads.

A sequence's loss needs two sums for each expert, over all its tokens and layers: how often the expert was chosen, and
its router probability. A rank adds up those of its local tokens, as `[2, sequences, experts]`, and passes them from
stage to stage. The ranks' sums meet only at the end.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.kernels.router import choice_and_probability_sums
from ds_tp.tensor_parallel.functional import autocast_dtype
from ds_tp.tensor_parallel.mappings import leave_parallel


def router_sums(logits: Tensor, choices: Tensor, membership: Tensor) -> Tensor:
    """The two sums of one layer. `membership` is `[sequences, tokens]`: 1 for each real token of a sequence."""
    with torch.autocast(logits.device.type, enabled=False) if autocast_dtype(logits) else nullcontext():
        return choice_and_probability_sums(logits, choices, membership)


def balancing_terms(sums: Tensor, top_k: int, tp_pg: ProcessGroup, sequence_pg: ProcessGroup) -> Tensor:
    """This rank's term of each sequence's loss. With even loads, the terms of `sequence_pg` add up to `top_k`."""
    counts, probabilities = leave_parallel(sums, tp_pg, "all_reduce")
    counts = collectives.all_reduce(counts.detach().clone(), sequence_pg)()
    decisions = (counts.sum(1) / top_k).clamp(min=1)  # tokens x layers
    return counts.shape[1] * (counts * probabilities).sum(1) / decisions.square()


def attach(hidden_states: Tensor, sums: Tensor) -> Tensor:
    """Join both into one tensor for the next stage. With two, DeepSpeed would run backward twice."""
    return _Attach.apply(hidden_states, sums)


def detach(attached: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Split what `attach` joined into the hidden states and the sums, which have this shape."""
    return _Detach.apply(attached, shape)


def _joined(hidden_states: Tensor, sums: Tensor) -> Tensor:
    """Append the sums' fp32 bits as extra tokens, whatever the dtype of the hidden states is."""
    bits, token = sums.contiguous().flatten().view(hidden_states.dtype), hidden_states[0, 0]
    tokens = F.pad(bits, (0, -len(bits) % token.numel())).view(1, -1, *token.shape)
    return torch.cat([hidden_states, tokens], 1)


def _parted(joined: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    size = math.prod(shape) * torch.float32.itemsize // joined.itemsize
    tokens = joined.shape[1] - math.ceil(size / joined[0, 0].numel())
    bits = joined[:, tokens:].flatten()[:size].clone()
    return joined[:, :tokens].detach(), bits.view(torch.float32).view(shape).detach()


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, sums: Tensor) -> Tensor:
        ctx.shape = tuple(sums.shape)
        return _joined(hidden_states, sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return _parted(grad, ctx.shape)


class _Detach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attached: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        return _parted(attached, shape)

    @staticmethod
    def backward(ctx: Any, hidden_grad: Tensor, sums_grad: Tensor) -> tuple[Tensor, None]:
        return _joined(hidden_grad, sums_grad), None
