"""The interface of a kind of block: its tiers, what it is given when it is sharded, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from ds_tp.models.activations import ActivationPolicy
from ds_tp.models.blocks.replicated import on_full_prompt, replicating_wrappers
from ds_tp.models.partial_grads import PartialGrad
from ds_tp.models.patching import Wrapper, wrap_forward
from ds_tp.sharding.placement import Placement, placement_of
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.prompt import PromptShards


class TpTier(IntEnum):
    """How a block runs over tp, the best first."""

    FUSED = 0  # our kernels compute it from this rank's slices
    SPLIT = 1  # its original code runs on this rank's slices
    REPLICATED = 2  # every rank runs all of it


class CpTier(IntEnum):
    """How a block runs over cp, the best first."""

    SHARDED = 0  # on this rank's tokens
    BY_DOCUMENT = 1  # every rank runs every document, one at a time


@dataclass(frozen=True, order=True)
class Tier:
    cp: CpTier
    tp: TpTier

    def __str__(self) -> str:
        return self.tp.name.lower() + " by document" * (self.cp is CpTier.BY_DOCUMENT)

    def is_within(self, best: "Tier") -> bool:
        """Whether it is no better than `best` on either axis."""
        return self.tp >= best.tp and self.cp >= best.cp


FUSED, SPLIT, REPLICATED = (Tier(CpTier.SHARDED, tp) for tp in TpTier)
BY_DOCUMENT = Tier(CpTier.BY_DOCUMENT, TpTier.REPLICATED)


@dataclass(frozen=True)
class BlockContext:
    """The ranks over which a block is sharded, and how it runs in training."""

    tp: TensorParallel
    ep_pg: Any = None  # None if the model has no experts that can be sharded
    observe_choices: Callable[[nn.Module, Tensor], None] = lambda *_: None  # is told the experts that tokens chose
    activations: ActivationPolicy = ActivationPolicy()
    is_packed: bool = False  # the model runs once, on this cp rank's tokens of all documents


class Applied(NamedTuple):
    """What a sharded block needs from the code around it."""

    wrappers: Sequence[Wrapper] = ()  # for its `forward`, the innermost first
    partial_grads: Sequence[PartialGrad] = ()  # to be summed over tp
    delayed_wgrads: Sequence[Tensor] = ()  # the weights whose wgrad should wait for the next collective


class Block:
    """A module of a model, with the strategy for sharding its kind. Its hidden states are `[1, tokens, ...]`.

    Attributes:
        tiers: those that its structure allows, the best first. The probe finds which of them are exact.
        tier: the one at which it runs.
        experts: the module that holds its experts, if they follow transformers' experts interface.
    """

    has_matrices: ClassVar[bool] = True  # if not, replicating it costs nothing worth a mention
    has_experts: ClassVar[bool] = False
    is_recurrent: ClassVar[bool] = False
    makes_its_mask: ClassVar[bool] = False  # it ignores the model's, whose making needs a padding mask or none
    experts: Any = None

    def __init__(self, module: Any, tiers: Sequence[Tier]) -> None:
        self.module, self.tiers, self.tier = module, tuple(tiers), tiers[-1]

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        """The block, if this child of a layer looks like one of this kind. The probe then tests that guess."""
        return None

    def placements(self, context: BlockContext) -> dict[str, Placement]:
        """This rank's shard of each parameter that is split, by name. It is not called at a replicated tier."""
        return {}

    def apply(self, context: BlockContext) -> Applied:
        """Make the block run on its shards. It is not called at a replicated tier."""
        return Applied()

    def apply_replicated(self, context: BlockContext) -> Applied:
        return Applied(replicating_wrappers(context.tp, by_document=self.runs_by_document))

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        """Make the block's original code run on its shards, and return the wrappers for its `forward`.

        It is called at every tier, for each call of `generate`. By then the modules have their original `forward`
        again, and any change to their attributes is undone after the call. Hidden states are `[batch, length, ...]`.
        """
        return [partial(on_full_prompt, shards)] if shards.is_enabled else []

    def install(self, context: BlockContext) -> Applied:
        """Shard the block at its tier: place its parameters, change its parts, and wrap its `forward`."""
        for name, placement in () if self.is_replicated else self.placements(context).items():
            _place(self.module.get_parameter(name), placement)
        applied = self.apply_replicated(context) if self.is_replicated else self.apply(context)
        for wrapper in applied.wrappers:
            wrap_forward(self.module, wrapper)
        return applied

    def choose_tier(self, best: Tier | None, *, in_sharded_model: bool) -> None:
        """Take the first tier within `best`, or the last if that is unknown.

        In a model that runs one document at a time, a block need not do so itself.
        """
        tier = next((tier for tier in self.tiers if best and tier.is_within(best)), self.tiers[-1])
        self.tier = tier if in_sharded_model else replace(tier, cp=CpTier.SHARDED)

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    @property
    def is_replicated(self) -> bool:
        return self.tier.tp is TpTier.REPLICATED

    @property
    def is_fused(self) -> bool:
        return self.tier.tp is TpTier.FUSED

    @property
    def runs_by_document(self) -> bool:
        return self.tier.cp is CpTier.BY_DOCUMENT

    @property
    def takes_tiles(self) -> bool:
        """Whether it always runs in tiles when the pass has several, and so saves nothing but its input."""
        return False

    def irregular_modules(self) -> list[nn.Module]:
        """For ZeRO-3: the modules whose parts some ranks may call more often than others."""
        return [self.module] if self.has_matrices and self.is_replicated else []

    # For the planner's estimate of a model that it cannot trace.

    @property
    def sums_over_tp(self) -> bool:
        """Whether it sums its hidden states once in forward, and once in backward."""
        return False

    def local_heads(self, heads: int, kv_heads: int) -> tuple[int, int] | None:
        """How many of these query and kv heads this rank gives to our attention, or None if it does not call it."""
        return None


def _place(parameter: nn.Parameter, placement: Placement) -> None:
    """Cut a parameter down to this rank's shard. It stays the same object, so tied weights stay tied."""
    if placement_of(parameter) is None:
        parameter.data, parameter.grad = placement.take(parameter.data), None
        placement.tag(parameter)
    elif placement_of(parameter) != placement:
        raise ValueError("a weight is shared by two layers that split it in different ways")


def is_single_layer(module: nn.Module) -> bool:
    """Whether it is a norm or a linear layer, whatever its name suggests."""
    is_leaf = not any(list(child.parameters()) for child in module.children())
    is_special = isinstance(module, nn.Conv1d) or "Experts" in type(module).__name__
    return is_leaf and not is_special and len(list(module.parameters())) <= 2
