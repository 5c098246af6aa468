"""A decoder's sequence classifier: it scores every token, and returns the scores of each row's last one."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.hub_kernels import without_hub_kernels

SCORE_WEIGHT = "score.weight"
_SUFFIX = "ForSequenceClassification"


def score_layer(model: object) -> nn.Module | None:
    """The layer that scores the tokens, or None if the model is no such classifier."""
    is_classifier = any(kind.__name__.endswith(_SUFFIX) for kind in type(model).__mro__)
    return layer if is_classifier and isinstance(layer := getattr(model, "score", None), nn.Module) else None


def meta_classifier(hf_config: HfConfig) -> Any:
    """The classifier with names and shapes, but no values."""
    from transformers import AutoModelForSequenceClassification

    with torch.device("meta"), without_hub_kernels():
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        return AutoModelForSequenceClassification.from_config(deepcopy(hf_config), **options)


def pooled_positions(model: Any, input_ids: Tensor) -> Tensor:
    """For each row, the position that transformers pools: the last that does not hold the config's pad token."""
    pad_id, length = getattr(model.config.get_text_config(), "pad_token_id", None), input_ids.shape[1]
    if pad_id is not None:
        return (torch.arange(length, device=input_ids.device) * (input_ids != pad_id)).argmax(1)
    if len(input_ids) > 1:
        raise UserError("A classifier finds each row's end by the pad token. Set model.config.pad_token_id.")
    return input_ids.new_full((1,), length - 1)
