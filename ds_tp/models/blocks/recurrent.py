"""Recurrences and convolutions. They need a document's tokens in order, so they are replicated over tp and over cp."""

import re
from typing import Self

from torch import nn

from ds_tp.models.blocks.base import BY_DOCUMENT, Block, is_single_layer

MIXES_TOKENS = re.compile(r"Attention|Attn|Mixer|Mamba|Delta|Conv|Recurrent|LSTM|Indexer")


class Recurrent(Block):
    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        has_convolution = any(isinstance(inner, nn.Conv1d) for inner in module.modules())
        return cls(module, [BY_DOCUMENT]) if has_convolution and mixes_tokens(module) else None


def mixes_tokens(module: nn.Module) -> bool:
    """Whether its name is that of attention, a recurrence or a convolution, and not of a layer that holds one."""
    name = type(module).__name__
    return (
        bool(MIXES_TOKENS.search(name))
        and "Layer" not in name.replace("MambaLayer", "")
        and not is_single_layer(module)
    )
