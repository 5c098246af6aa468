"""Which slices of a block's linear layers a tp rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ds_tp.sharding.placement import Placement


@dataclass
class Split:
    """A block's shards, by their names within it. A parameter with no placement is applied to the local features."""

    columns: list[str]
    row: str
    placements: dict[str, Placement] = field(default_factory=dict)
    copies: dict[str, range] = field(default_factory=dict)  # the ranks that hold the same kv head
    norms_over_heads: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # attributes by which the block's code counts its heads
    kv_heads: range = range(0)
    only_columns_read_input: bool = False

    def place(self, block: nn.Module, name: str, spans: Sequence[range], dim: int = 0, owner: bool = True) -> None:
        self.placements[name] = Placement(tuple(block.get_parameter(name).shape), dim, tuple(spans), owner)

    def place_column(self, block: Any, name: str, spans: Sequence[range], owner: bool = True) -> None:
        layer = block.get_submodule(name)
        self.place(block, f"{name}.weight", spans, int(is_transposed(layer)), owner)
        if layer.bias is not None:
            self.place(block, f"{name}.bias", spans, 0, owner)

    def place_row(self, block: Any, span: range) -> None:
        self.place(block, f"{self.row}.weight", [span], int(not is_transposed(getattr(block, self.row))))


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is `[in, out]`."""
    return type(layer).__name__ == "Conv1D"


def features_of(block: nn.Module, name: str) -> tuple[int, int] | None:
    """The input and output features of a linear child."""
    layer: Any = getattr(block, name, None)
    if is_transposed(layer):
        return layer.weight.shape
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else None


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)
