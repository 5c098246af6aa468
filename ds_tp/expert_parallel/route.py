"""Where each row goes. Rows travel in two pieces, so that the experts work on one while the other is under way.

The first piece is for the first half of each rank's experts. Where a rank has an odd number, each expert has two
slots, for the even and the odd tokens; otherwise a slot is an expert. A sender sorts its rows by piece, receiver and
slot. They arrive by piece, sender and slot, and the experts want them by piece, slot and sender.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_tp.comm.host import to_device
from ds_tp.kernels.forms import maybe_compiled
from ds_tp.kernels.permute import key_dtype

PIECES = 2
_ALIGNMENT = 4  # int32 elements; a compiled kernel would copy an index that does not start on 16 bytes


def slots_per_rank(local_experts: int) -> int:
    return local_experts * PIECES if local_experts % PIECES else local_experts


def _keys_formula(choices: Tensor, local_experts: int, ranks: int) -> Tensor:
    slots = slots_per_rank(local_experts)
    per_expert, per_piece = slots // local_experts, slots // PIECES
    tokens = torch.arange(len(choices), device=choices.device).unsqueeze(1)
    receiver, slot = choices // local_experts, choices % local_experts * per_expert + tokens % per_expert
    return ((slot // per_piece * ranks + receiver) * per_piece + slot % per_piece).to(key_dtype(ranks * slots))


sending_keys = maybe_compiled(_keys_formula)
"""From the chosen experts, the number of local experts and that of ranks, to the keys by which a sender sorts."""


class Piece(NamedTuple):
    """How many of a piece's rows this rank sends to each rank and receives from each, and where they lie."""

    sent: list[int]
    received: list[int]
    sent_span: slice
    received_span: slice


class Indices(NamedTuple):
    """How to reorder the rows that this rank receives in one piece."""

    by_expert: Tensor  # gathers them from the order of arrival into the experts'
    by_sender: Tensor  # and back
    ends: Tensor  # where each local expert's rows end


class Route(NamedTuple):
    """What the host knows about where a layer's rows go. `idle` lists the local experts that get no rows."""

    pieces: list[Piece]
    idle: list[int]

    @property
    def received(self) -> int:
        return self.pieces[-1].received_span.stop


def plan_route(counts: list, rank: int, local_experts: int, device: torch.device) -> tuple[Route, Tensor]:
    """The route, and its indices packed for `unpack_indices`. `counts` is by sender, piece, receiver and slot.

    The host has the counts anyway, so it computes all indices, and one copy takes the place of a dozen kernels.
    """
    table = np.array(counts)
    leaving, arriving = table[rank].sum(2), table[:, :, rank].swapaxes(0, 1)
    loads = arriving.sum(1).reshape(local_experts, -1).sum(1)
    pieces, arrays, sent, received = [], [loads.cumsum()], slice(0, 0), slice(0, 0)
    for outgoing, incoming in zip(leaving, arriving, strict=True):
        sent = slice(sent.stop, sent.stop + int(outgoing.sum()))
        received = slice(received.stop, received.stop + int(incoming.sum()))
        pieces.append(Piece(outgoing.tolist(), incoming.sum(1).tolist(), sent, received))
        ends = loads.cumsum().clip(received.start, received.stop) - received.start
        arrays += [_transposing(incoming), _transposing(incoming.T), ends]
    padded = [part for array in arrays for part in (array, np.zeros(-len(array) % _ALIGNMENT, np.int32))]
    packed = torch.from_numpy(np.concatenate(padded, dtype=np.int32))
    return Route(pieces, np.flatnonzero(loads == 0).tolist()), to_device(packed, device)


def unpack_indices(packed: Tensor, route: Route, local_experts: int) -> tuple[Tensor, list[Indices]]:
    """The ends of the experts' rows over all pieces, and each piece's indices."""
    start = 0

    def take(length: int) -> Tensor:
        nonlocal start
        array, start = packed[start : start + length], start + length + -length % _ALIGNMENT
        return array

    ends, sizes = take(local_experts), [sum(piece.received) for piece in route.pieces]
    return ends, [Indices(take(size), take(size), take(local_experts)) for size in sizes]


def _transposing(counts: np.ndarray) -> np.ndarray:
    """Runs of `counts[i, j]` rows lie in the order of i, then j. This index gathers them in the order of j, then i."""
    starts = counts.cumsum().reshape(counts.shape) - counts
    lengths = counts.T.flatten()
    shifts = starts.T.flatten() - (lengths.cumsum() - lengths)
    return np.arange(lengths.sum(), dtype=np.int32) + shifts.astype(np.int32).repeat(lengths)
