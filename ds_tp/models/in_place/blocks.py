"""Making a block run at its tier. The hidden states are `[1, tokens, ...]`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.config import TensorParallelLinearMode
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.gate import Gate
from ds_tp.kernels.norm import head_rms_norm, rms_norm
from ds_tp.models.in_place.fusable import activation_of, norm_eps, norm_offset
from ds_tp.models.in_place.splits import Split, is_transposed
from ds_tp.models.in_place.state import (
    current_state,
    hidden_of,
    override_attrs,
    reseed,
    running,
    with_hidden,
    wrap_forward,
)
from ds_tp.models.lora import parallel as lora
from ds_tp.models.lora.adapter import enabled_adapter
from ds_tp.models.spec import Block, Tier
from ds_tp.sharding.placement import Placement, placement_of
from ds_tp.tensor_parallel.functional import column_linear, row_linear
from ds_tp.tensor_parallel.mappings import enter_parallel, gather_sequence, leave_parallel, split_sequence
from ds_tp.tensor_parallel.mlp import gated_form
from ds_tp.tensor_parallel.overlap import TensorAxis
from ds_tp.tensor_parallel.recomputed import Recomputed, recipe_of

_ALL_REDUCE = TensorParallelLinearMode.ALL_REDUCE


class PartialGrad(NamedTuple):
    """A parameter of whose gradient each of these tp ranks computes one term."""

    module: nn.Module
    name: str
    ranks: range


@dataclass(frozen=True)
class TensorParallel:
    """The tp group, and how this model's layers use it."""

    pg: ProcessGroup
    sequence_parallel: bool
    overlap: bool
    recompute_allgather: bool

    @property
    def mode(self) -> TensorParallelLinearMode:
        return TensorParallelLinearMode.REDUCE_SCATTER if self.sequence_parallel else _ALL_REDUCE

    @property
    def axis(self) -> TensorAxis:
        return TensorAxis(self.pg, self.sequence_parallel, self.overlap)

    def summed(self, module: nn.Module, skipped: set[nn.Parameter]) -> list[PartialGrad]:
        """Every parameter of the module, but those `skipped`."""
        return [
            PartialGrad(owner, name, range(self.pg.size()))
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False)
            if parameter not in skipped
        ]


def place(parameter: nn.Parameter, placement: Placement) -> None:
    """Cut a parameter down to this rank's part. It stays the same object, so ties hold."""
    if placement_of(parameter) is None:
        parameter.data, parameter.grad = placement.take(parameter.data), None
        placement.tag(parameter)
    elif placement_of(parameter) != placement:
        raise ValueError("a weight is shared by two layers that split it in different ways")


def apply_tier(block: Block, tier: Tier, tp: TensorParallel) -> list[PartialGrad]:
    module = block.module
    if block.kind == "norm":
        if tier is Tier.FUSED:
            fuse_norm(module)
        return tp.summed(module, set()) if tp.sequence_parallel else []
    if block.split and tier in (Tier.FUSED, Tier.SPLIT):
        return _split(block, block.split, tp, is_fused=tier is Tier.FUSED)
    if tier is Tier.PER_DOCUMENT:
        wrap_forward(module, _by_document)
    if tp.sequence_parallel:
        wrap_forward(module, partial(_on_whole_sequence, tp.pg))
    return []


def sequence_dim(hidden_states: Tensor) -> int:
    """Some layers flatten their one row away."""
    return int(hidden_states.ndim > 2)


def fuse_norm(norm: Any) -> None:
    """Only the norm's input is kept for backward, also by a fused block that takes its output."""
    normalize = _for_norm(rms_norm, norm)
    norm.forward = lambda hidden_states: Recomputed(normalize, (hidden_states, norm.weight)).labelled_value()


def _for_norm(kernel: Callable[..., Tensor], norm: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return partial(kernel, eps=norm_eps(norm), offset=norm_offset(norm) or 0.0)


def _fuse_head_norm(norm: Any) -> None:
    """It keeps a copy of its heads: their view would keep q, k and v all alive."""
    normalize = _for_norm(head_rms_norm, norm)

    def forward(heads: Tensor) -> Tensor:
        if heads.ndim == 4 and heads.stride(1) < heads.stride(2):  # Heads first; rotary would copy them back.
            return forward(heads.transpose(1, 2)).transpose(1, 2)
        return normalize(heads, norm.weight)

    norm.forward = forward


def delayed_weights(block: Block, tier: Tier, tp: TensorParallel) -> list[Tensor]:
    """Those whose wgrad should wait for the next collective.

    A row layer's hides its block's reduction. Where gradients are gathered too, that frees the MLP's columns to hide
    attention's gather.
    """
    if not (block.split and tier in (Tier.FUSED, Tier.SPLIT) and tp.overlap and tp.pg.size() > 1):
        return []
    has_late_columns = tp.sequence_parallel and block.kind == "mlp" and tier is Tier.FUSED
    names = [block.split.row, *(block.split.columns if has_late_columns else ())]
    return [layer.weight for name in names if not is_transposed(layer := getattr(block.module, name))]


def _split(block: Block, split: Split, tp: TensorParallel, *, is_fused: bool) -> list[PartialGrad]:
    module, split = block.module, lora.with_adapters(block.module, split)
    for name, placement in split.placements.items():
        place(module.get_parameter(name), placement)
    row, columns = getattr(module, split.row), [getattr(module, name) for name in split.columns]
    for layer in (row, *columns):
        if is_transposed(layer):
            layer.nx, layer.nf = layer.weight.shape
        else:
            layer.out_features, layer.in_features = layer.weight.shape
    outside = lora.whole_factors(row, columns if is_fused else ())
    if is_fused and block.kind == "mlp":
        fuse_mlp(module, split, tp)
        return tp.summed(module, set(module.parameters()) - set(outside)) if tp.sequence_parallel else []
    lora.share_dropout(module, row, columns if is_fused else ())
    row.forward = partial(_row, row, tp)
    _resize(module, split.sizes)
    for name, child in module.named_children():
        if name in split.norms_over_heads:
            holders = split.copies.get(f"{name}.weight")
            child.forward = partial(_norm_over_heads, child, len(holders) if holders else 1, tp.pg)
        elif is_fused and norm_offset(child) is not None:
            _fuse_head_norm(child)
    wrap_forward(module, partial(_with_fused_columns, columns, tp) if is_fused else partial(_entered, tp))
    # The row layer takes its bias's gradient from the whole sequence.
    complete = {row.bias, *map(module.get_parameter, split.placements), *(() if tp.sequence_parallel else outside)}
    summed = tp.summed(module, complete)
    for name, ranks in split.copies.items():
        path, _, attribute = name.rpartition(".")
        summed.append(PartialGrad(module.get_submodule(path), attribute, ranks))
    return summed


def fuse_mlp(mlp: Any, split: Split, tp: TensorParallel) -> None:
    row, columns = getattr(mlp, split.row), [getattr(mlp, name) for name in split.columns]
    row.forward = partial(_row, row, tp)
    mlp.forward = partial(_fused_mlp, columns, gated_form(activation_of(mlp)), row, tp)


def _resize(module: Any, sizes: dict[str, int]) -> None:
    for name in sizes.keys() & vars(module).keys():
        setattr(module, name, sizes[name])
    if sizes and hasattr(module, "config"):  # Phi-3 cuts its q, k and v apart by the config's count
        module.config = copy.copy(module.config)
        vars(module.config).update({name: sizes[name] for name in ("num_attention_heads", "num_key_value_heads")})


def _entered(tp: TensorParallel, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    whole = enter_parallel(hidden_states, tp.pg, tp.mode, sequence_dim(hidden_states))
    reseed(per_tp_rank=True)
    return forward(whole, *args, **kwargs)


def _row(layer: Any, tp: TensorParallel, features: Tensor | Recomputed) -> Tensor:
    dim = sequence_dim(features.inputs[0] if isinstance(features, Recomputed) else features)
    if adapter := enabled_adapter(layer):
        assert isinstance(features, Tensor)
        if tp.pg.size() > 1:
            reseed(per_tp_rank=True)
        features, add_adapter = lora.for_row(features, adapter, tp.axis, dim)
    if tp.pg.size() > 1:
        reseed(per_tp_rank=tp.sequence_parallel)
    output = row_linear(features, _matrix(layer), layer.bias, tp.pg, tp.mode, tp.overlap, sequence_dim=dim)
    return add_adapter(output) if adapter else output


def _matrix(layer: Any) -> Tensor:
    return layer.weight.T if is_transposed(layer) else layer.weight


def _fused_columns(columns: list[Any], tp: TensorParallel, hidden_states: Tensor) -> Tensor:
    """One gather, hidden behind one matmul. In reduce_scatter mode only this rank's shard is kept for backward."""
    biases = [layer.bias for layer in columns if layer.bias is not None]
    weights, bias, dim = list(map(_matrix, columns)), torch.cat(biases) if biases else None, sequence_dim(hidden_states)
    source: Tensor | Recomputed
    if any(map(enabled_adapter, columns)):  # they keep the hidden states anyway
        source, add_adapters = lora.for_columns(hidden_states, columns, tp.axis, dim)
    else:
        source, add_adapters = recipe_of(hidden_states), None
    joined = column_linear(source, weights, bias, tp.pg, tp.mode, tp.overlap, tp.recompute_allgather, sequence_dim=dim)
    return add_adapters(joined) if add_adapters else joined


def _fused_mlp(columns: list[Any], gate: Gate, row: Any, tp: TensorParallel, hidden_states: Tensor) -> Tensor:
    inner = _fused_columns(columns, tp, hidden_states)
    # An adapter keeps the gate's result, so there is no need to compute it again.
    return row(gate.checkpointed(inner) if enabled_adapter(row) else Recomputed(gate, (inner,)))


def _with_fused_columns(
    columns: list[Any],
    tp: TensorParallel,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The block's own code runs with q, k and v already computed, and with an input that has only its shape."""
    joined = _fused_columns(columns, tp, hidden_states)
    outputs = joined.split([len(_matrix(layer)) for layer in columns], -1)
    shape_only = _nan(joined.dtype, joined.device).expand(*joined.shape[:-1], hidden_states.shape[-1])
    reseed(per_tp_rank=True)
    with override_attrs(
        {(layer, "forward"): lambda _, own=own: own for layer, own in zip(columns, outputs, strict=True)}
    ):
        return forward(shape_only, *args, **kwargs)


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a tensor whose values must not be used: the probe notices if they are."""
    with torch.inference_mode(False):  # training may follow
        return torch.full((), torch.nan, dtype=dtype, device=device)


def _norm_over_heads(norm: Any, copies: int, pg: ProcessGroup, features: Tensor) -> Tensor:
    """An RMS norm of all heads together, of which this rank has some."""
    wide, placement = features.float(), placement_of(norm._parameters["weight"])
    assert placement is not None
    own = wide.square().sum(-1, keepdim=True) / (copies * placement.shape[0])
    mean_square = enter_parallel(leave_parallel(own, pg, _ALL_REDUCE), pg, _ALL_REDUCE)
    gain = norm.weight.float() + (norm_offset(norm) or 0.0)
    return (wide * (mean_square + norm_eps(norm)).rsqrt() * gain).to(features.dtype)


def _on_whole_sequence(
    pg: ProcessGroup, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    whole = gather_sequence(hidden_states, pg, sequence_dim(hidden_states))
    reseed(per_tp_rank=False)
    output = forward(whole, *args, **kwargs)
    reseed(per_tp_rank=True)
    return with_hidden(output, split_sequence(hidden_of(output), pg, sequence_dim(hidden_of(output))))


def _by_document(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrence or a convolution needs its tokens in order, and would carry one document into the next."""
    state = current_state()
    split, rows = state.split, state.split.local_shape

    def whole(tensor: Tensor) -> Any:
        is_by_token = tensor.shape[:2] == (1, rows[0] * rows[1])
        return _Whole(split.gather(tensor[0].unflatten(0, rows), partial_gradient=True)) if is_by_token else tensor

    gathered, outputs = mapped((args, kwargs), Tensor, whole), []
    for number, document in enumerate(split.documents()):
        own_args, own_kwargs = mapped(gathered, _Whole, lambda each, at=document: each.tensor[at])
        alone = SequenceSplit(torch.ones(own_args[0].shape[:2]), SimulatedGroup())  # type: ignore[arg-type]
        with running(state.part((next(state.draws), number), split=alone), sequence_parallel=False):
            outputs.append(forward(*own_args, **own_kwargs))
    joined = torch.cat(list(map(hidden_of, outputs)), 1)[0].unflatten(0, (rows[0], -1))
    return with_hidden(outputs[0], split.take(joined).flatten(0, 1).unsqueeze(0))


@dataclass(frozen=True)
class _Whole:
    tensor: Tensor


def mapped(value: Any, kind: type, function: Callable[..., Any]) -> Any:
    """`function` of each instance of `kind` in a call's arguments."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    return type(value)(mapped(item, kind, function) for item in value) if type(value) in (tuple, list) else value
