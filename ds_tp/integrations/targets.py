"""Leaving the tokens that have no target out of the head. In post-training, prompts are often most of a batch."""

from dataclasses import replace

import torch
from torch import Tensor

from ds_tp.comm.host import to_device
from ds_tp.comm.meter import count_work
from ds_tp.models.objective import LazyLogits


class Targets:
    """The tokens that the heads of `models` must score. `is_target` marks them among this cp rank's, on the host.

    Under sequence parallelism all shards must stay equally long, so those with fewer targets keep some other tokens.
    """

    def __init__(self, is_target: Tensor, tp_rank: int, *models: LazyLogits) -> None:
        labels = models[0].batch.labels
        shards = labels.numel() // min(len(model.hidden_states) for model in models)
        by_shard = is_target.view(shards, -1)
        kept = (~by_shard).argsort(dim=1, stable=True)[:, : max(int(by_shard.sum(1).max()), 1)]
        full = kept + by_shard.shape[1] * torch.arange(shards).unsqueeze(1)
        kept, full = to_device(torch.stack([kept, full]), labels.device)
        self._in_shard, self._index, self._shape = kept[tp_rank % shards], full.flatten(), labels.shape

    def select(self, logits: LazyLogits) -> LazyLogits:
        """The same logits for those tokens alone, as one row."""
        hidden_states, batch = logits.hidden_states, logits.batch
        index = self._index if len(hidden_states) == self._shape.numel() else self._in_shard
        labels = batch.labels.flatten().index_select(0, self._index).unsqueeze(0)
        if hidden_states.requires_grad and not logits.head.is_replicated:
            weights = len(logits.head.vocabulary.span) * hidden_states.shape[1]
            count_work("weights", lambda: -2 * weights * (self._shape.numel() - len(self._index)))
        return logits._replace(hidden_states=hidden_states.index_select(0, index), batch=replace(batch, labels=labels))

    def scatter(self, scores: Tensor) -> Tensor:
        """Put that row's `[1, targets, scores]` back among the rank's `[batch, tokens]`. The other tokens get zeros."""
        zeros = scores.new_zeros(self._shape.numel(), scores.shape[-1])
        return zeros.index_copy(0, self._index, scores[0]).unflatten(0, self._shape)
