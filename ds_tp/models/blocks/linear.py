"""Blocks that begin with column-parallel linear layers and end with a row-parallel one, as attention and MLPs do.

What lies between those layers runs on this rank's features. The block gathers its input and sums its output once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.models.blocks.base import Applied, Block, BlockContext, Tier
from ds_tp.models.blocks.split import Split, is_transposed
from ds_tp.models.lora import parallel as lora
from ds_tp.models.lora.adapter import enabled_adapter
from ds_tp.models.partial_grads import PartialGrad, partial_grads_of
from ds_tp.models.patching import Wrapper, override_attrs, placeholder, replace_forward, sequence_dim
from ds_tp.models.state import reseed
from ds_tp.sharding.placement import Placement
from ds_tp.tensor_parallel.functional import column_linear, row_linear
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import enter_parallel
from ds_tp.tensor_parallel.prompt import PromptShards
from ds_tp.tensor_parallel.recomputed import Recomputed, recipe_of


class SplitBlock(Block):
    """A block whose linear layers are sharded over tp. The block's original code runs on the shards.

    At the fused tier, its column layers are computed beforehand in one matmul.

    Attributes:
        split: None if it can only be replicated.
    """

    def __init__(self, module: Any, tiers: Sequence[Tier], split: Split | None) -> None:
        super().__init__(module, tiers)
        self.split: Any = split

    def placements(self, context: BlockContext) -> dict[str, Placement]:
        return lora.with_adapters(self.module, self.split).placements

    def apply(self, context: BlockContext) -> Applied:
        module, tp, split = self.module, context.tp, lora.with_adapters(self.module, self.split)
        row, columns = self.resized_layers()
        fused = columns if self.is_fused else []
        lora.share_dropout(module, row, fused)
        lora.group_up_factors(fused)
        replace_forward(row, partial(row_forward, row, tp))
        # The row layer takes its bias's gradient from the full sequence.
        complete = {row.bias, *map(module.get_parameter, split.placements)}
        complete |= set(() if tp.sequence_parallel else lora.replicated_factors(row, fused))
        partial_grads = partial_grads_of(module, tp.pg, but=complete)
        for name, ranks in split.copies.items():
            path, _, attribute = name.rpartition(".")
            partial_grads.append(PartialGrad(module.get_submodule(path), attribute, ranks))
        entry = partial(_with_fused_columns, columns, tp) if self.is_fused else partial(_entered, tp)
        return Applied([entry], partial_grads, self.delayed(tp, [row]))  # The row's wgrad hides the block's reduction.

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if self.is_replicated:
            return super().prepare_generation(shards)
        row = self.module.get_submodule(self.split.row)
        replace_forward(row, partial(_generating_row, row, shards))
        return [partial(_with_gathered_prompt, shards)] if shards.is_enabled else []

    def resized_layers(self) -> tuple[Any, list[Any]]:
        """Set the linear layers' sizes to those of their shards, and return the row layer and the column layers."""
        row, *columns = map(self.module.get_submodule, (self.split.row, *self.split.columns))
        for layer in (row, *columns):
            if is_transposed(layer):
                layer.nx, layer.nf = layer.weight.shape
            else:
                layer.out_features, layer.in_features = layer.weight.shape
        return row, columns

    @staticmethod
    def delayed(tp: TensorParallel, layers: Sequence[Any]) -> list[Tensor]:
        """These layers' weights, if there is a collective for their wgrads to hide."""
        return [layer.weight for layer in layers if tp.overlap and tp.pg.size() > 1 and not is_transposed(layer)]

    @property
    def sums_over_tp(self) -> bool:
        return not self.is_replicated


def _entered(tp: TensorParallel, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    full = enter_parallel(hidden_states, tp.pg, tp.mode, sequence_dim(hidden_states))
    reseed(per_tp_rank=True)
    return forward(full, *args, **kwargs)


def row_forward(layer: Any, tp: TensorParallel, features: Tensor | Recomputed) -> Tensor:
    dim = sequence_dim(features.inputs[0] if isinstance(features, Recomputed) else features)
    if adapter := enabled_adapter(layer):
        if tp.pg.size() > 1:
            reseed(per_tp_rank=True)
        features, add_adapter = lora.for_row(features, adapter, tp, dim)
    if tp.pg.size() > 1:
        reseed(per_tp_rank=tp.sequence_parallel)
    output = row_linear(features, _matrix(layer), layer.bias, tp.pg, tp.mode, tp.overlap, sequence_dim=dim)
    return add_adapter(output) if adapter else output


def _with_gathered_prompt(
    shards: PromptShards, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return forward(shards.gather(hidden_states), *args, **kwargs)


def _generating_row(layer: Any, shards: PromptShards, features: Tensor) -> Tensor:
    """One collective sums the layer's terms and its adapter's. The first rank's term has the bias."""
    term = F.linear(features, _matrix(layer), None if shards.pg.rank() else layer.bias)
    if adapter := enabled_adapter(layer):
        term += adapter(features)
    return shards.reduce(term)


def _matrix(layer: Any) -> Tensor:
    return layer.weight.T if is_transposed(layer) else layer.weight


def fused_columns(columns: list[Any], tp: TensorParallel, hidden_states: Tensor) -> Tensor:
    """Compute all column layers in one matmul, so that their input is gathered once, beside that matmul.

    In reduce_scatter mode only this rank's shard is kept for backward.
    """
    biases = [layer.bias for layer in columns if layer.bias is not None]
    weights, bias, dim = list(map(_matrix, columns)), torch.cat(biases) if biases else None, sequence_dim(hidden_states)
    source, add_adapters = recipe_of(hidden_states), None
    if any(map(enabled_adapter, columns)):
        source, add_adapters = lora.for_columns(source, columns, tp, dim)
    joined = column_linear(source, weights, bias, tp.pg, tp.mode, tp.overlap, tp.regather, sequence_dim=dim)
    return add_adapters(joined) if add_adapters else joined


def _with_fused_columns(
    columns: list[Any],
    tp: TensorParallel,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The block's original code runs with q, k and v already computed, and with an input that has only its shape."""
    joined = fused_columns(columns, tp, hidden_states)
    outputs = joined.split([len(_matrix(layer)) for layer in columns], -1)
    shape_only = placeholder(joined, *joined.shape[:-1], hidden_states.shape[-1])
    reseed(per_tp_rank=True)
    # The layers' hooks must not run: ZeRO-3 would wait for their input's gradient, and keep their weights gathered.
    with override_attrs(
        {(layer, "_call_impl"): lambda _, output=output: output for layer, output in zip(columns, outputs, strict=True)}
    ):
        return forward(shape_only, *args, **kwargs)
