"""A decoder's sizes, and its division into pipeline stages."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ds_tp.sharding.splits import even_split


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A model's layers may be of any kind. A size that it lacks is 0."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    parameters: int  # towers and idle experts too
    active_weights: int  # elements in the matrices of all layers that one token passes through
    windows: tuple[int | None, ...]  # the sliding window, if any, of each layer that has attention
    tied: bool = False
    experts: int = 0  # in a layer that has any
    positions: int | None = None  # the longest sequence, if positions are looked up in a table

    @property
    def layer_weights(self) -> int:
        """Elements in the matrices of an average layer."""
        return self.active_weights // max(self.layers, 1)

    def attention_flops(self, seq_len: int) -> float:
        """Forward FLOPs per token in the scores and values of an average layer, for one causal document."""
        spans = [min(window or seq_len, seq_len) for window in self.windows]
        keys_seen = sum(span - span * span / (2 * max(seq_len, 1)) for span in spans) / max(self.layers, 1)
        return 4 * self.heads * self.head_dim * keys_seen

    def layer_flops(self, seq_len: int) -> float:
        """Forward FLOPs per token in one layer."""
        return 2 * self.layer_weights + self.attention_flops(seq_len)

    @property
    def head_flops(self) -> int:
        return 2 * self.vocab * self.hidden

    def training_flops(self, seq_len: int, trained_parameters: int | None = None) -> float:
        """FLOPs per token, forward and backward, recomputation left out. A frozen weight takes no gradient."""
        frozen = 0 if trained_parameters is None else max(0, 1 - trained_parameters / self.parameters)
        forward, of_weights = (self.layers * self.layer_flops(length) + self.head_flops for length in (seq_len, 0))
        return 3 * forward - frozen * of_weights


class Chunk(NamedTuple):
    """Consecutive layers that a pipeline rank runs in one go. The first chunk embeds, and the last has the head."""

    layers: range
    is_first: bool = True
    is_last: bool = True


def chunks_of(spans: list[range], pp: int, pp_rank: int) -> list[Chunk]:
    """With two spans per rank, they form a V: out through the ranks, and back to the first."""
    own = [pp_rank] if len(spans) == pp else [pp_rank, len(spans) - 1 - pp_rank]
    return [Chunk(spans[index], index == 0, index == len(spans) - 1) for index in own]


def stage_layers(shape: ModelShape, pp: int, seq_len: int = 0) -> list[range]:
    """Each stage's layers, such that the busiest stage, the head included, does the least work."""
    if pp == 1:
        return [range(shape.layers)]
    head = shape.head_flops / shape.layer_flops(seq_len)

    def busiest(last: int) -> tuple[float, float]:
        others = (shape.layers - last) / (pp - 1)
        return max(math.ceil(others), last + head), abs(others - last - head)

    first_of_last = shape.layers - min(range(shape.layers - pp + 2), key=busiest)
    # Early stages hold more micro-batches at once, so the later ones take the spare layers.
    mirrored = reversed(even_split(first_of_last, pp - 1))
    earlier = [range(first_of_last - span.stop, first_of_last - span.start) for span in mirrored]
    return [*earlier, range(first_of_last, shape.layers)]
