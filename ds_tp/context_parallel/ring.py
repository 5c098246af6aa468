"""Causal ring attention: each rank passes keys and values on while it attends to those that it has just received."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor, P2PBuffer
from ds_tp.context_parallel.look_ahead import MutualSpan, look_ahead_hops, look_ahead_tiles
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile, Grads
from ds_tp.sharding.random import derive_seed

AttentionCache = Callable[[Callable[[], tuple[Tensor, Tensor]]], Sequence[Tensor]]
"""Returns attention's output and log-sum-exp: from the function that it is given, or as kept from an earlier pass."""


@dataclass(frozen=True)
class Ring:
    split: SequenceSplit
    kernel: AttentionKernel
    window: int | None
    scale: float
    dropout_seed: int | None
    cache: AttentionCache | None = None
    spans: tuple[MutualSpan, ...] = ()

    @property
    def hops(self) -> list[int]:
        """The hops that have a tile on any rank."""
        causal = self.split.hops(self.window)
        return sorted({*causal, *self.split.planned(look_ahead_hops, self.spans)}) if self.spans else causal

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _RingAttention.apply(self, q, k, v, sinks)

    def tiles(self, hops: int, device: torch.device) -> list[AttentionTile]:
        if self.kernel.takes_block_mask:
            return self.split.masked_tiles(hops, self.window, device)
        tiles = self.split.tiles(hops, self.window, device if self.kernel.packs_documents else None)
        if self.spans:
            tiles = [*tiles, *self.split.planned(look_ahead_tiles, self.spans, device).get(hops, ())]
        if self.dropout_seed is None:
            return tiles
        hop = self.dropout_seed, self.split.pg.rank(), hops
        return [tile._replace(dropout_seed=derive_seed(*hop, index)) for index, tile in enumerate(tiles)]

    def tiles_by_hop(self, device: torch.device) -> dict[int, list[AttentionTile]]:
        return {hops: self.tiles(hops, device) for hops in self.hops}

    def only_tile(self, device: torch.device) -> AttentionTile | None:
        """The single tile, if one kernel call covers all of this rank's attention."""
        tiles = self.tiles(0, device)
        return tiles[0] if self.hops == [0] and len(tiles) == 1 else None

    def shift(self, k: Tensor, v: Tensor, hops: int) -> AsyncTensor:
        """Start sending k and v to the rank `hops` ahead. Those of the rank equally far behind arrive stacked."""
        split, received = self.split, k.new_empty(2, *k.shape)
        outgoing = [P2PBuffer(tensor.contiguous(), split.ring_peer(hops)) for tensor in (k, v)]
        incoming = [P2PBuffer(tensor, split.ring_peer(-hops)) for tensor in received]
        return collectives.async_result(collectives.send_recv(outgoing, incoming, split.pg, overlap=True), received)

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield the keys and values of each non-empty hop, the local ones first, while the next are in flight."""
        live = self.hops
        for hops, next_hops in pairwise(live):
            arriving = self.shift(k, v, next_hops - hops)
            yield hops, k, v
            k, v = arriving()
        yield live[-1], k, v


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        attend = partial(_forward, ring, q, k, v, sinks)
        out, lse = ring.cache(attend) if ring.cache else attend()
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        ring, tensors = ctx.ring, (grad.contiguous(), q, k, v, out, lse)
        tile = ring.only_tile(grad.device)
        grads = ring.kernel.backward(*tensors, tile, ring.scale) if tile else _summed_backward(ring, *tensors)
        if sinks is None:
            return None, *grads, None
        return None, *grads, -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(3)).sum((0, 1))


def _forward(ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if tile := ring.only_tile(q.device):
        out, lse = ring.kernel.forward(q, k, v, tile, ring.scale)
    else:
        out, lse = _merged_forward(ring, q, k, v, has_sinks=sinks is not None)
    if sinks is not None:  # one more tile to merge, whose value is zero
        out, lse = out * torch.sigmoid(lse - sinks).unsqueeze(3), torch.logaddexp(lse, sinks).to(lse.dtype)
    return out.to(q.dtype).contiguous(), lse


def _merged_forward(ring: Ring, q: Tensor, local_k: Tensor, local_v: Tensor, has_sinks: bool) -> tuple[Tensor, Tensor]:
    tiles, precise = ring.tiles_by_hop(q.device), torch.promote_types(q.dtype, torch.float32)
    least_dtype = _least_dtype(q, terms=sum(map(len, tiles.values())) + has_sinks)
    out, lse = q.new_empty(q.shape, dtype=precise), q.new_empty(q.shape[:3], dtype=precise)
    for hops, k, v in ring.circulate(local_k, local_v):
        for tile in tiles[hops]:
            queries, keys = (tile.rows, tile.queries), (tile.rows, tile.keys)
            tile_out, tile_lse = ring.kernel.forward(q[queries], k[keys], v[keys], tile, ring.scale)
            if tile.is_gathered:
                merged = out[queries], lse[queries]
                _merge(*merged, tile_out, tile_lse)
                out[queries], lse[queries] = merged
            elif not tile.causal:
                _merge(out[queries], lse[queries], tile_out, tile_lse)
            elif tile_out.shape == q.shape:
                del out  # before its successor is allocated
                out, lse = tile_out.to(torch.promote_types(tile_out.dtype, least_dtype)), tile_lse
            else:
                out[queries], lse[queries] = tile_out, tile_lse
    return out, lse


def _least_dtype(like: Tensor, terms: int) -> torch.dtype:
    """The narrowest dtype in which a sum is rounded to 16 bits only once. One addition is done in fp32 anyway."""
    return torch.promote_types(like.dtype, torch.float32) if terms > 2 else like.dtype


def _merge(out: Tensor, lse: Tensor, tile_out: Tensor, tile_lse: Tensor) -> None:
    """Merge a tile's result into `out` and `lse`, in place."""
    if out.dtype == lse.dtype:
        out.lerp_(tile_out.to(out.dtype), torch.sigmoid(tile_lse - lse).unsqueeze(-1))
    else:  # lerp would want its weight in 16 bits too
        weight, tile_weight = torch.stack([lse, tile_lse]).softmax(0).unsqueeze(-1)
        torch.addcmul(tile_out * tile_weight, out, weight, out=out)
    torch.logaddexp(lse, tile_lse, out=lse)


def _summed_backward(
    ring: Ring, grad: Tensor, q: Tensor, local_k: Tensor, local_v: Tensor, out: Tensor, lse: Tensor
) -> Grads:
    """Each hop's kv gradient goes straight to its owner, which sums in fp32, so rounding errors do not accumulate."""
    tiles = ring.tiles_by_hop(q.device)
    dq = _Sum(q, terms=sum(map(len, tiles.values())))
    local_dkv = [_Sum(each, terms=len(tiles[0]) + len(tiles) - 1) for each in (local_k, local_v)]
    returning: AsyncTensor | None = None

    def add_returned() -> None:
        if returning:
            for total, term in zip(local_dkv, returning(), strict=True):
                total.add(term)

    for hops, k, v in ring.circulate(local_k, local_v):
        dk, dv = (_Sum(each, terms=len(tiles[hops])) for each in (k, v)) if hops else local_dkv
        for tile in tiles[hops]:
            queries, keys = (tile.rows, tile.queries), (tile.rows, tile.keys)
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
            terms = ring.kernel.backward(*tensors, tile, ring.scale)
            for total, term, index in zip((dq, dk, dv), terms, (queries, keys, keys), strict=True):
                total.add(term, index)
        add_returned()
        returning = ring.shift(dk.result(), dv.result(), -hops) if hops else None
    add_returned()
    return dq.result(), local_dkv[0].result(), local_dkv[1].result()


class _Sum:
    """Accumulates the gradient of `like` from `terms` that each cover a part of it. It may overwrite the first."""

    def __init__(self, like: Tensor, terms: int) -> None:
        self._shape, self._dtype, self._device = like.shape, like.dtype, like.device
        self._least_dtype = _least_dtype(like, terms)
        self._total: Tensor | None = None

    def add(self, term: Tensor, index: tuple[slice | Tensor, ...] = ()) -> None:
        if self._total is None:
            dtype = torch.promote_types(term.dtype, self._least_dtype)
            if term.shape == self._shape:
                self._total = term.to(dtype)
                return
            self._total = term.new_zeros(self._shape, dtype=dtype)
        self._total[index] += term

    def result(self) -> Tensor:
        if self._total is None:
            return torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        return self._total.to(self._dtype)
