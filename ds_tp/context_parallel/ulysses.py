"""Ulysses: a group of cp ranks trades its shards of the sequence for shards of the heads, and back."""

from collections.abc import Callable
from functools import cache
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from ds_tp.comm import collectives
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.forms import precise
from ds_tp.sharding.splits import HeadSlice, split_heads


def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, split: SequenceSplit, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Run `attend` on the group's tokens for some of the heads, and return all heads for our own tokens."""
    size, heads, kv_heads = split.ulysses_size, q.shape[2], k.shape[2]
    shares = split_heads(heads, kv_heads, size)
    own = own_heads(heads, kv_heads, split)
    own_sizes = [len(own.query), len(own.kv), len(own.kv)]

    kv_copies, order = _sending_order(heads, kv_heads, size, q.device)
    if size > kv_heads:  # in fp32, since backward adds up the copies' gradients in the tensor's own type
        k, v = (precise(tensor).index_select(2, kv_copies).to(tensor.dtype) for tensor in (k, v))
    by_head = torch.cat([q, k, v], 2).movedim(2, 0).index_select(0, order)
    sent = [len(share.query) + 2 * len(share.kv) for share in shares]
    received = _AllToAll.apply(by_head, split, sent, [sum(own_sizes)] * size)
    # [rank, head, batch, token, dim] to [batch, rank x token, head, dim]
    out = attend(*received.unflatten(0, (size, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2).split(own_sizes, 2))

    by_rank = out.unflatten(1, (size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    returned = _AllToAll.apply(by_rank, split, [len(own.query)] * size, [len(share.query) for share in shares])
    return returned.movedim(0, 2)


def own_heads(heads: int, kv_heads: int, split: SequenceSplit) -> HeadSlice:
    return split_heads(heads, kv_heads, split.ulysses_size)[split.pg.rank() % split.ulysses_size]


@cache
def _sending_order(heads: int, kv_heads: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Two indices. The first repeats each kv head for each rank that needs it.

    The second sorts the heads of q and of the repeated k and v, laid side by side, by the rank that gets them.
    """
    shares = split_heads(heads, kv_heads, size)
    kv_copies = [kv for share in shares for kv in share.kv]
    keys, values = count(heads), count(heads + len(kv_copies))
    order: list[int] = []
    for share in shares:
        order += [*share.query, *islice(keys, len(share.kv)), *islice(values, len(share.kv))]
    with torch.inference_mode(False):  # autograd saves them later
        return torch.tensor(kv_copies, device=device), torch.tensor(order, device=device)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, split: SequenceSplit, sent: list[int], received: list[int]) -> Tensor:
        ctx.reverse = split, received, sent
        before, after = [0] * split.ulysses_ranks.start, [0] * (split.pg.size() - split.ulysses_ranks.stop)
        return collectives.all_to_all(tensor, before + sent + after, before + received + after, split.pg)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
