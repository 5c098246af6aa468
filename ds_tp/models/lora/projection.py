"""The first of LoRA's two products, for adapters that share an input.

It keeps what a layer in full training keeps: the input, or for a `Recomputed` one only what that is computed from.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.kernels.low_rank import DownProjection
from ds_tp.sharding.random import draw_seed_for
from ds_tp.tensor_parallel.functional import autocast_dtype
from ds_tp.tensor_parallel.recomputed import Recomputed, as_recomputed


def project_down(source: Tensor | Recomputed, adapters: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Compute `scale * dropout(features) @ A.T` for each adapter, side by side.

    The second result is the features. Pass it to their other readers, and backward adds this gradient to theirs without
    an extra pass. It takes one matmul, unless peft's patterns gave the adapters different ranks or scales.
    """

    def settings(adapter: Any) -> tuple[int, float, float]:
        return adapter.target.rank, adapter.target.scale, adapter.dropout.p if adapter.dropout.training else 0.0

    function, (tokens, *others) = as_recomputed(source)
    projections = [
        DownProjection(len(list(alike)), scale, dropout, draw_seed_for(tokens.device) if dropout else 0)
        for (_, scale, dropout), alike in groupby(adapters, settings)
    ]
    factors = [adapter.A.to(autocast_dtype(tokens) or adapter.A.dtype) for adapter in adapters]
    rows = tokens.reshape(-1, tokens.shape[-1])
    reduced, features = _Down.apply(projections, function, len(factors), *factors, rows, *others)
    return reduced.view(*tokens.shape[:-1], -1), features.view(*tokens.shape[:-1], -1)


def _with_factors(
    projections: Sequence[DownProjection], factors: Sequence[Tensor]
) -> Iterator[tuple[DownProjection, list[Tensor]]]:
    remaining = iter(factors)
    return ((projection, list(islice(remaining, projection.adapters))) for projection in projections)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projections: Sequence[DownProjection],
        function: Callable[..., Tensor] | None,
        count: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.projections, ctx.function, ctx.count = projections, function, count
        ctx.save_for_backward(*tensors)
        features = Recomputed(function, tensors[count:]).compute().detach()
        ctx.has_input_grads = any(ctx.needs_input_grad[3 + count :])
        ctx.set_materialize_grads(ctx.has_input_grads)
        if not ctx.has_input_grads:
            ctx.mark_non_differentiable(features)
        inputs = features.to(tensors[0].dtype)
        parts = [projection.forward(inputs, factors) for projection, factors in _with_factors(projections, tensors)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0], features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, reduced_grad: Tensor, others_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, dtype = ctx.saved_tensors, reduced_grad.dtype
        groups, inputs = list(_with_factors(ctx.projections, tensors)), tensors[ctx.count :]
        features, to_inputs = Recomputed(ctx.function, inputs).recompute()
        features, features_grad = features.to(dtype), others_grad.to(dtype) if ctx.has_input_grads else None
        factor_grads: list[Tensor] = []
        widths = [sum(map(len, factors)) for _, factors in groups]
        for (projection, factors), grad in zip(groups, reduced_grad.split(widths, 1), strict=True):
            features_grad, grads = projection.backward(grad, features, factors, features_grad)
            factor_grads += grads
        input_grads = [None] * len(inputs) if features_grad is None else to_inputs(features_grad)
        return None, None, None, *factor_grads, *input_grads
