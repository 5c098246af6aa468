"""Column- and row-parallel linear maps, as functions."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.config import TensorParallelLinearMode
from ds_tp.kernels import matmul
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.overlap import gathered_matmul, reduced_matmul
from ds_tp.tensor_parallel.recomputed import Recomputed, as_recomputed
from ds_tp.tensor_parallel.wgrad_queue import wgrad_slot


def column_linear(
    input: Tensor | Recomputed,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | None,
    group: ProcessGroup,
    tp_mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
    async_communication: bool = True,
    tp_recompute_allgather: bool = True,
    *,
    sequence_dim: int = 0,
) -> Tensor:
    """Map the hidden states to this rank's output features, for the full sequence.

    Several weights are stacked and act as one, so one collective and one matmul serve them all.
    """
    tp = TensorParallel.of(group, tp_mode, async_communication, tp_recompute_allgather)
    return _apply(_Column, input, [weight] if isinstance(weight, Tensor) else weight, bias, tp, sequence_dim)


def row_linear(
    input: Tensor | Recomputed,
    weight: Tensor,
    bias: Tensor | None,
    group: ProcessGroup,
    tp_mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
    async_communication: bool = True,
    *,
    sequence_dim: int = 0,
) -> Tensor:
    """Map this rank's input features to the hidden states. Every rank passes the full bias, which is added once."""
    tp = TensorParallel.of(group, tp_mode, async_communication)
    if tp.sequence_parallel:
        collectives.shard_length(as_recomputed(input).inputs[0].shape[sequence_dim], group)
    return _apply(_Row, input, [weight], bias, tp, sequence_dim)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would use, if it is on. It reaches neither `out=` matmuls nor our backward passes."""
    enabled = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return torch.get_autocast_dtype(tensor.device.type) if enabled else None


def _apply(
    linear: type[torch.autograd.Function],
    activation: Tensor | Recomputed,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    tp: TensorParallel,
    sequence_dim: int,
) -> Tensor:
    """Run `linear` on the activation as a `[tokens, features]` matrix, and restore its shape afterwards."""
    function, (tokens, *others) = as_recomputed(activation)
    if dtype := autocast_dtype(tokens):
        function, tokens, others = None, as_recomputed(activation).value().to(dtype), []
        weights, bias = [weight.to(dtype) for weight in weights], None if bias is None else bias.to(dtype)
    dim = tp.sequence_dim(tokens, sequence_dim)
    if tokens.ndim == 2:
        return linear.apply(tp, function, len(weights), bias, *weights, tokens, *others)
    tokens = tokens.movedim(dim, 0)
    result = linear.apply(tp, function, len(weights), bias, *weights, tokens.reshape(-1, tokens.shape[-1]), *others)
    if tokens.ndim == 1:
        return result[0]
    return result.view(-1, *tokens.shape[1:-1], result.shape[-1]).movedim(0, dim)


class _ColumnInputs(NamedTuple):
    """What a column layer's backward needs besides the gradient."""

    weights: Sequence[Tensor]
    gathered: AsyncTensor  # the full sequence, if a weight trains
    to_inputs: Callable[[Tensor], Sequence[Tensor | None]]


def _restore_inputs(ctx: Any) -> _ColumnInputs:
    full, *tensors = ctx.saved_tensors
    weights, inputs = tensors[: ctx.count], tuple(tensors[ctx.count :])
    hidden_states, to_inputs = Recomputed(ctx.function, inputs or (full,)).recompute()
    gathered = ctx.tp.gather(hidden_states) if ctx.trains_weights and full is None else lambda: full
    return _ColumnInputs(weights, gathered, to_inputs)


def _prefetch_inputs(ctx: Any) -> None:
    ctx.prefetched = _restore_inputs(ctx)

    def drop_if_unused() -> None:  # by a backward pass that stopped before the column layer
        if unused := vars(ctx).pop("prefetched", None):
            unused.gathered()

    Variable._execution_engine.queue_callback(drop_if_unused)


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tp: TensorParallel,
        function: Callable[..., Tensor] | None,
        count: int,
        bias: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        weights, inputs = tensors[:count], tensors[count:]
        result, full = gathered_matmul(Recomputed(function, inputs).compute(), matmul.forward(*weights), tp)
        ctx.tp, ctx.function, ctx.count, ctx.wgrad_slot = tp, function, count, wgrad_slot(weights)
        ctx.trains_weights = any(ctx.needs_input_grad[4 : 4 + count])
        keeps_full = tp.sequence_parallel and not tp.regather and ctx.trains_weights
        if tp.sequence_parallel and tp.regather and ctx.trains_weights:
            ctx.wgrad_slot.offer_prefetch(partial(_prefetch_inputs, ctx))
        keeps_inputs = function or (ctx.trains_weights and not keeps_full)
        ctx.save_for_backward(full() if keeps_full else None, *(tensors if keeps_inputs else weights))
        return result if bias is None else result.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tp, count, trains_weights = ctx.tp, ctx.count, ctx.trains_weights
        weights, gathered, to_inputs = vars(ctx).pop("prefetched", None) or _restore_inputs(ctx)
        hidden_grad, inputs_wanted = None, ctx.needs_input_grad[4 + count :]
        if any(inputs_wanted):
            hidden_grad = reduced_matmul(grad, matmul.dgrad(*weights), tp, is_covered=trains_weights)
        ctx.wgrad_slot.flush()
        sizes = [len(weight) for weight in weights]
        weight_grads = (
            ctx.wgrad_slot.submit(lambda: matmul.wgrad(grad, gathered()).split(sizes))
            if trains_weights
            else [None] * count
        )
        bias_grad = grad.sum(0) if ctx.needs_input_grad[3] else None
        input_grads = to_inputs(hidden_grad()) if hidden_grad else [None] * len(inputs_wanted)
        return None, None, None, bias_grad, *weight_grads, *input_grads


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tp: TensorParallel,
        function: Callable[..., Tensor] | None,
        _count: int,
        bias: Tensor | None,
        weight: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.tp, ctx.function, ctx.wgrad_slot = tp, function, wgrad_slot([weight])
        ctx.prefetches = ctx.wgrad_slot.take_prefetches()
        ctx.save_for_backward(weight, *(inputs if function or ctx.needs_input_grad[4] else [None]))
        result = reduced_matmul(Recomputed(function, inputs).compute(), matmul.forward(weight), tp)()
        return result if bias is None else result.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *inputs), slot = ctx.saved_tensors, ctx.wgrad_slot
        recompute = cache(Recomputed(ctx.function, tuple(inputs)).recompute)

        def meanwhile() -> None:
            for prefetch in ctx.prefetches:  # after the gradient's gather, which is needed first
                prefetch()
            slot.flush()
            recompute()

        features_grad, gathered = gathered_matmul(
            grad, matmul.dgrad(weight), ctx.tp, meanwhile, is_covered=slot.has_work
        )
        full_grad = cache(gathered)
        features, to_inputs = recompute()
        # Taken from the full sequence, the bias's gradient is the same on every rank with no further sum.
        bias_grad = full_grad().sum(0) if ctx.needs_input_grad[3] else None
        weight_grads = slot.submit(lambda: [matmul.wgrad(full_grad(), features)]) if ctx.needs_input_grad[4] else [None]
        return None, None, None, bias_grad, *weight_grads, *to_inputs(features_grad)
