"""A model's sizes, its division into pipeline stages, and whether a layout can hold it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ds_tp.config import ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.sharding.splits import even_split, split_heads


class ScanShape(NamedTuple):
    """The sizes of a mixer's recurrence. Each key head serves several heads, and each of those has a state."""

    heads: int
    key_heads: int
    state: int  # elements in one head's state
    has_delta_rule: bool

    @property
    def flops(self) -> int:
        """Forward FLOPs per token. The state is written and read, and the delta rule reads it once more."""
        return 2 * self.heads * self.state * (2 + self.has_delta_rule)

    def fewest_heads(self, tp: int) -> int:
        """The heads of the tp rank that has the fewest. A mixer that tp cannot split is replicated."""
        is_split = tp <= (self.key_heads if self.has_delta_rule else self.heads)
        return _fewest_heads(self.heads, self.key_heads, tp) if is_split else self.heads


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A decoder's sizes. Its layers may be of any kind, and a size that it lacks is 0."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    parameters: int  # including towers, and the experts that a token does not use
    active_weights: int  # elements in the matrices of all layers that one token passes through
    windows: tuple[int | None, ...]  # the sliding window, if any, of each layer that has attention
    chunks: tuple[int, ...] = ()  # the chunk's length, for each of those layers that attends only within chunks
    scans: tuple[ScanShape, ...] = ()  # of the recurrent mixers that we shard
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
        pairs = sum(span * seq_len - span**2 / 2 for span in spans)
        pairs -= sum(seq_len**2 - seq_len // size * size**2 - (seq_len % size) ** 2 for size in self.chunks) / 2
        return 4 * self.heads * self.head_dim * pairs / max(seq_len, 1) / max(self.layers, 1)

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
        return 3 * (forward + sum(scan.flops for scan in self.scans)) - frozen * of_weights


class Chunk(NamedTuple):
    """Consecutive layers that a pipeline rank runs in one go. The first chunk embeds, and the last has the head."""

    layers: range
    is_first: bool = True
    is_last: bool = True


def chunks_of(spans: list[range], pp: int, pp_rank: int) -> list[Chunk]:
    """A pipeline rank's chunks. With two per rank, they form a V: out through the ranks, and back to the first."""
    indices = [pp_rank] if len(spans) == pp else [pp_rank, len(spans) - 1 - pp_rank]
    return [Chunk(spans[index], index == 0, index == len(spans) - 1) for index in indices]


def stage_layers(shape: ModelShape, pp: int, seq_len: int = 0) -> list[range]:
    """Assign layers to stages so that the busiest stage, counting the head, does the least work."""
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


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def layout_errors(shape: ModelShape, *, tp: int, pp: int, ulysses: int) -> Iterator[str]:
    """The reasons why these sizes would leave a rank with nothing to hold."""
    if tp > shape.vocab:  # A block that cannot be split is replicated, but the vocabulary is not.
        yield f"tp is {tp}, but the model has only {shape.vocab} tokens in its vocabulary"
    if tp <= shape.heads and ulysses > (fewest := _fewest_heads(shape.heads, shape.kv_heads, tp)):
        yield f"Ulysses splits heads over {ulysses} ranks, but at tp {tp} a rank has only {fewest}"
    elif ulysses > (fewest := min((scan.fewest_heads(tp) for scan in set(shape.scans)), default=ulysses)):
        yield f"Ulysses splits heads over {ulysses} ranks, but at tp {tp} a rank has only {fewest} in a recurrence"
    if pp > shape.layers + 1:
        yield f"pp is {pp}, but {shape.layers} layers and the head fill at most {shape.layers + 1} stages"


def _fewest_heads(heads: int, kv_heads: int, tp: int) -> int:
    return min(len(share.query) for share in split_heads(heads, kv_heads, tp))


def check_fit(shape: ModelShape, layout: ParallelismConfig) -> None:
    """Refuse a layout that cannot hold the model, naming the nearest one on as many ranks that can."""
    _check_experts(shape, layout)
    if layout.chunks_per_rank == 2 and 2 * layout.pp > shape.layers + 1:
        fewer = f"--pp {most}, or " if (most := (shape.layers + 1) // 2) > 1 else ""
        raise UserError(
            f"pp_engine dualpipev cuts the model into 2 x pp = {2 * layout.pp} chunks, but {shape.layers} layers and "
            f"the head fill at most {shape.layers + 1}. Use {fewer}parallelism.pp_engine=1f1b."
        )
    reasons = list(layout_errors(shape, tp=layout.tp, pp=layout.pp, ulysses=layout.ulysses_degree))
    if reasons:
        raise UserError(f"{'; '.join(reasons)}. The nearest layout that works: {_nearest(shape, layout)}")


def _check_experts(shape: ModelShape, layout: ParallelismConfig) -> None:
    if layout.ep > 1 and not shape.experts:
        raise UserError(f"ep is {layout.ep}, but the model has no experts to shard. Use --ep 1.")
    if layout.moe_layer_recompute and not shape.experts:
        raise UserError("moe_layer_recompute is set, but the model has no experts. Use recompute_layer.")
    if shape.experts % layout.ep:
        raise UserError(
            f"ep is {layout.ep}, which does not divide the model's {shape.experts} experts. "
            f"The nearest layout that works: --ep {math.gcd(shape.experts, layout.ep)}"
        )


def _nearest(shape: ModelShape, layout: ParallelismConfig) -> str:
    # Spare ranks go to cp, which asks nothing of the model or of the batch.
    ranks = layout.tp * layout.pp * layout.cp
    tp, pp, ulysses = max(
        (
            (tp, pp, ulysses)
            for tp in divisors(layout.tp)
            for pp in divisors(layout.pp)
            for ulysses in divisors(layout.ulysses_degree)
            if not any(layout_errors(shape, tp=tp, pp=pp, ulysses=ulysses))
        ),
        key=lambda sizes: (sizes[0] * sizes[1], math.prod(sizes)),
    )
    cp = ranks // (tp * pp)
    mode = "ring" if ulysses == 1 else "ulysses" if ulysses == cp else f"hybrid parallelism.ulysses_size={ulysses}"
    return f"--tp {tp} --pp {pp} --cp {cp} --cp-mode {mode}"
