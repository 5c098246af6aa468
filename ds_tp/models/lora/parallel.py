"""Adapters in a block that is split over tp.

A column layer's B and a row layer's A are split as the layer's weight is, and the other factor is replicated. The
tensors that the ranks exchange for an adapter are only as wide as its rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.comm.collectives import AsyncTensor
from ds_tp.kernels.low_rank import add_up_projection
from ds_tp.kernels.matmul import LIES_APART
from ds_tp.models.blocks.split import Split
from ds_tp.models.lora.adapter import Adapter, adapter_of, enabled_adapter
from ds_tp.models.lora.projection import project_down
from ds_tp.models.lora.record import factor_name
from ds_tp.models.patching import wrap_forward
from ds_tp.models.state import reseed
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import launch_async
from ds_tp.tensor_parallel.recomputed import Recomputed

Addition = Callable[[Tensor], Tensor]
"""Adds the adapters' output to the layers', in place. Until then, their collective overlaps with the layers' work."""


def with_adapters(block: nn.Module, split: Split) -> Split:
    """The split, with the placements of its layers' adapters."""
    placements, copies = dict(split.placements), dict(split.copies)
    for layer in (*split.columns, split.row):
        if adapter := adapter_of(block.get_submodule(layer)):
            weight, factor = f"{layer}.weight", "A" if layer == split.row else "B"
            name, shape = factor_name(weight, factor), adapter.target.factor_shape(factor)
            placements[name] = replace(placements[weight], shape=shape, dim=int(factor == "A"))
            copies |= {name: copies[weight]} if weight in copies else {}
    return replace(split, placements=placements, copies=copies)


def replicated_factors(row: nn.Module, fused_columns: Sequence[nn.Module]) -> list[nn.Parameter]:
    """The replicated factors that are applied outside the parallel region, to the same tokens as the norms."""
    factors = [adapter.A for adapter in map(adapter_of, fused_columns) if adapter]
    return factors + [adapter.B for adapter in [adapter_of(row)] if adapter]


def group_up_factors(columns: Sequence[nn.Module]) -> None:
    """Ask for the B factors to lie apart from the A factors in memory, so that each kind is one matrix there."""
    for adapter in filter(None, map(adapter_of, columns)):
        vars(adapter.B)[LIES_APART] = True


def share_dropout(block: nn.Module, row: nn.Module, fused_columns: Sequence[nn.Module]) -> None:
    """Make the dropout masks agree across tp ranks for those adapters whose input is replicated."""
    apart = {adapter_of(layer) for layer in (row, *fused_columns)}
    for adapter in block.modules():
        if isinstance(adapter, Adapter) and adapter.target.dropout and adapter not in apart:
            wrap_forward(adapter, _alike_on_all_ranks)


def for_columns(
    source: Tensor | Recomputed, columns: Sequence[Any], tp: TensorParallel, dim: int
) -> tuple[Tensor, Addition]:
    """Start the adapters of fused column layers, with one collective. Returns the layers' input and the addition."""
    adapters = list(map(enabled_adapter, columns))
    reduced, hidden_states = project_down(source, [adapter for adapter in adapters if adapter])
    up = [
        adapter.B if adapter else reduced.new_empty(getattr(layer, "nf", None) or layer.out_features, 0)
        for layer, adapter in zip(columns, adapters, strict=True)
    ]
    gathered = launch_async(reduced.movedim(dim, 0), tp.gather, partial(_reduce_copy, tp))
    return hidden_states, lambda output: _add_up(output, gathered().movedim(0, dim), up)


def for_row(source: Tensor | Recomputed, adapter: Adapter, tp: TensorParallel, dim: int) -> tuple[Tensor, Addition]:
    """Start a row layer's adapter. Returns the layer's input and the addition to its output."""
    reduced, features = project_down(source, [adapter])
    summed = launch_async(reduced.movedim(dim, 0), partial(_reduce_copy, tp), tp.gather)
    return features, lambda output: _add_up(output, summed().movedim(0, dim), [adapter.B])


def _add_up(output: Tensor, reduced: Tensor, factors: Sequence[Tensor]) -> Tensor:
    reduced, *factors = (each.to(output.dtype) for each in (reduced.flatten(0, -2), *factors))
    return add_up_projection(output.flatten(0, -2), reduced, factors).view(output.shape)


def _reduce_copy(tp: TensorParallel, terms: Tensor) -> AsyncTensor:
    return tp.reduce(terms.clone(memory_format=torch.contiguous_format))


def _alike_on_all_ranks(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    reseed(per_tp_rank=False)
    output = forward(features)
    reseed(per_tp_rank=True)
    return output
