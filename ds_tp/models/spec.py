"""A model's spec: where its embedding, layers and head are, and the strategy for each block of a layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import Any

from torch import nn

from ds_tp.hf.own_loss import OwnLoss
from ds_tp.models.blocks.attention import Attention
from ds_tp.models.blocks.base import Block, CpTier, Tier
from ds_tp.models.blocks.experts import Experts
from ds_tp.models.blocks.mlp import MLP
from ds_tp.models.blocks.norm import Norm
from ds_tp.models.blocks.recurrent import Recurrent
from ds_tp.models.lora.record import parse_factor

BLOCK_KINDS: list[type[Block]] = [Norm, MLP, Experts, Recurrent, Attention]
"""A module is of the first kind that matches it."""


class Sharding(IntEnum):
    """How far the model's own `forward` lets us shard the sequence."""

    NONE = 0  # it runs on one whole document at a time
    CONTEXT = 1  # over cp
    LAYERS = 2  # and within the layers over tp, in reduce_scatter mode
    EVERYWHERE = 3


@dataclass(frozen=True)
class ProbeResult:
    """What the parity probe found of a model. Parameters are named by `pattern_of`."""

    sharding: Sharding = Sharding.NONE
    tiers: Mapping[str, Tier] = field(default_factory=dict)  # by a block's class; one that is not here gets its last
    splits_vocabulary: bool = False
    needs_eager: bool = False  # torch's fused attention would leave something out
    layer_outputs: int | None = None  # how many values a layer returns, if it returns a tuple
    prologue: tuple[str, ...] = ()  # the parameters that are used before the first layer
    unused: tuple[str, ...] = ()  # those that text never reaches
    is_random: bool = False  # it draws random numbers in training, even without dropout
    own_loss: OwnLoss = OwnLoss.NEXT_TOKEN
    ignores_token_types: bool = True  # as far as they are all 0

    @property
    def has_blocks_by_document(self) -> bool:
        return any(tier.cp is CpTier.BY_DOCUMENT for tier in self.tiers.values())


@dataclass(frozen=True)
class ModelSpec:
    """A parameter of a layer that is in none of its blocks is applied to each token by itself."""

    model: Any
    layers: nn.ModuleList
    blocks: list[list[Block]]  # of each layer
    findings: ProbeResult

    @classmethod
    def of(cls, model: Any, findings: ProbeResult, tp: int, tp_rank: int = 0) -> "ModelSpec":
        layers = find_layers(model)
        blocks = [list(_blocks(layer, tp, tp_rank)) for layer in layers]
        for block in chain(*blocks):
            block.choose_tier(findings.tiers.get(block.class_name), in_sharded_model=bool(findings.sharding))
        return cls(model, layers, blocks, findings)

    @property
    def all_blocks(self) -> list[Block]:
        return list(chain(*self.blocks))

    def dispatched_blocks(self) -> list[Block]:
        """The mixtures whose experts can be sharded."""
        return [block for block in self.all_blocks if block.experts and not block.is_replicated]

    def ladders(self) -> dict[str, list[Tier]]:
        """For each class of block, the tiers that its structure allows, the best first."""
        allowed = defaultdict[str, set[Tier]](set)
        for block in self.all_blocks:
            allowed[block.class_name].update(block.tiers)
        return {name: sorted(tiers) for name, tiers in allowed.items()}

    def is_unused(self, parameter_name: str) -> bool:
        return pattern_of(parameter_name) in self.findings.unused


def pattern_of(name: str) -> str:
    """A parameter's name without its indices, which is the same in a tiny copy of the model.

    An adapter goes by the name of its weight.
    """
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", (parse_factor(name) or [name])[0])


def find_layers(model: Any) -> nn.ModuleList:
    """The largest list of modules in the text decoder, or an empty one."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    for root in (decoder, model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        lists = [each for each in lists if not any(isinstance(module, nn.Embedding) for module in each.children())]
        if lists:
            return max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return nn.ModuleList()


def _blocks(module: nn.Module, tp: int, tp_rank: int) -> Iterator[Block]:
    for child in (child for child in module.children() if list(child.parameters())):
        block = next(filter(None, (kind.match(child, tp, tp_rank) for kind in BLOCK_KINDS)), None)
        yield from [block] if block else _blocks(child, tp, tp_rank)
