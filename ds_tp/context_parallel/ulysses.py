"""Ulysses: a group of cp ranks exchanges its shards of the sequence for shards of the heads, and back."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from ds_tp.comm import collectives
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.forms import precise
from ds_tp.kernels.scan import ScanInputs
from ds_tp.sharding.splits import HeadSlice, split_heads


def ulysses_attention(
    q: Tensor, k: Tensor, v: Tensor, split: SequenceSplit, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Run `attend` on all the group's tokens for the local heads, and return all heads for the local tokens."""
    size, heads, kv_heads = split.ulysses_size, q.shape[2], k.shape[2]
    slices = split_heads(heads, kv_heads, size)
    local = ulysses_local_heads(heads, kv_heads, split)
    local_sizes = [len(local.query), len(local.kv), len(local.kv)]

    kv_copies, order = _sending_order(heads, kv_heads, size, q.device)
    if size > kv_heads:  # in fp32, since backward adds up the copies' gradients in the tensor's own type
        k, v = (precise(tensor).index_select(2, kv_copies).to(tensor.dtype) for tensor in (k, v))
    by_head = torch.cat([q, k, v], 2).movedim(2, 0).index_select(0, order)
    sent = [len(head_slice.query) + 2 * len(head_slice.kv) for head_slice in slices]
    received = _AllToAll.apply(by_head, split, sent, [sum(local_sizes)] * size)
    # [rank, head, batch, token, dim] to [batch, rank x token, head, dim]
    out = attend(*received.unflatten(0, (size, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2).split(local_sizes, 2))

    by_rank = out.unflatten(1, (size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    returned = _AllToAll.apply(
        by_rank, split, [len(local.query)] * size, [len(head_slice.query) for head_slice in slices]
    )
    return returned.movedim(0, 2)


def ulysses_scan(inputs: ScanInputs, split: SequenceSplit, scan: Callable[[ScanInputs], Tensor]) -> Tensor:
    """Run `scan` on all the group's tokens for the local heads, and return all heads for the local tokens."""
    slices = split_heads(inputs.v.shape[1], inputs.k.shape[1], split.ulysses_size)
    by_key, by_value = zip(*((each.kv, each.query) for each in slices), strict=True)
    gates = [each for each in (inputs.log_decay, inputs.beta) if each is not None]
    q, k, v = _to_local_heads(inputs[:3], (by_key, by_key, by_value), split)
    output = scan(ScanInputs(q, k, v, *_to_local_heads(gates, [by_value] * len(gates), split)))  # these travel in fp32

    by_rank = output.unflatten(0, (split.local_shape[0], len(slices), -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    returned = _AllToAll.apply(by_rank, split, [output.shape[1]] * len(slices), [*map(len, by_value)])
    return returned.flatten(1, 2).transpose(0, 1).contiguous()


def _to_local_heads(tensors: Sequence[Tensor], heads: Sequence[Sequence[range]], split: SequenceSplit) -> list[Tensor]:
    """One exchange for several tensors, `[tokens, heads, ...]`. `heads` has each rank's heads of each tensor."""
    size, rank = split.ulysses_size, split.pg.rank() % split.ulysses_size
    parts = [
        [tensor[:, at[peer].start : at[peer].stop] for tensor, at in zip(tensors, heads, strict=True)]
        for peer in range(size)
    ]
    sizes = [[part.numel() for part in each] for each in parts]
    flat = torch.cat([part.flatten() for each in parts for part in each])
    received = _AllToAll.apply(flat, split, [*map(sum, sizes)], [sum(sizes[rank])] * size).view(size, -1)
    return [
        each.view(size, *split.local_shape, *like.shape[1:]).transpose(0, 1).flatten(0, 2).to(like.dtype)
        for each, like in zip(received.split(sizes[rank], 1), parts[rank], strict=True)
    ]


def ulysses_local_heads(heads: int, kv_heads: int, split: SequenceSplit) -> HeadSlice:
    return split_heads(heads, kv_heads, split.ulysses_size)[split.pg.rank() % split.ulysses_size]


@cache
def _sending_order(heads: int, kv_heads: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Two indices that prepare the heads for sending. The first repeats each kv head for each rank that needs it.

    The second sorts the heads of q and of the repeated k and v, laid side by side, by the rank that gets them.
    """
    slices = split_heads(heads, kv_heads, size)
    kv_copies = [kv for head_slice in slices for kv in head_slice.kv]
    keys, values = count(heads), count(heads + len(kv_copies))
    order: list[int] = []
    for head_slice in slices:
        order += [*head_slice.query, *islice(keys, len(head_slice.kv)), *islice(values, len(head_slice.kv))]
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
