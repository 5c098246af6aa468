"""Whether a layout can hold a model, and the nearest one that can."""

import math
from collections.abc import Iterator

from ds_tp.config import ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.sharding.shape import ModelShape
from ds_tp.sharding.splits import split_heads


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def layout_errors(shape: ModelShape, *, tp: int, pp: int, ulysses: int) -> Iterator[str]:
    """The reasons why these sizes would leave a rank with nothing to hold."""
    if tp > shape.vocab:  # A block that cannot be split is replicated, but the vocabulary is not.
        yield f"tp is {tp}, but the model has only {shape.vocab} tokens in its vocabulary"
    if tp <= shape.heads:
        fewest = min(len(share.query) for share in split_heads(shape.heads, shape.kv_heads, tp))
        if ulysses > fewest:
            yield f"Ulysses splits heads over {ulysses} ranks, but at tp {tp} a rank has only {fewest}"
    if pp > shape.layers + 1:
        yield f"pp is {pp}, but {shape.layers} layers and the head fill at most {shape.layers + 1} stages"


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
        raise UserError(f"ep is {layout.ep}, but the model has no experts to share out. Use --ep 1.")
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
