"""The towers of a multimodal model: all of it that is neither its text decoder nor its head."""

from typing import Any

from torch import nn

from ds_tp.hf.classifier import score_layer


def tower_modules(model: Any) -> list[nn.Module]:
    decoder, text = model.get_decoder(), _text_modules(model)
    return [module for module in model.modules() if module not in text and decoder not in module.modules()]


def tower_parameters(model: Any) -> dict[str, nn.Parameter]:
    if model.config.get_text_config(decoder=True) is model.config:
        return {}
    text = {parameter for module in _text_modules(model) for parameter in module.parameters(recurse=False)}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in text}


def has_vision_tower(model: Any) -> bool:
    has_config = getattr(model.config, "vision_config", None) is not None
    return has_config and hasattr(joining_module(model), "get_image_features")


def joining_module(model: Any) -> Any:
    """The module that runs the vision tower, and puts its features among the text's embeddings."""
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


def _text_modules(model: Any) -> set[nn.Module]:
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings(), score_layer(model)))
    return {module for part in parts for module in part.modules()}
