"""The loss that a model's own `forward` computes from labels. ds_tp computes cross-entropy in its place."""

import math
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.classifier import score_layer
from ds_tp.hf.moe import balancing_of


class OwnLoss(IntEnum):
    """The kinds of loss that a model's `forward` may compute, from the most to the least usual."""

    NEXT_TOKEN = 0  # the mean cross-entropy of each label, given the tokens before it; or the model has no loss
    UNSHIFTED = 1  # the same, but it expects labels that the caller has shifted
    OTHER = 2


@torch.no_grad()
def own_loss_of(model: Any) -> OwnLoss:
    """Find which loss the unmodified model computes, by running it on a few tokens."""
    if score_layer(model):
        return OwnLoss.OTHER
    input_ids = torch.arange(4, 12, device=model.device)[None]
    labels = input_ids.flip(1).masked_fill(input_ids == 7, IGNORE_INDEX)
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False}
    inputs |= {"output_router_logits": False} if balancing_of(model) else {}

    def call(**more: Any) -> Any:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):  # the same dropout twice
            return model(**inputs, **more)

    try:
        logits, loss = call().logits[0].double(), call(labels=labels.clone()).loss
        value, rounding = float(loss), 16 * torch.finfo(loss.dtype).eps
    except Exception:  # A model that takes no labels may raise anything.
        return OwnLoss.NEXT_TOKEN
    candidates = {OwnLoss.NEXT_TOKEN: (logits[:-1], labels[0, 1:]), OwnLoss.UNSHIFTED: (logits, labels[0])}
    matches = (
        kind for kind, pair in candidates.items() if math.isclose(F.cross_entropy(*pair), value, rel_tol=rounding)
    )
    return next(matches, OwnLoss.OTHER)


def check_own_loss(model: Any, found: OwnLoss, accepted: OwnLoss = OwnLoss.UNSHIFTED) -> None:
    """Refuse to compute cross-entropy for a model that would compute something else."""
    name = type(model).__name__
    function = getattr(model, "_loss_function", LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss))
    if function is not ForCausalLMLoss:
        cause = f"The loss_function of this {name} is not transformers' cross-entropy. Remove it"
    elif found is OwnLoss.OTHER:
        cause = (
            f"The loss of {name} is not plain cross-entropy: it has another term, such as a z-loss. Turn that off "
            "(for Bamba, set z_loss_coefficient to 0)"
        )
    elif found > accepted:
        cause = f"{name} expects labels that are shifted already, and a parallel model shifts them. Use SFTTrainer"
    else:
        return
    raise UserError(f"{cause}, or compute the loss in your script, with `compute_loss` or a `loss_fn`.")
