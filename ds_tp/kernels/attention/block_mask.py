"""A mask in which each query sees one range of keys, in the block-sparse form that FlexAttention reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128


class BlockMask(NamedTuple):
    """Query i sees the keys from `start[i]` up to `stop[i]`. All tensors are flat, and int32.

    The rest have the names of torch's `BlockMask`: for each block of queries, the number and the indices of the
    blocks of keys that it sees in part, and of those that it sees in full; then the same for each block of keys.
    """

    start: Tensor
    stop: Tensor
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor
    full_kv_indices: Tensor
    q_num_blocks: Tensor
    q_indices: Tensor
    full_q_num_blocks: Tensor
    full_q_indices: Tensor


def block_mask(start: Tensor, stop: Tensor) -> BlockMask:
    """Build the mask on the host, from each query's range of keys. Neither bound may decrease along the queries.

    There are as many keys as queries. Both are padded to whole blocks, and padding sees nothing and is not seen.
    """
    tokens = len(start)
    padded = max(tokens + -tokens % BLOCK, 2 * BLOCK)  # the compiler would build another kernel for a size of 1
    start, stop = (F.pad(bound, (0, padded - tokens), value=tokens) for bound in (start, stop))
    # Since the bounds only rise, the queries that see a key are one range too.
    by_key = (torch.searchsorted(bound, torch.arange(padded), right=True) for bound in (stop, start))
    return BlockMask(*(tensor.int().flatten() for tensor in (start, stop, *_blocks(start, stop), *_blocks(*by_key))))


def _blocks(start: Tensor, stop: Tensor) -> tuple[Tensor, ...]:
    """For each block of rows, the blocks of columns: a run of full ones, with partial ones on either side."""
    start, stop = start.view(-1, BLOCK), stop.view(-1, BLOCK)
    first, full_first = start[:, 0] // BLOCK, -(-start[:, -1] // BLOCK)
    full = (stop[:, 0] // BLOCK - full_first).clamp(min=0)
    partial = (-(-stop[:, -1] // BLOCK) - first - full) * (start < stop).any(1)
    # The tables are only as wide as the longest run, and equally wide: torch 2.11 reads both with one stride.
    steps = torch.arange(max(int(partial.max()), int(full.max()), 2))
    indices, full_indices = first.unsqueeze(1) + steps, full_first.unsqueeze(1) + steps
    indices += (indices >= full_first.unsqueeze(1)) * full.unsqueeze(1)
    return partial, indices.clamp(max=len(start) - 1), full, full_indices.clamp(max=len(start) - 1)
