"""Gathering full weights in the first rank's host memory: all at once for a state dict, or one at a time.

Each rank writes the elements that it owns into a buffer of zeros, and the buffers are summed onto the first rank. So
that rank receives every element once in any layout, and NCCL opens no connection from it to each other rank.
"""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.comm.meter import naming_failures
from ds_tp.comm.topology import Topology
from ds_tp.engine.backend import Backend
from ds_tp.engine.optimizers import Fragment
from ds_tp.sharding.placement import Box

_BUFFER_BYTES = 2**27  # on each rank's device, beside the training state
_TASK = "Saving the model"


def gather_weights(backend: Backend, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gather the parameters that `like` names from the fp32 weights, in the dtypes of `like`.

    All ranks must call it. Only the first gets any tensors.
    """
    return _gather(backend.context, {fragment.name: fragment for fragment in backend.fragments()}, like)


def gather_on_demand(
    backend: Backend, like: Mapping[str, Tensor], consume: Callable[[Callable[[str], Tensor]], None]
) -> None:
    """Run `consume` on the first rank, with a function that gathers one parameter by name. All ranks must call it."""
    context, fragments = backend.context, {fragment.name: fragment for fragment in backend.fragments()}

    def ask(name: str | None = None) -> str | None:
        return on_first_rank(_TASK, lambda: name)

    def gather(name: str) -> Tensor:
        ask(name)
        return _gather(context, fragments, {name: like[name]})[name]

    def lead() -> None:
        try:
            consume(gather)
        finally:
            ask(None)

    def follow() -> None:
        while (name := ask()) is not None:
            _gather(context, fragments, {name: like[name]})

    on_every_rank(_TASK, lead if context.rank == 0 else follow)


def _gather(context: Topology, fragments: Mapping[str, Fragment], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights, counts = {}, []
    for name, template in like.items():
        fragment = fragments.get(name)
        pieces = list(fragment.pieces(fragment.master_buffer, fragment.owned)) if fragment else []
        counts.append(sum(box.size for box, _ in pieces))
        if context.rank == 0:
            weights[name] = torch.empty_like(template, device="cpu", memory_format=torch.contiguous_format)
        for box in _buffer_boxes(template):
            buffer = torch.zeros(box.shape, dtype=template.dtype, device=context.device)
            for held, piece in pieces:
                if (shared := held.intersect(box)).size:
                    buffer[shared.within(box)] = piece[shared.within(held)]
            _sum_onto_first_rank(buffer.view(torch.uint8))  # as bytes, which zeros leave exactly as they are
            if context.rank == 0:
                box.of(weights[name]).copy_(buffer)
    _sum_onto_first_rank(totals := torch.tensor(counts, device=context.device))
    for (name, weight), total in zip(weights.items(), totals.tolist(), strict=False):
        assert total == weight.numel(), f"the ranks hold {total} of the {weight.numel()} elements of {name}"
    return weights


def _buffer_boxes(template: Tensor) -> list[Box]:
    rows, columns = Box.full(tuple(template.shape))
    height = max(1, _BUFFER_BYTES // (len(columns) * template.itemsize))
    return [Box(rows[start : start + height], columns) for start in range(0, len(rows), height)]


def _sum_onto_first_rank(tensor: Tensor) -> None:
    with naming_failures("Gathering the weights, which all ranks must do,"):
        dist.reduce(tensor, dst=0)
