"""Autograd mappings: one collective in forward, and its conjugate in backward.

Between parallel blocks, every tp rank holds the full sequence's hidden states in `all_reduce` mode, and one shard of
them in `reduce_scatter` mode. The public functions and layers call that argument `stream`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor, P2PBuffer
from ds_tp.config import TensorParallelLinearMode

Collective = Callable[[Tensor, ProcessGroup], Tensor]
Launcher = Callable[[Tensor], AsyncTensor]


def _identity(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    return tensor


def all_reduced(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    """Sum over the group into a new tensor."""
    return collectives.all_reduce(tensor.clone(memory_format=torch.contiguous_format), pg)()


def _all_gather(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    return collectives.all_gather(tensor, pg)()


def _reduce_scatter(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    return collectives.reduce_scatter(tensor, pg)()


def _local_shard(tensor: Tensor, pg: ProcessGroup) -> Tensor:
    length = collectives.shard_length(len(tensor), pg)
    return tensor.narrow(0, pg.rank() * length, length).clone()


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, pg: ProcessGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.pg, ctx.collective = pg, backward
        return forward(tensor, pg)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(grad, ctx.pg), None, None, None


def _map(tensor: Tensor, pg: ProcessGroup, forward: Collective, backward: Collective, dim: int = 0) -> Tensor:
    if pg.size() == 1:
        return tensor
    return _Mapping.apply(tensor.movedim(dim, 0), pg, forward, backward).movedim(0, dim)


def splits_sequence(mode: TensorParallelLinearMode | str) -> bool:
    return TensorParallelLinearMode(mode) is TensorParallelLinearMode.REDUCE_SCATTER


def enter_parallel(
    stream: Tensor, pg: ProcessGroup, mode: TensorParallelLinearMode | str, sequence_dim: int = 0
) -> Tensor:
    """Give every rank the full sequence, from which each computes a different part of the result."""
    if splits_sequence(mode):
        return _map(stream, pg, _all_gather, _reduce_scatter, sequence_dim)
    return _map(stream, pg, _identity, all_reduced)


def leave_parallel(
    partial: Tensor, pg: ProcessGroup, mode: TensorParallelLinearMode | str, sequence_dim: int = 0
) -> Tensor:
    """Sum the ranks' partial results. In `reduce_scatter` mode, each rank gets its shard of the sequence."""
    if splits_sequence(mode):
        return _map(partial, pg, _reduce_scatter, _all_gather, sequence_dim)
    return _map(partial, pg, all_reduced, _identity)


def split_sequence(whole: Tensor, pg: ProcessGroup, sequence_dim: int = 0) -> Tensor:
    """Take this rank's shard of a tensor that is the same on all ranks."""
    return _map(whole, pg, _local_shard, _all_gather, sequence_dim)


def gather_sequence(shard: Tensor, pg: ProcessGroup, sequence_dim: int = 0) -> Tensor:
    """Gather the full sequence, for ranks that all go on to compute the same thing from it."""
    return _map(shard, pg, _all_gather, _local_shard, sequence_dim)


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pg: ProcessGroup, ranks: range, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.pg, ctx.ranks = pg, ranks
        return tuple(weight.view_as(weight) for weight in weights)  # unlike the weights, views have no `grad_dtype`

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dtype = max(grads, key=Tensor.numel).dtype  # a router in fp32 must not widen a shared expert's bytes
        bucket = _sum_among(torch.cat([grad.flatten().to(dtype) for grad in grads]), ctx.pg, ctx.ranks)
        sums = bucket.split([grad.numel() for grad in grads])
        return None, None, *(summed.view_as(grad) for summed, grad in zip(sums, grads, strict=True))


def _sum_among(tensor: Tensor, pg: ProcessGroup, ranks: range) -> Tensor:
    if len(ranks) == pg.size():
        return collectives.all_reduce(tensor, pg)()
    # Each rank adds the same terms in the same order, so that the replicas stay bitwise equal.
    terms = tensor.expand(len(ranks), -1).clone()
    incoming = [P2PBuffer(term, peer) for term, peer in zip(terms, ranks, strict=True) if peer != pg.rank()]
    collectives.send_recv([P2PBuffer(tensor, buffer.peer) for buffer in incoming], incoming, pg)
    return terms.sum(0)


def sum_gradients(weights: Sequence[Tensor], pg: ProcessGroup, ranks: range | None = None) -> Sequence[Tensor]:
    """Return aliases of replicated weights, whose gradients are summed over `ranks` (by default, the group).

    Use them where each rank applies the weights to different tokens or heads. The sum takes one bucket in every
    micro-batch, before the gradients are accumulated and before ZeRO takes them.
    """
    ranks = range(pg.size()) if ranks is None else ranks
    return _SumGradients.apply(pg, ranks, *weights) if weights and len(ranks) > 1 else weights


def launch_async(tensor: Tensor, forward: Launcher, backward: Launcher) -> AsyncTensor:
    """Launch a differentiable collective, and return the function that waits for it.

    Other work overlaps with it in both directions: backward launches its collective where forward waited, and waits
    where forward launched.
    """
    transfer = _Transfer(forward, backward)
    link = _Launch.apply(transfer, tensor)
    return lambda: _Wait.apply(transfer, link)


@dataclass
class _Transfer:
    """The state that `_Launch` and `_Wait` share."""

    forward: Launcher
    backward: Launcher
    pending: AsyncTensor | None = None

    def take(self) -> Tensor:
        assert self.pending is not None
        pending, self.pending = self.pending, None
        return pending()


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, tensor: Tensor) -> Tensor:
        ctx.transfer, transfer.pending = transfer, transfer.forward(tensor)
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfer.take()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, _link: Tensor) -> Tensor:
        ctx.transfer = transfer
        return transfer.take()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        ctx.transfer.pending = ctx.transfer.backward(grad)
        return None, grad.new_empty(0)
