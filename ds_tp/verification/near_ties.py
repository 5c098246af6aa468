"""Keeping near-ties in routing out of a check. Rounding may settle one either way, and both answers are right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ds_tp.context_parallel.collator import Samples
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.hf.moe import is_expert_stack
from ds_tp.models.reference import documents_of, fields_of, logits_of

MARGIN = 1e-5  # of the best score


class _NearTies(TorchFunctionMode):
    """Sees each `topk` over a document's tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.first = self._tokens = tokens

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and len(scores := args[0]) == self._tokens:
            top_k = result[0].shape[-1]
            if top_k < scores.shape[-1]:
                ranked = scores.sort(descending=True).values
                best, last, next_best = ranked[..., 0], ranked[..., top_k - 1], ranked[..., top_k]
                # Scores that are all equal, as from a router of zeros, are so in every layout.
                is_close = (last - next_best <= MARGIN * best.abs()) & (best > ranked[..., -1])
                self.first = min([self.first, *is_close.reshape(self._tokens, -1).any(1).nonzero()[:1, 0].tolist()])
        return result


@torch.no_grad()
def without_near_ties(reference: nn.Module, samples: Samples) -> tuple[Tensor | None, int]:
    """The labels, masked from each document's first near-tie on, and how many targets that leaves out."""
    if not any(is_expert_stack(owner, each) for owner in reference.modules() for each in owner.parameters(False)):
        return None, 0
    input_ids, labels, position_ids = fields_of(samples, next(reference.parameters()).device)
    labels, left_out = labels.clone(), 0
    for document in documents_of(position_ids):
        with _NearTies(len(input_ids[document])) as ties:
            logits_of(reference, input_ids[document][None], position_ids[document][None])
        affected = labels[document][ties.first + 1 :]
        left_out += int((affected != IGNORE_INDEX).sum())
        affected.fill_(IGNORE_INDEX)
    return labels.cpu() if left_out else None, left_out
