"""A causal convolution across the cp ranks. Each shares its halo: the few tokens just before another rank's."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.convolution import Taps, causal_convolution
from ds_tp.tensor_parallel.mappings import enter_parallel


class _Plan(NamedTuple):
    shared: Tensor  # the local tokens that are in this rank's halo
    taps: Taps


def context_parallel_convolution(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, split: SequenceSplit, *, silu: bool
) -> Tensor:
    """Convolve within each document. `tokens` is `[local tokens of all rows, channels]`, in any cp mode."""
    shared, taps = split.planned(_plan, weight.shape[1], tokens.device)
    if len(shared):
        halo = enter_parallel(tokens.index_select(0, shared), split.pg, "reduce_scatter")
    else:
        halo = tokens.new_empty(0, tokens.shape[1])
    return causal_convolution(tokens, halo, taps, weight, bias, silu=silu)


def _plan(split: SequenceSplit, width: int, device: torch.device) -> _Plan:
    (rows, count), rank = split.local_shape, split.pg.rank()
    columns = split.columns()
    holder = columns.flatten().argsort() // count
    is_shared = torch.zeros(split.length, dtype=torch.bool)
    for distance in range(1, width):
        is_shared[:-distance] |= holder[:-distance] != holder[distance:]
    halos = [is_shared[held].nonzero().flatten() for held in columns]
    halo_size, row_numbers = max(map(len, halos)), torch.arange(rows)[:, None]

    # Where each token of the full rows is in the convolution's table, if it is there.
    local_tokens = rows * count
    zero_row = local_tokens + len(halos) * rows * halo_size
    table = torch.full((rows, split.length), zero_row)
    for peer, halo in enumerate(halos):
        table[:, columns[peer, halo]] = local_tokens + (peer * rows + row_numbers) * halo_size + torch.arange(len(halo))
    table[:, columns[rank]] = torch.arange(local_tokens).view(rows, count)

    distances = torch.arange(width - 1, -1, -1)
    is_in_document = distances <= split.offsets()[:, columns[rank], None]
    earlier = table[:, (columns[rank, :, None] - distances).clamp(min=0)]
    sources = torch.where(is_in_document, earlier, zero_row).flatten(0, 1)
    readers = torch.full((zero_row + 1, width), local_tokens)
    readers.scatter_(0, sources, torch.arange(local_tokens)[:, None].expand_as(sources))
    shared = (row_numbers * count + F.pad(halos[rank], (0, halo_size - len(halos[rank])))).flatten()
    return _Plan(to_device(shared, device), Taps(to_device(sources, device), to_device(readers, device)))
