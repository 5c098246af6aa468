"""Gathering the full weights in the first rank's host memory, for code that saves a state dict.

Each rank writes the elements that it owns into a buffer of zeros, and the buffers are summed onto the first rank. So
that rank receives every element once in any layout, and NCCL opens no connection from it to each other rank.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ds_tp.comm.meter import naming_failures
from ds_tp.engine.backend import Backend
from ds_tp.sharding.placement import Box

_BUFFER_BYTES = 2**27  # on each rank's device, beside the training state


def gather_weights(backend: Backend, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gather the parameters that `like` names from the fp32 weights, in the dtypes of `like`.

    All ranks must call it. Only the first gets any tensors.
    """
    context, fragments = backend.context, {fragment.name: fragment for fragment in backend.fragments()}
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
