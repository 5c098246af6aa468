"""What a script sees of a parallelized sequence classifier: each row's pooled scores, and transformers' loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForSequenceClassificationLoss
from transformers.modeling_outputs import SequenceClassifierOutput

from ds_tp.comm.host import to_device
from ds_tp.errors import UserError
from ds_tp.hf.classifier import pooled_positions
from ds_tp.hf.patches import is_upstream
from ds_tp.models.causal_lm import checked_batch
from ds_tp.models.objective import MicroBatch
from ds_tp.models.stage import Stage


def forward(
    stage: Stage,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    num_items_in_batch: Tensor | int | None = None,  # transformers' classifiers ignore it too
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """Return the `logits`, `[batch, labels]`, and the mean `loss` if there are labels."""
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    batch, fields = checked_batch(stage, given, options, labels=labels)
    output = stage.forward(
        MicroBatch(batch, lambda scores: pooled_output(stage.model, scores.logits(), fields, labels))
    )
    return output.to_tuple() if return_dict is False else output


def pooled_output(model: Any, scores: Tensor, fields: Mapping[str, Tensor], labels: Tensor | None = None) -> Any:
    """The classifier's output, from the scores of all tokens, `[batch, length, labels]`.

    `fields` holds the batch's `input_ids` and any `attention_mask`, on the host.
    """
    rows, positions = torch.arange(len(scores)), pooled_positions(model, fields["input_ids"])
    if "attention_mask" in fields and not fields["attention_mask"][rows, positions].all():
        raise UserError(
            "The classifier would score a row by a token that attention_mask hides, and a parallel model does not "
            "compute padding. Set model.config.pad_token_id to the token with which the rows are padded."
        )
    logits = scores[*to_device(torch.stack([rows, positions]), scores.device)]
    if labels is None:
        return SequenceClassifierOutput(logits=logits)
    if not is_upstream(type(model).forward) or hasattr(model, "_loss_function"):
        raise UserError(
            f"{type(model).__name__} may compute another loss than transformers' classifiers do. Call it without "
            "labels, and compute the loss from its logits."
        )
    loss = ForSequenceClassificationLoss(labels, logits, model.config)
    return SequenceClassifierOutput(loss=loss, logits=logits)
