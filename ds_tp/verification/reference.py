"""The untouched transformers model, under peft if the run trains LoRA."""

from typing import Any

import torch
from torch import nn

from ds_tp import hub
from ds_tp.config import ModelConfig
from ds_tp.hf.config import build_model, meta_model, model_class_of
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.hub_kernels import without_hub_kernels
from ds_tp.models.lora.peft_model import describe, parameters_of
from ds_tp.models.lora.record import from_peft
from ds_tp.models.trainable import select_trained
from ds_tp.sharding.source import TensorSource, read_whole


def untouched_model(model: ModelConfig, hf_config: HfConfig, weights: TensorSource) -> nn.Module:
    """A pretrained model is loaded by transformers itself, so that our reading of its files is checked too."""
    # SDPA would drop a soft cap or sinks in silence, and the grouped experts refuse some widths.
    has_cap = getattr(hf_config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    has_sinks = any("sink" in name for name in meta_model(hf_config).state_dict())
    options = {"attn_implementation": "eager" if has_cap or has_sinks else None, "experts_implementation": "eager"}
    with without_hub_kernels():
        reference = _base_model(model, hf_config, weights, options)
    if model.has_lora or model.freeze:
        reference = select_trained(reference, model, dropout=False)
    if model.has_lora:
        parameters = parameters_of(reference)
        for name, shape in describe(reference).shapes.items():
            from_peft(name, parameters[name].detach(), shape).copy_(read_whole(weights, name, shape))
    return reference


def _base_model(model: ModelConfig, hf_config: HfConfig, weights: TensorSource, options: dict[str, Any]) -> Any:
    if model.init == "pretrained":
        options |= {"config": hf_config if model.overrides else None, "ignore_mismatched_sizes": model.sets_vocabulary}
        folder = hub.config_folder(str(model.name_or_path))
        reference, report = model_class_of(hf_config).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
        missing = {name for name, *_ in report["mismatched_keys"]}  # those that grow
    else:
        reference = build_model(hf_config, **options)
        missing = reference.state_dict().keys()
    for name, tensor in reference.state_dict().items():
        if name in missing:
            tensor.copy_(read_whole(weights, name, tuple(tensor.shape)))
    return reference
