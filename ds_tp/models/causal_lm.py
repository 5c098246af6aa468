"""What a script sees of a parallelized transformers model: the usual `forward`, on full sequences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ds_tp.context_parallel.collator import Batch, Samples, on_host
from ds_tp.errors import UserError
from ds_tp.models.images.decoder import has_three_axes
from ds_tp.models.images.inputs import MEDIA_INPUTS, TOKEN_TYPES, Images
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.stage import Stage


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
    batch, _ = checked_batch(stage, {"input_ids": input_ids, **given}, options)
    if labels is None:
        logits = stage.forward(MicroBatch(batch, LazyLogits.logits))
        output = CausalLMOutput(logits=kept_logits(logits, logits_to_keep))
    else:
        stage.check_loss()
        targets = torch.as_tensor(batch.counted if num_items_in_batch is None else num_items_in_batch)
        loss = stage.forward(MicroBatch(batch, lambda logits: logits.mean_loss(targets, batch.split.pg)))
        output = CausalLMOutput(loss=loss)
    return output.to_tuple() if return_dict is False else output


def checked_batch(
    stage: Stage, samples: Samples, options: dict[str, Any], **compared: Any
) -> tuple[Batch, dict[str, Tensor]]:
    """This rank's batch, and the samples on the host. Ranks that share them must also agree on `compared`."""
    fields, images = host_inputs(stage, samples, options)
    stage.check_same_samples(fields | compared | {"images": images and images.summary})
    return replace(stage.collate(fields), images=images), fields


def host_inputs(stage: Stage, samples: Samples, options: dict[str, Any]) -> tuple[dict[str, Tensor], Images | None]:
    """Bring the samples to the host, and find their images among the call's `options`.

    Any other option that would change the result is refused.
    """
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    media = {name: given.pop(name) for name in MEDIA_INPUTS if name in given}
    is_harmless = stage.spec.findings.ignores_token_types
    types = {name: given.pop(name) for name in TOKEN_TYPES if name in given and is_harmless}
    samples, positions = _without_axes(stage, samples)
    if not given:
        fields = on_host({**samples, **types})
        images = stage.images_in(fields | media)
        given = {name: marks for name in types if (marks := fields.pop(name)).any() and not images}
        if given and stage.tower:
            raise UserError(f"{', '.join(given)} marks image tokens, but the batch has no pixel_values. Pass them too.")
    if given:
        raise UserError(f"A parallelized model's forward cannot honour {', '.join(given)}.")
    if positions is not None:
        images = replace(images or Images(stage.model.config.image_token_id), positions=positions)
    return fields, images


def _without_axes(stage: Stage, samples: Samples) -> tuple[Samples, Tensor | None]:
    """Take three-axis positions out of the samples. A row of text positions before them marks the documents."""
    positions = samples.get("position_ids")
    if not (isinstance(positions, Tensor) and positions.ndim == 3 and stage.tower and has_three_axes(stage.model)):
        return samples, None
    if len(positions) not in (3, 4) or positions.shape[1:] != samples["input_ids"].shape:
        raise UserError(f"position_ids has shape {tuple(positions.shape)}; with axes, it is [3 or 4, batch, length].")
    positions = positions.cpu()
    return {**samples, "position_ids": positions[0] if len(positions) == 4 else None}, positions[-3:]


def kept_logits(logits: Tensor, logits_to_keep: Tensor | int) -> Tensor:
    return logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


def refuse(*_: object, **__: object) -> NoReturn:
    raise UserError(
        "This rank holds only part of the model, so this transformers method does not work on it. "
        "Use ds-tp export, or parallelize(..., recompute_layer=True)."
    )
