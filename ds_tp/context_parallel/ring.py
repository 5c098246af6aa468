"""Causal ring attention: each rank passes keys and values on while it attends to those that it has just received."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor, P2PBuffer
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.attention.interface import AttentionKernel, AttentionTile
from ds_tp.sharding.random import derive_seed


@dataclass(frozen=True)
class Ring:
    split: SequenceSplit
    kernel: AttentionKernel
    window: int | None
    scale: float
    dropout_seed: int | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _RingAttention.apply(self, q, k, v, sinks)

    def tiles(self, hops: int, device: torch.device) -> list[AttentionTile]:
        if self.kernel.takes_block_mask:
            return self.split.masked_tiles(hops, self.window, device)
        tiles = self.split.tiles(hops, self.window, device if self.kernel.packs_documents else None)
        if self.dropout_seed is None:
            return tiles
        hop = self.dropout_seed, self.split.pg.rank(), hops
        return [tile._replace(dropout_seed=derive_seed(*hop, index)) for index, tile in enumerate(tiles)]

    def only_tile(self, device: torch.device) -> AttentionTile | None:
        """The tile, if one kernel call does it all."""
        tiles = self.tiles(0, device)
        return tiles[0] if self.split.hops(self.window) == [0] and len(tiles) == 1 else None

    def shift(self, tensor: Tensor, hops: int) -> AsyncTensor:
        """Start sending to the rank `hops` ahead on the ring, and receiving from the one as far behind."""
        split, received = self.split, torch.empty_like(tensor)
        outgoing, incoming = P2PBuffer(tensor, split.ring_peer(hops)), P2PBuffer(received, split.ring_peer(-hops))
        return collectives.async_result(collectives.send_recv([outgoing], [incoming], split.pg, overlap=True), received)

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The keys and values of each hop that is not empty, ours first. The next are in flight meanwhile."""
        live = self.split.hops(self.window)
        both = torch.stack([k, v]) if len(live) > 1 else k
        for hops, next_hops in pairwise(live):
            arriving = self.shift(both, next_hops - hops)
            yield hops, k, v
            both = arriving()
            k, v = both
        yield live[-1], k, v


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        tile = ring.only_tile(q.device)
        out, lse = ring.kernel.forward(q, k, v, tile, ring.scale) if tile else _merged_forward(ring, q, k, v)
        if sinks is not None:  # one more tile to merge, whose value is zero
            out, lse = out * torch.sigmoid(lse - sinks).unsqueeze(3), torch.logaddexp(lse, sinks).to(lse.dtype)
        out = out.to(q.dtype).contiguous()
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


def _merged_forward(ring: Ring, q: Tensor, own_k: Tensor, own_v: Tensor) -> tuple[Tensor, Tensor]:
    precise = torch.promote_types(q.dtype, torch.float32)
    out, lse = q.new_empty(q.shape, dtype=precise), q.new_empty(q.shape[:3], dtype=precise)
    for hops, k, v in ring.circulate(own_k, own_v):
        for tile in ring.tiles(hops, q.device):
            queries, keys = (tile.rows, tile.queries), (tile.rows, tile.keys)
            tile_out, tile_lse = ring.kernel.forward(q[queries], k[keys], v[keys], tile, ring.scale)
            if tile.causal:
                out[queries], lse[queries] = tile_out, tile_lse
            else:
                out[queries].lerp_(tile_out.to(precise), torch.sigmoid(tile_lse - lse[queries]).unsqueeze(-1))
                lse[queries] = torch.logaddexp(lse[queries], tile_lse)
    return out, lse


def _summed_backward(
    ring: Ring, grad: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Each hop's kv gradient goes straight to its owner, which sums in fp32, so rounding errors do not accumulate."""
    dq = torch.zeros_like(q, dtype=lse.dtype)
    own_dkv = own_k.new_zeros(2, *own_k.shape, dtype=lse.dtype)
    returning = None
    for hops, k, v in ring.circulate(own_k, own_v):
        dkv = torch.zeros_like(own_dkv) if hops else own_dkv
        for tile in ring.tiles(hops, q.device):
            queries, keys = (tile.rows, tile.queries), (tile.rows, tile.keys)
            tensors = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
            terms = ring.kernel.backward(*tensors, tile, ring.scale)
            for total, term in zip((dq[queries], dkv[0][keys], dkv[1][keys]), terms, strict=True):
                total += term
        if returning:
            own_dkv += returning()
        returning = ring.shift(dkv.to(k.dtype), -hops) if hops else None
    if returning:
        own_dkv += returning()
    return dq, *own_dkv
