"""The `model.lora` block."""

from typing import Annotated, ClassVar

from pydantic import Field

from ds_tp.config.base import ConfigSection
from ds_tp.config.rules import Number, Positive, Size, Text, Texts

_LARGEST_RANK = 2**16  # no low rank for a layer of any real model


class LoraSettings(ConfigSection):
    """The arguments of peft's `LoraConfig`, with its defaults, except that all linear layers are targets."""

    section: ClassVar[str] = "model.lora"

    r: Annotated[Size, Field(le=_LARGEST_RANK)] = 8
    lora_alpha: Positive = 8.0
    lora_dropout: Annotated[Number, Field(lt=1)] = 0.0
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    modules_to_save: Texts = Field(default_factory=list)
    use_rslora: bool = False
