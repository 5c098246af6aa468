"""The tp collectives of generation, which has no backward pass, and shards no tokens but the prompt's."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives


class PromptShards:
    """Between `begin` and `end`, each rank holds one shard of a batch's tokens. At other times, it holds all of them.

    A full tensor is `[batch, length, ...]`. A shard is `[1, tokens, ...]`, cut from the rows as they lie end to end.
    A model may flatten the first two dimensions of either.

    Attributes:
        is_enabled: whether a prompt is sharded at all.
        rows: the batch and the length, while the tokens are sharded.
    """

    def __init__(self, pg: ProcessGroup, *, is_enabled: bool) -> None:
        self.pg, self.is_enabled = pg, is_enabled
        self.rows: torch.Size | None = None

    def begin(self, full: Tensor) -> Tensor:
        """Shard the hidden states, unless each row has only one token."""
        self.rows = full.shape[:2] if full.shape[1] > 1 else None
        return self.take(full)

    def end(self, shard: Tensor) -> Tensor:
        full, self.rows = self.gather(shard), None
        return full

    def take(self, full: Tensor) -> Tensor:
        if self.rows is None:
            return full
        shard = self._padded(full).chunk(self.pg.size())[self.pg.rank()].clone()
        return shard.unsqueeze(0) if full.shape[:2] == self.rows else shard

    def gather(self, shard: Tensor) -> Tensor:
        if self.rows is None:
            return shard
        full = collectives.all_gather(shard[0] if shard.ndim > 2 else shard, self.pg)()[: self.rows.numel()]
        return full.unflatten(0, self.rows) if shard.ndim > 2 else full

    def reduce(self, term: Tensor) -> Tensor:
        """Sum the ranks' terms, which are full tensors. This may overwrite `term`."""
        if self.rows is None:
            return collectives.all_reduce(term, self.pg)()
        shard = collectives.reduce_scatter(self._padded(term), self.pg)()
        return shard.unsqueeze(0) if term.shape[:2] == self.rows else shard

    def _padded(self, full: Tensor) -> Tensor:
        tokens = full.flatten(0, 1) if full.shape[:2] == self.rows else full
        missing = -len(tokens) % self.pg.size()
        return F.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, missing)) if missing else tokens
