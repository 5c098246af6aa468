"""Which of a model's parameters train: `model.lora`, `model.adapter` and `model.freeze`."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.models.lora.peft_model import describe
from ds_tp.models.lora.wrapping import with_peft


def select_trained(model: Any, settings: ModelConfig, *, dropout: bool = True) -> Any:
    """Add the adapters and freeze what the settings say. With LoRA it returns the `PeftModel` around the model.

    `dropout=False` turns the adapters' dropout off.
    """
    adapted = with_peft(model, settings, dropout=dropout) if settings.has_lora else model
    for pattern in settings.freeze or ():
        named = model.named_parameters(remove_duplicate=False)  # a tied weight goes by either name
        if not (matched := [each for name, each in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            example = next(name for name, _ in model.named_parameters())
            raise UserError(f"model.freeze: {pattern!r} matches no parameter. Their names are like {example}.")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model.freeze leaves nothing to train.")
    if settings.has_lora:
        describe(adapted)  # for its refusals
    return adapted


def trained_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
