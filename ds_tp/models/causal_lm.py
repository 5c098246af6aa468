"""What a script sees of a parallelized transformers model: the usual `forward`, on full sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ds_tp.context_parallel.collator import Samples, on_host
from ds_tp.errors import UserError
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.stage import Stage

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def take_over(stage: Stage, script_forward: Callable[..., Any]) -> None:
    """Make the stage the model's `forward`, and refuse the methods that need all its weights."""
    model = stage.model
    stage.take_over(partial(script_forward, stage))
    model.save_pretrained = refuse
    model.activation_checkpointing_enable = model.gradient_checkpointing_enable = refuse


def forward(
    stage: Stage,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    num_items_in_batch: Tensor | int | None = None,
    logits_to_keep: Tensor | int = 0,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """Return the mean `loss` if there are labels, and the `logits` if not."""
    given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
    fields = host_fields(stage, {"input_ids": input_ids, **given}, options)
    stage.check_same_samples(fields)
    batch = stage.collate(fields)
    if labels is None:
        logits = stage.forward(MicroBatch(batch, LazyLogits.logits))
        output = CausalLMOutput(logits=kept_logits(logits, logits_to_keep))
    else:
        stage.check_loss()
        targets = torch.as_tensor(batch.counted if num_items_in_batch is None else num_items_in_batch)
        loss = stage.forward(MicroBatch(batch, lambda logits: logits.mean_loss(targets, batch.split.pg)))
        output = CausalLMOutput(loss=loss)
    return output.to_tuple() if return_dict is False else output


def host_fields(stage: Stage, samples: Samples, options: dict[str, Any]) -> dict[str, Tensor]:
    """Bring the samples to the host. Refuse any of the call's other `options` that would change its result."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    is_harmless = stage.spec.findings.ignores_token_types
    types = {name: given.pop(name) for name in TOKEN_TYPES if name in given and is_harmless}
    if not given:
        fields = on_host({**samples, **types})
        given = {name: marks for name in types if (marks := fields.pop(name)).any()}
    if given:
        raise UserError(f"A parallelized model's forward cannot honour {', '.join(given)}.")
    return fields


def kept_logits(logits: Tensor, logits_to_keep: Tensor | int) -> Tensor:
    return logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


def refuse(*_: object, **__: object) -> NoReturn:
    raise UserError(
        "This rank holds only part of the model, so this transformers method does not work on it. "
        "Use ds-tp export, or parallelize(..., recompute_layer=True)."
    )
