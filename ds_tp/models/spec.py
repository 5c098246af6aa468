"""A model's spec: where its embeddings, layers and head are, and the strategy for each of its blocks."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import Any, Self

from torch import Tensor, nn

from ds_tp.config import ParallelismConfig
from ds_tp.hf.classifier import score_layer
from ds_tp.hf.fields import dropout_rates
from ds_tp.hf.moe import Balancing, balancing_of
from ds_tp.hf.own_loss import OwnLoss
from ds_tp.hf.towers import tower_modules
from ds_tp.models.blocks.attention import Attention
from ds_tp.models.blocks.base import REPLICATED, SPLIT, Block, CpTier, Tier
from ds_tp.models.blocks.compressed_attention import CompressedAttention
from ds_tp.models.blocks.experts import Experts
from ds_tp.models.blocks.llama4 import InputScaledExperts, TemperedAttention
from ds_tp.models.blocks.mlp import MLP
from ds_tp.models.blocks.norm import Norm
from ds_tp.models.blocks.recurrent import Recurrent
from ds_tp.models.blocks.score import ScoreHead
from ds_tp.models.blocks.sparse_attention import IndexedAttention
from ds_tp.models.blocks.vocabulary import Embedding, Head, ReplicatedHead, SplitHead
from ds_tp.models.lora.record import parse_factor
from ds_tp.models.reference import logits_of
from ds_tp.tensor_parallel.mappings import splits_sequence

BLOCK_KINDS: list[type[Block]] = [
    Norm,
    MLP,
    InputScaledExperts,
    Experts,
    Recurrent,
    IndexedAttention,
    CompressedAttention,
    TemperedAttention,
    Attention,
]
"""A module in a layer is of the first kind that matches it."""


class Sharding(IntEnum):
    """How far the model's original `forward` lets us shard the sequence."""

    NONE = 0  # it runs on one full document at a time
    CONTEXT = 1  # over cp
    LAYERS = 2  # and within the layers over tp, in reduce_scatter mode
    EVERYWHERE = 3  # and before and after the layers too


@dataclass(frozen=True)
class ImageForm:
    """How a model takes images, as the probe found."""

    extents: tuple[str, ...] = ()  # the input that gives each image's extent, unless all are of one size
    levels: int = 1  # of features for a token: its embedding, and one for each layer with deepstack features
    reached: tuple[str, ...] = ()  # the tower's parameters that get a gradient, by their full names
    problem: str | None = None  # why it takes none


@dataclass(frozen=True)
class ProbeResult:
    """What the parity probe found out about a model. It names parameters by `pattern_of`."""

    sharding: Sharding = Sharding.NONE
    tiers: Mapping[str, Tier] = field(default_factory=dict)  # by a block's class; one that is not here gets its last
    splits_vocabulary: bool = False
    needs_eager: bool = False  # torch's fused attention would leave something out
    layer_outputs: int | None = None  # how many values a layer returns, if it returns a tuple
    prologue: tuple[str, ...] = ()  # the parameters that are used before the first layer
    unused: tuple[str, ...] = ()  # the parameters that text never reaches
    reshaping_mlps: tuple[str, ...] = ()  # the classes of MLP that do not return one tensor of their input's shape
    is_random: bool = False  # it draws random numbers in training, even without dropout
    own_loss: OwnLoss = OwnLoss.NEXT_TOKEN  # what the untouched model computes from labels
    ignores_token_types: bool = True  # token types that are all 0 do not change its result
    images: ImageForm | None = None  # None if it is to take only text

    @property
    def has_blocks_by_document(self) -> bool:
        return any(tier.cp is CpTier.BY_DOCUMENT for tier in self.tiers.values())

    def shards_sequence_in_layers(self, layout: ParallelismConfig) -> bool:
        return splits_sequence(layout.tp_mode) and layout.tp > 1 and self.sharding >= Sharding.LAYERS


@dataclass(frozen=True)
class GenerationForm:
    """How a model generates exactly on its shards, as the probe found."""

    use_cache: bool = True
    takes_padding: bool = True  # a prompt that is padded on the left gives what it gives alone
    eager: bool = False
    shards_prompt: bool = False  # over tp, between the blocks
    problem: str | None = None  # why it cannot generate in any form


@dataclass(frozen=True)
class ModelSpec:
    """All that a `Stage` needs to know of a model. `of` reads it from a transformers model, and a plan fills it too.

    Attributes:
        blocks: the blocks of each layer. A layer applies any other parameter of its own to each token separately.
        tied_name: the name of the weight that the embedding and the head share.
        document_logits: given the model's `forward`, one document's ids and its positions, it returns the logits.
        document_shards: the number of tp ranks over which one document's hidden states are sharded between the layers.
    """

    model: Any
    layers: nn.ModuleList
    findings: ProbeResult
    head: Head
    blocks: Sequence[Sequence[Block]] = ()
    embeddings: Sequence[Block] = ()
    outer_norms: Sequence[Block] = ()
    tied_name: str | None = None
    document_logits: Callable[[Callable[..., Any], Tensor, Tensor], Tensor] = logits_of
    document_shards: int = 1
    has_plan: bool = False

    @classmethod
    def of(cls, model: Any, findings: ProbeResult, tp: int, tp_rank: int = 0) -> Self:
        layers = find_layers(model)
        inner = {*layers.modules(), *(tower_modules(model) if findings.images else ())}
        outside = {name: module for name, module in model.named_modules() if module not in inner}
        blocks = [list(_blocks(layer, tp, tp_rank)) for layer in layers]
        norms = list(filter(None, (Norm.match(module, tp, tp_rank) for module in outside.values())))
        for block in chain(*blocks, norms):
            block.choose_tier(findings.tiers.get(block.class_name), in_sharded_model=bool(findings.sharding))

        if findings.splits_vocabulary:
            tables = dict.fromkeys([model.get_input_embeddings(), *_other_tables(outside, findings, tp)])
            embeddings = [Embedding(table, [SPLIT]) for table in tables]
        else:
            embeddings = [Embedding(model.get_input_embeddings(), [REPLICATED])]
        return cls(model, layers, findings, _head(model, findings), blocks, embeddings, norms, tied_weight_name(model))

    @property
    def all_blocks(self) -> list[Block]:
        """The blocks of all layers."""
        return list(chain(*self.blocks))

    @property
    def ends(self) -> list[Block]:
        """The blocks before and after the layers."""
        return [*self.embeddings, *self.outer_norms, self.head]

    def blocks_of(self, layers: Container[int]) -> list[tuple[int, Sequence[Block]]]:
        return [(index, blocks) for index, blocks in enumerate(self.blocks) if index in layers]

    def dispatched_blocks(self) -> list[Block]:
        """The mixtures whose experts can be sharded."""
        return [block for block in self.all_blocks if block.experts and not block.is_replicated]

    def ladders(self) -> dict[str, list[Tier]]:
        """For each class of block, the tiers that its structure allows, the best first."""
        allowed = defaultdict[str, set[Tier]](set)
        for block in self.all_blocks:
            allowed[block.class_name].update(block.tiers)
        return {name: sorted(tiers) for name, tiers in allowed.items()}

    def shards_sequence_in_layers(self, layout: ParallelismConfig) -> bool:
        return self.findings.shards_sequence_in_layers(layout)

    def shards_sequence_at_ends(self, layout: ParallelismConfig) -> bool:
        return self.shards_sequence_in_layers(layout) and self.findings.sharding is Sharding.EVERYWHERE

    def is_unused(self, parameter_name: str) -> bool:
        """Whether no input that the model takes gives this parameter a gradient."""
        reached = self.findings.images.reached if self.findings.images else ()
        return pattern_of(parameter_name) in self.findings.unused and _weight_name(parameter_name) not in reached

    def is_early(self, parameter_name: str) -> bool:
        """Whether the first pipeline stage holds this parameter, if it is outside the layers."""
        prologue = self.findings.prologue
        return parameter_name in prologue or pattern_of(parameter_name) in prologue or self.is_unused(parameter_name)

    def balancing(self) -> Balancing | None:
        return None if self.has_plan else balancing_of(self.model)

    def draws_random_numbers(self) -> bool:
        """Whether a stage must seed the model's passes. A plan's dropout layers seed themselves."""
        if self.has_plan:
            return False
        config = self.model.config
        parts = config.get_text_config(), *([config.vision_config] if self.findings.images else ())
        rates = (dropout_rates(part.to_dict()) for part in parts)
        in_modules = (module.p for module in self.model.modules() if isinstance(module, nn.Dropout))
        return self.findings.is_random or any(rates) or any(in_modules)


def pattern_of(name: str) -> str:
    """A parameter's name without its indices, which is the same in a tiny copy of the model.

    An adapter goes by the name of its weight.
    """
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", _weight_name(name))


def _weight_name(name: str) -> str:
    return (parse_factor(name) or [name])[0]


def find_layers(model: Any) -> nn.ModuleList:
    """The largest list of modules in the text decoder, or an empty one."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    for root in (decoder, model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        lists = [each for each in lists if not any(isinstance(module, nn.Embedding) for module in each.children())]
        if lists:
            return max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return nn.ModuleList()


def tied_weight_name(model: Any) -> str | None:
    """The name of the weight that a transformers model's embedding and head share, if they share one."""
    head, embedding = (
        getattr(end, "weight", None) for end in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    return (
        next((name for name, weight in model.named_parameters() if weight is head), None) if head is embedding else None
    )


def _head(model: Any, findings: ProbeResult) -> Head:
    if layer := score_layer(model):
        return ScoreHead(layer)
    if findings.splits_vocabulary:
        return SplitHead(model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None))
    return ReplicatedHead()


def _blocks(module: nn.Module, tp: int, tp_rank: int) -> Iterator[Block]:
    for child in (child for child in module.children() if list(child.parameters())):
        block = next(filter(None, (kind.match(child, tp, tp_rank) for kind in BLOCK_KINDS)), None)
        yield from [block] if block else _blocks(child, tp, tp_rank)


def _other_tables(outside: Mapping[str, nn.Module], findings: ProbeResult, tp: int) -> Iterator[nn.Module]:
    """Find the other tables that are read before the layers, such as learned positions, whether they train or not.

    Their output is added to the embedding's, so they must be sharded like it.
    """
    for name, table in outside.items():
        if (
            type(table) is nn.Embedding
            and table.num_embeddings >= tp
            and pattern_of(f"{name}.weight") in findings.prologue
        ):
            yield table
