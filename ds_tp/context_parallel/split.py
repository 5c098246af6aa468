"""How one micro-batch's sequences lie across the cp ranks."""

from collections.abc import Callable, Hashable
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.tiles import plan_tiles, visible_keys
from ds_tp.kernels.attention.block_mask import BlockMask, block_mask
from ds_tp.kernels.attention.interface import AttentionTile, Documents
from ds_tp.sharding.ring import attended_pairs, live_hops, zigzag_chunks
from ds_tp.tensor_parallel.mappings import enter_parallel, gather_sequence

Plan = TypeVar("Plan")


class SequenceSplit:
    """How sequences are sharded over cp. Groups of `ulysses_size` neighbouring ranks form the places of a ring.

    Each group splits its ring rank's two zigzag chunks among its members. The attention tiles are planned on the host,
    from the full sequences' `position_ids`, so no rank ever waits for its device to learn where documents start.
    """

    def __init__(self, position_ids: Tensor, pg: ProcessGroup, ulysses_size: int = 1) -> None:
        self.pg, self.ulysses_size = pg, ulysses_size
        self.length = position_ids.shape[1]
        self.local_shape = (len(position_ids), self.length // pg.size())
        self.ring_size = pg.size() // ulysses_size
        self.ring_rank = pg.rank() // ulysses_size
        starts = position_ids[:, 1:] == 0
        self.edges = [[0, *(row.nonzero().flatten() + 1).tolist(), self.length] for row in starts]
        self.is_packed = bool(starts.any())
        self._planned: dict[Hashable, Any] = {}
        self._hops: dict[int | None, list[int]] = {}
        self._pairs: dict[int | None, float] = {}
        self._plans: dict[tuple[int, int | None, torch.device | None], list[AttentionTile]] = {}
        self._masked: dict[tuple[int, int | None, torch.device], list[AttentionTile]] = {}

    @property
    def ulysses_ranks(self) -> range:
        return range(self.ring_rank * self.ulysses_size, (self.ring_rank + 1) * self.ulysses_size)

    def ring_peer(self, hops: int) -> int:
        return (self.pg.rank() + hops * self.ulysses_size) % self.pg.size()

    def documents(self) -> list[tuple[slice, slice]]:
        """Each document's index into a full `[batch, length, ...]` tensor. Padding belongs to a row's last one."""
        spans = ((row, span) for row, edges in enumerate(self.edges) for span in pairwise(edges))
        return [(slice(row, row + 1), slice(*span)) for row, span in spans]

    def columns(self) -> Tensor:
        """`[cp, local length]`: the tokens of a full row that each rank holds, in its order."""
        held = (torch.arange(chunk.start, chunk.stop) for rank in range(self.ring_size) for chunk in self._chunks(rank))
        return torch.cat([*held]).view(self.pg.size(), -1)

    def offsets(self) -> Tensor:
        """`[batch, length]`: how many tokens of its document come before each token."""
        starts = (torch.tensor(edges[:-1]).repeat_interleave(torch.tensor(edges).diff()) for edges in self.edges)
        return torch.arange(self.length) - torch.stack([*starts])

    def in_chunks(self, size: int) -> "SequenceSplit":
        """The same split, in which every `size` tokens of a document are a document of their own."""
        return SequenceSplit(self.offsets() % size, self.pg, self.ulysses_size)

    def planned(self, plan: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """`plan(self, *arguments)`, computed once for all the layers."""
        if (key := (plan, *arguments)) not in self._planned:
            self._planned[key] = plan(self, *arguments)
        return self._planned[key]

    def take(self, full: Tensor) -> Tensor:
        """This rank's tokens of a `[batch, length, ...]` tensor."""
        held = torch.cat([full[:, chunk.start : chunk.stop] for chunk in self._chunks(self.ring_rank)], 1)
        return held.chunk(self.ulysses_size, 1)[self.pg.rank() % self.ulysses_size].contiguous()

    def gather(self, shard: Tensor, *, partial_gradient: bool = False) -> Tensor:
        """The inverse of `take`. Set `partial_gradient` if each rank goes on to compute a different part from it."""
        if partial_gradient:
            full = enter_parallel(shard, self.pg, "reduce_scatter", sequence_dim=1)
        else:
            full = gather_sequence(shard, self.pg, sequence_dim=1)
        if self.ring_size == 1:
            return full
        chunks = full.chunk(2 * self.ring_size, 1)
        return torch.cat(chunks[0::2] + chunks[1::2][::-1], 1)

    def tiles(self, hops: int, window: int | None, pack_on: torch.device | None = None) -> list[AttentionTile]:
        """The tiles between the local queries and the keys of the rank `hops` behind on the ring.

        `pack_on` is the device of a kernel that takes packed documents. The causal tiles are then merged into one.
        """
        key = (hops, window, pack_on)
        if key not in self._plans:
            source = (self.ring_rank - hops) % self.ring_size
            tiles = plan_tiles(self.edges, self._chunks(self.ring_rank), self._chunks(source), window)
            self._plans[key] = tiles if pack_on is None else _packed(tiles, window, pack_on)
        return self._plans[key]

    def masked_tiles(self, hops: int, window: int | None, device: torch.device) -> list[AttentionTile]:
        """The same pairs as `tiles`, as one tile with a block mask on `device`, or none if there are no pairs."""
        key = (hops, window, device)
        if key not in self._masked:
            source = (self.ring_rank - hops) % self.ring_size
            start, stop = visible_keys(self.edges, self._chunks(self.ring_rank), self._chunks(source), window)
            self._masked[key] = []
            if (start < stop).any():
                mask = BlockMask(*(to_device(tensor, device) for tensor in block_mask(start, stop)))
                self._masked[key].append(AttentionTile(slice(None), slice(None), slice(None), hops == 0, mask=mask))
        return self._masked[key]

    def hops(self, window: int | None) -> list[int]:
        """The hops that have a tile on any rank. Every rank has all the edges, so all find the same ones."""
        if window not in self._hops:
            self._hops[window] = live_hops(self.edges, self.ring_size, window)
        return self._hops[window]

    def pairs(self, window: int | None) -> float:
        """The number of query-key pairs that this ring rank scores for each head."""
        if window not in self._pairs:
            self._pairs[window] = attended_pairs(self.edges, self._chunks(self.ring_rank), window)
        return self._pairs[window]

    def _chunks(self, ring_rank: int) -> list[range]:
        return zigzag_chunks(self.length, self.ring_size, ring_rank)


def _packed(tiles: list[AttentionTile], window: int | None, device: torch.device) -> list[AttentionTile]:
    causal: list[Any] = [tile for tile in tiles if tile.causal]  # their indices are slices
    if len(causal) < 2:
        return tiles
    documents = sorted(
        (row, tile.queries.start, tile.queries.stop)
        for tile in causal
        for row in range(tile.rows.start, tile.rows.stop)
    )
    lengths = [stop - start for _, start, stop in documents]
    edges = to_device(torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32), device)
    everything, window_left = slice(None), None if window is None else window - 1
    return [
        AttentionTile(everything, everything, everything, True, window_left, Documents(edges, max(lengths))),
        *tiles[len(causal) :],
    ]
