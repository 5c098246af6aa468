"""A model's spec: where its embedding, layers and head are, and the rule for each block of a layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from itertools import chain
from typing import Any, Literal, NamedTuple

from torch import nn

from ds_tp.hf.moe import find_experts
from ds_tp.hf.own_loss import OwnLoss
from ds_tp.models.in_place.fusable import is_known_mlp, norm_offset
from ds_tp.models.in_place.splits import Split, split_attention, split_mlp
from ds_tp.models.lora.record import parse_factor

_MIXES_TOKENS = re.compile(r"Attention|Attn|Mixer|Mamba|Delta|Conv|Recurrent|LSTM|Indexer")
_HAS_EXPERTS = re.compile(r"Mo[Ee]|Experts")


class Tier(StrEnum):
    """How a block runs, the best first."""

    FUSED = "fused"  # our kernels compute it from its weights; in attention, the projections, norms and rotation
    SPLIT = "split"  # its own code runs on this tp rank's slices
    REPLICATED = "replicated"  # every tp rank runs all of it
    PER_DOCUMENT = "replicated by document"  # and so does every cp rank, on one document at a time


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


class Block(NamedTuple):
    name: str  # within its layer
    module: Any
    kind: Literal["mixer", "mlp", "moe", "norm"]
    tiers: tuple[Tier, ...]  # that its structure allows
    split: Split | None = None
    experts: Any = None  # the module that holds them

    @property
    def class_name(self) -> str:
        return type(self.module).__name__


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
        return cls(model, layers, [list(_blocks(layer, "", tp, tp_rank)) for layer in layers], findings)

    def tier(self, block: Block) -> Tier:
        order, allowed = list(Tier), self.findings.tiers.get(block.class_name, block.tiers[-1])
        tier = next((tier for tier in block.tiers if order.index(tier) >= order.index(allowed)), block.tiers[-1])
        # When the whole model runs by document, its blocks need not. And its ranks do not call their experts together.
        is_whole = not self.findings.sharding and (tier is Tier.PER_DOCUMENT or block.kind == "moe")
        return Tier.REPLICATED if is_whole else tier

    def dispatched_blocks(self) -> list[Block]:
        """The mixtures whose experts can be shared out."""
        return [block for block in chain(*self.blocks) if block.kind == "moe" and self.tier(block) != Tier.REPLICATED]

    def ladders(self) -> dict[str, list[Tier]]:
        """For each class of block, the tiers that its structure allows, the best first."""
        allowed = defaultdict[str, set[Tier]](set)
        for block in chain(*self.blocks):
            allowed[block.class_name].update(block.tiers)
        return {name: [tier for tier in Tier if tier in tiers] for name, tiers in allowed.items()}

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


def _blocks(module: nn.Module, prefix: str, tp: int, tp_rank: int) -> Iterator[Block]:
    """Names only suggest what a block is. The probe decides."""
    for name, child in module.named_children():
        if not (parameters := list(child.parameters())):
            continue
        name, class_name = prefix + name, type(child).__name__
        is_leaf = not any(list(inner.parameters()) for inner in child.children())
        if norm_offset(child) is not None:
            yield Block(name, child, "norm", (Tier.FUSED, Tier.REPLICATED))
        elif is_leaf and not isinstance(child, nn.Conv1d) and len(parameters) <= 2 and "Experts" not in class_name:
            continue  # a norm or a linear layer
        elif split := split_mlp(child, tp, tp_rank):
            fused = (Tier.FUSED,) if is_known_mlp(child) else ()
            yield Block(name, child, "mlp", (*fused, Tier.SPLIT, Tier.REPLICATED), split)
        elif (_HAS_EXPERTS.search(class_name) and not _holds_mixer(child)) or hasattr(child, "experts"):
            experts = find_experts(child)
            tiers = (Tier.FUSED, Tier.SPLIT, Tier.REPLICATED) if experts else (Tier.REPLICATED,)
            yield Block(name, child, "moe", tiers, experts=experts)
        elif _MIXES_TOKENS.search(class_name) and "Layer" not in class_name.replace("MambaLayer", ""):
            is_recurrent = any(isinstance(inner, nn.Conv1d) for inner in child.modules())
            split = None if is_recurrent else split_attention(child, tp, tp_rank)
            allowed = {
                Tier.FUSED: split and split.only_columns_read_input,
                Tier.SPLIT: split,
                Tier.REPLICATED: not is_recurrent,
            }
            yield Block(name, child, "mixer", tuple(tier for tier in Tier if allowed.get(tier, True)), split)
        else:
            yield from _blocks(child, f"{name}.", tp, tp_rank)


def _holds_mixer(module: nn.Module) -> bool:
    return any(_MIXES_TOKENS.search(type(inner).__name__) for inner in module.modules())
