"""What a model's adapters are, as plain data that a checkpoint stores, and their tensors in peft's form and in ours.

The adapter of the weight `q_proj.weight` has the parameters `q_proj.weight_lora.A`, `[r, in]`, and `.B`, `[out, r]`.
For a stack of experts both have a leading expert dimension, where peft folds that into the rank.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

SUFFIX = "_lora"
ROWS = "weight_rows"  # the trained rows of an embedding or a head, `[tokens, hidden]`
_FACTOR = re.compile(rf"(.+){SUFFIX}\.([AB])")
PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Target:
    """One adapted weight."""

    peft_module: str  # the path of peft's wrapper
    shape: list[int]
    is_transposed: bool  # the weight is `[..., in, out]`
    rank: int
    scale: float
    dropout: float

    def factor_shape(self, factor: str) -> tuple[int, ...]:
        *experts, outputs, inputs = self.shape
        outputs, inputs = (inputs, outputs) if self.is_transposed else (outputs, inputs)
        return (*experts, self.rank, inputs) if factor == "A" else (*experts, outputs, self.rank)

    def delta(self, A: Tensor, B: Tensor) -> Tensor:
        """What the adapter adds to the weight."""
        delta = (self.scale * B) @ A
        return delta.mT if self.is_transposed else delta


@dataclass(frozen=True)
class Lora:
    """A model's adapters, and the other parameters that train with them."""

    peft_config: dict[str, Any]  # as in adapter_config.json
    targets: dict[str, Target]  # by the weight's name
    saved: dict[str, list[int]]  # the shapes of the parameters of `modules_to_save`
    unties: bool  # whether those untie the embedding from the head
    tokens: dict[str, list[int]] = field(default_factory=dict)  # by module: the rows of its weight that train
    rows: dict[str, list[int]] = field(default_factory=dict)  # the shapes of those parameters; tied modules have one
    ties: dict[str, str] = field(default_factory=dict)  # a saved parameter's second name, and its first
    # The embedding or the head, if a stored adapter only replaces it. We hold it as a frozen module to save.
    stored_ends: list[str] = field(default_factory=list)
    packed: list[str] = field(default_factory=list)  # the base model's weights that the engine holds quantised

    @property
    def base(self) -> str | None:
        return self.peft_config["base_model_name_or_path"] or None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every parameter that is not the base model's."""
        factors = {
            factor_name(weight, factor): target.factor_shape(factor)
            for weight, target in self.targets.items()
            for factor in "AB"
        }
        return factors | {name: tuple(shape) for name, shape in (self.saved | self.rows).items()}

    def as_published(self) -> "Lora":
        """The same record without the `stored_ends` among its `modules_to_save`, as an export shows it."""
        if not self.stored_ends:
            return self
        listed = [name for name in self.peft_config["modules_to_save"] or () if name not in self.stored_ends]
        saved = {name: shape for name, shape in self.saved.items() if name.rpartition(".")[0] not in self.stored_ends}
        return replace(self, peft_config=self.peft_config | {"modules_to_save": listed or None}, saved=saved)

    def rows_name(self, module: str) -> str:
        """The name of the parameter that holds the trained rows of one of the modules in `tokens`."""
        name = f"{module}.{ROWS}"
        return name if name in self.rows else next(iter(self.rows))

    def peft_key(self, name: str) -> str:
        """The key in peft's files of one of the parameters in `shapes`."""
        module, _, attribute = name.rpartition(".")
        if module in self.tokens:
            inner = "trainable_tokens_delta" if attribute == ROWS else f"base_layer.{attribute}"
            return f"{PEFT_PREFIX}{module}.token_adapter.{inner}"
        if not (parts := parse_factor(name)):
            return PEFT_PREFIX + name
        return f"{PEFT_PREFIX}{self.targets[parts[0]].peft_module}.lora_{parts[1]}.weight"


def factor_name(weight: str, factor: str) -> str:
    return f"{weight}{SUFFIX}.{factor}"


def parse_factor(name: str) -> tuple[str, str] | None:
    """The adapted weight's name and `A` or `B`. None for any other parameter."""
    match = _FACTOR.fullmatch(name)
    return match and (match[1], match[2])


def to_peft(name: str, tensor: Tensor) -> Tensor:
    """Convert a factor to peft's form. For experts, the expert index is the slow one in A and the fast one in B."""
    if tensor.ndim < 3 or not parse_factor(name):
        return tensor
    return tensor.flatten(0, 1) if name.endswith("A") else tensor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View a tensor that is in peft's form with our `shape`."""
    if len(shape) < 3 or not parse_factor(name):
        return tensor
    return tensor.view(shape) if name.endswith("A") else tensor.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
