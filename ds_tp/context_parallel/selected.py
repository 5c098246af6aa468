"""Attention to the keys that an indexer selected for each query, across the cp ranks.

A query may select any earlier key of its document, so the queries stay on their rank and the keys are gathered.
They are gathered again in backward, so between the two passes a rank holds only its local tokens.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm.meter import count_work
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.tensor_parallel.functional import autocast_dtype

PAIRS_PER_TILE = 2**23  # of a query and a key. A tile's mask, and its indexer's scores for each head, are this large.


class QueryTile(NamedTuple):
    """Consecutive local queries of one document.

    Attributes:
        local: their place among this rank's tokens of all rows.
        document: the document's place in the full row.
        queries: their place in the document.
    """

    local: slice
    row: int
    document: slice
    queries: slice

    @property
    def visible(self) -> tuple[int, slice]:
        """The index of the keys that they may select, into a full `[batch, length, ...]` tensor."""
        return self.row, slice(self.document.start, self.document.start + self.queries.stop)


def query_tiles(split: SequenceSplit) -> list[QueryTile]:
    """This rank's queries, in their order."""
    columns, tiles, done = split.columns()[split.pg.rank()], [], 0
    runs = columns.tensor_split((columns.diff() != 1).nonzero().flatten() + 1)
    for row, edges in enumerate(split.edges):
        for first, last in (run[[0, -1]].tolist() for run in runs):
            for start, stop in pairwise(edges):
                height = max(1, PAIRS_PER_TILE // (stop - start))
                for top in range(max(first, start), end := min(last + 1, stop), height):
                    count = min(height, end - top)
                    queries = slice(top - start, top - start + count)
                    tiles.append(QueryTile(slice(done, done + count), row, slice(start, stop), queries))
                    done += count
    return tiles


def selected_attention(q: Tensor, k: Tensor, v: Tensor, selected: Tensor, split: SequenceSplit, scale: float) -> Tensor:
    """q, k and v are `[batch, this rank's tokens, heads, head_dim]`.

    `selected` is `[1 or kv heads, this rank's tokens of all rows, any]`: places in the query's document, or -1.
    """
    if dtype := autocast_dtype(q):
        q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    pairs = sum((tile.queries.stop - tile.queries.start) * tile.queries.stop for tile in split.planned(query_tiles))
    count_work("attention", lambda: 2 * q.shape[2] * (q.shape[3] + v.shape[3]) * pairs)
    return _SelectedAttention.apply(q, k, v, selected, split, scale)


def _attend(q: Tensor, k: Tensor, v: Tensor, selected: Tensor, scale: float) -> Tensor:
    """One tile. Its tensors are `[tokens, heads, head_dim]`."""
    kv_heads, keys = k.shape[1], len(k)
    mask = q.new_full((*selected.shape[:2], keys + 1), -torch.inf)
    mask = mask.scatter_(2, torch.where(selected < 0, keys, selected).long(), 0)[:, None, :, :keys]
    # The kv heads take the place of the batch, so that the mask is never repeated for the heads that they serve.
    q = q.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    width = max(k.shape[2], v.shape[2])  # the fused kernels take one head size
    padded = (F.pad(each, (0, width - each.shape[2])) if each.shape[2] < width else each for each in (k, v))
    k, v_by_head = (each.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for each in padded)
    output = F.scaled_dot_product_attention(F.pad(q, (0, width - q.shape[3])), k, v_by_head, mask, scale=scale)
    return output[..., : v.shape[2]].permute(2, 0, 1, 3).flatten(1, 2)


class _SelectedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, selected: Tensor, split: SequenceSplit, scale: float
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, selected)
        ctx.split, ctx.scale = split, scale
        queries, (keys, values) = q.flatten(0, 1), map(split.gather, (k, v))
        outputs = [
            _attend(queries[tile.local], keys[tile.visible], values[tile.visible], selected[:, tile.local], scale)
            for tile in split.planned(query_tiles)
        ]
        return torch.cat(outputs).unflatten(0, q.shape[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, selected = ctx.saved_tensors
        local = [each.detach().requires_grad_() for each in (k, v)]
        with torch.enable_grad():
            full = [ctx.split.gather(each, partial_gradient=True) for each in local]
        queries, grad, query_grads = q.flatten(0, 1), grad.flatten(0, 1), []
        sums = [torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in full]
        for tile in ctx.split.planned(query_tiles):
            inputs = [
                each.detach().requires_grad_() for each in (queries[tile.local], *(kv[tile.visible] for kv in full))
            ]
            with torch.enable_grad():
                output = _attend(inputs[0], inputs[1], inputs[2], selected[:, tile.local], ctx.scale)
            query_grad, *terms = torch.autograd.grad(output, inputs, grad[tile.local])
            query_grads.append(query_grad)
            for total, term in zip(sums, terms, strict=True):
                total[tile.visible].add_(term)
        kv_grads = torch.autograd.grad(full, local, [total.to(k.dtype) for total in sums])
        return torch.cat(query_grads).view_as(q), *kv_grads, None, None, None
