"""Attention to the keys that were selected for each query, across the cp ranks.

A query may select any earlier key of its document, so the queries stay on their rank and the keys are gathered.
They are gathered again in backward, so between the two passes a rank holds only its local tokens.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ds_tp.comm.meter import count_work
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.tensor_parallel.functional import autocast_dtype

PAIRS_PER_TILE = 2**23  # of a query and a key. A tile's mask, and its indexer's scores for each head, are this large.
_SINK_FEATURES = 8  # One would do, but the fused kernels need a head size that is a multiple of 8.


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
    def origin(self) -> tuple[int, int]:
        """The row and the first token of the document."""
        return self.row, self.document.start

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


def selected_attention(
    q: Tensor, k: Tensor, v: Tensor, selected: Tensor, split: SequenceSplit, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """q, k and v are `[batch, this rank's tokens, heads, head_dim]`.

    `selected` is `[1 or kv heads, this rank's tokens of all rows, any]`: places in the query's document, or -1.
    """
    if dtype := autocast_dtype(q):
        q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    pairs = sum((tile.queries.stop - tile.queries.start) * tile.queries.stop for tile in split.planned(query_tiles))
    count_work("attention", lambda: 2 * q.shape[2] * (q.shape[3] + v.shape[3]) * pairs)
    return _SelectedAttention.apply(_with_sinks(q, sinks, scale), k, v, selected, split, scale)


class CompressedKeys(NamedTuple):
    """DeepSeek-V4's summaries of each `rate` tokens. A query sees those that are complete, or the `selected` of them.

    Attributes:
        by_document: `[summaries, 1, head_dim]` for each document that has local queries, by `QueryTile.origin`.
        selected: `[1, this rank's tokens of all rows, any]`: places among the document's summaries, or -1.
    """

    by_document: Mapping[tuple[int, int], Tensor]
    rate: int
    selected: Tensor | None


def compressed_attention(
    q: Tensor, kv: Tensor, compressed: CompressedKeys, split: SequenceSplit, window: int, scale: float, sinks: Tensor
) -> Tensor:
    """Each query attends to the last `window` tokens, and to compressed keys. A key is also its value.

    `kv` has one head, which is so much smaller than the queries that its gathered form is kept for backward.
    """
    queries, full = _with_sinks(q, sinks, scale).flatten(0, 1), split.gather(kv, partial_gradient=True)

    def attend(tile: QueryTile, tile_queries: Tensor, full: Tensor, summaries: Tensor) -> Tensor:
        first = max(0, tile.queries.start - window + 1)
        recent, summaries = full[tile.visible][first:], summaries[: tile.queries.stop // compressed.rate]
        places = torch.arange(tile.queries.start, tile.queries.stop, device=q.device)[None, :, None]
        if compressed.selected is None:
            chosen = torch.arange(len(summaries), device=q.device)
            chosen = torch.where(chosen < (places + 1) // compressed.rate, chosen, -1)
        else:
            chosen = compressed.selected[:, tile.local]
        in_window = places - first - torch.arange(min(window, len(recent)), device=q.device)
        selected = torch.cat([in_window, torch.where(chosen < 0, -1, chosen + len(recent))], 2)
        keys = torch.cat([recent, summaries]).to(q.dtype)
        return _attend(tile_queries, keys, keys, selected, scale)

    tiles = split.planned(query_tiles)
    heights = [tile.local.stop - tile.local.start for tile in tiles]
    widths = (min(window, tile.queries.stop) + tile.queries.stop // compressed.rate for tile in tiles)
    pairs = sum(height * width for height, width in zip(heights, widths, strict=True))
    count_work("attention", lambda: 4 * q.shape[2] * q.shape[3] * pairs)
    outputs = [
        checkpoint(
            attend, tile, each, full, compressed.by_document[tile.origin], use_reentrant=False, preserve_rng_state=False
        )
        for tile, each in zip(tiles, queries.split(heights), strict=True)
    ]
    return torch.cat(outputs).unflatten(0, q.shape[:2])


def _with_sinks(q: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
    """Append each head's sink to its queries, as a feature that only `_attend`'s extra key reads."""
    if sinks is None:
        return q
    features = F.pad((sinks / scale).to(q.dtype)[:, None], (0, _SINK_FEATURES - 1))
    return torch.cat([q, features.expand(*q.shape[:2], -1, -1)], 3)


def _attend(q: Tensor, k: Tensor, v: Tensor, selected: Tensor, scale: float) -> Tensor:
    """One tile. Its tensors are `[tokens, heads, head_dim]`. If q is wider than k, it holds sinks."""
    (keys, kv_heads, key_size), value_size = k.shape, v.shape[2]
    has_sinks, width = q.shape[2] > key_size, max(q.shape[2], value_size)  # the fused kernels take one head size
    mask = q.new_full((*selected.shape[:2], keys + 1), -torch.inf)
    mask.scatter_(2, torch.where(selected < 0, keys, selected).long(), 0)
    k, v = (
        F.pad(each, (0, width - each.shape[2], 0, 0, 0, int(has_sinks))) if each.shape[2] < width or has_sinks else each
        for each in (k, v)
    )
    if has_sinks:  # The sink is one more key, which every query sees, and whose value is zero.
        k[keys, :, key_size], mask[..., keys] = 1, 0
    # The kv heads take the place of the batch, so that the mask is never repeated for the heads that they serve.
    q = F.pad(q, (0, width - q.shape[2])).unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    k, v = (each.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for each in (k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask[:, None, :, : keys + has_sinks], scale=scale)
    return output[..., :value_size].permute(2, 0, 1, 3).flatten(1, 2)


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
