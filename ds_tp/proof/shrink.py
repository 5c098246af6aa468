"""Cutting a run down to what one process can check, while keeping what makes its layout hard."""

import math
from typing import Any

from ds_tp.config import Config
from ds_tp.models.description import computed_fields, shape_of
from ds_tp.models.families import ModelDescription, family_of
from ds_tp.run.inputs import tokenizer_name

_MOST_LOGITS = 2**27  # the reference holds a whole document's, in fp64
_SMALL_HEAD_DIM = 8


def shrink(config: Config, description: ModelDescription, most_parameters: int) -> tuple[Config, list[str]]:
    """A resolved config for the check, and what was changed. Head counts, vocabulary and layout stay."""
    shape, changes, notes = shape_of(description), dict[str, Any](), []
    if shape.parameters > most_parameters:
        fields = _smaller_fields(description, config.parallelism.pp)
        tokenizer = tokenizer_name(config)
        changes["model"] = {"overrides": fields, "tokenizer": tokenizer, "plugins": config.model.plugins}
        notes.append(
            f"{shape.parameters:,} parameters are too many for one process, so the model is shrunk to "
            f"{fields['num_hidden_layers']} layers of width {fields['hidden_size']}, with random weights. "
            "Its head counts and the layout are kept."
        )
    if config.data.seq_len * shape.vocab > _MOST_LOGITS:
        changes["data.seq_len"] = _MOST_LOGITS // shape.vocab
        changes["data.overlong"] = "refuse" if config.data.pack else "split"
        notes.append(f"Samples are cut to {changes['data.seq_len']} tokens, so that the reference's logits fit.")
        window = min(filter(None, shape.windows), default=math.inf)
        if changes["data.seq_len"] // 2 < window < config.data.seq_len and hasattr(description, "sliding_window"):
            changes["model.overrides.sliding_window"] = max(1, changes["data.seq_len"] // 4)
            notes.append(f"The window is cut to {changes['model.overrides.sliding_window']}, so that it still masks.")
    if config.accumulation_steps > 2:
        changes["deepspeed.gradient_accumulation_steps"] = 2
        changes["deepspeed.train_batch_size"] = config.batch_size // config.accumulation_steps * 2
        notes.append(f"A step has 2 micro-batches, not {config.accumulation_steps}.")
    if config.bf16:
        notes.append("The check runs in fp32: bf16's rounding would hide a small fault.")
    return config.updated(changes), notes


def _smaller_fields(description: ModelDescription, pp: int) -> dict[str, Any]:
    family, shape = family_of(description.model_type), shape_of(description)
    kinds = [(family.window(description, index), family.rotary(description, index)) for index in range(shape.layers)]
    layers = min(shape.layers, max(2, pp, *(kinds.index(kind) + 1 for kind in kinds)))
    hidden = shape.heads * _SMALL_HEAD_DIM
    fields = {
        name: value[:layers] if isinstance(value, list) and len(value) == shape.layers else value
        for name, value in computed_fields(description.to_dict()).items()
        if hasattr(description, name)
    }
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "head_dim": _SMALL_HEAD_DIM}
    return fields | sizes | {"intermediate_size": min(shape.mlp, 2 * hidden + shape.mlp % hidden)}
