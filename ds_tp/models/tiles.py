"""Running a block that works token by token on one tile of tokens at a time, so that its inner features stay small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ds_tp.kernels.forms import precise
from ds_tp.models.patching import override_attrs, without_hooks
from ds_tp.models.state import ForwardState, current_state, running
from ds_tp.tensor_parallel.functional import autocast_dtype
from ds_tp.tensor_parallel.wgrad_queue import delay_wgrad


def run_in_tiles(
    function: Callable[..., Tensor], module: nn.Module, inputs: Sequence[Tensor], tiles: int, *, sequence_parallel: bool
) -> Tensor:
    """Compute `function(*inputs)`, which reads `module`'s weights. Backward keeps the inputs, and runs each tile again.

    The inputs are `[..., tokens, any]`, and the result has the shape of the first.
    """
    state, first = current_state(), inputs[0]
    keys = [(owner, name) for owner in module.modules() for name, _ in owner.named_parameters(recurse=False)]
    trained = {key: weight for key in keys if (weight := getattr(*key)).requires_grad}  # or what stands in for them
    dtype = autocast_dtype(first)
    run = _Run(function, module, [*trained], tiles, state.part(("tiles", next(state.draws))), sequence_parallel, dtype)
    # The node comes first and its values later. So a checkpoint's replay, which ends at the last tensor that is saved,
    # does not compute values that backward will compute again.
    output = _TiledBackward.apply(run, len(inputs), *inputs, *trained.values())
    with torch.no_grad(), delay_wgrad(first, []):
        for number, (result, *tile) in enumerate(zip(*map(run.cut, (output.data, *inputs)), strict=True)):
            result.copy_(run.call(number, tile, [*trained.values()]))
    return output


@dataclass(frozen=True)
class _Run:
    function: Callable[..., Tensor]
    module: nn.Module
    keys: list[tuple[nn.Module, str]]  # of the trained weights
    tiles: int
    state: ForwardState
    sequence_parallel: bool
    autocast: torch.dtype | None

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.tensor_split(self.tiles, -2)

    def call(self, number: int, tile: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        with (
            running(self.state.part(number), sequence_parallel=self.sequence_parallel),
            override_attrs(dict(zip(self.keys, weights, strict=True))),
            without_hooks(self.module),
            torch.autocast(tile[0].device.type, self.autocast, enabled=self.autocast is not None),
        ):
            return self.function(*tile)


class _TiledBackward(torch.autograd.Function):
    """Its result is empty, for the caller to fill."""

    @staticmethod
    def forward(ctx: Any, run: _Run, count: int, *tensors: Tensor) -> Tensor:
        ctx.run, ctx.count = run, count
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0], memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        run, saved = ctx.run, ctx.saved_tensors
        inputs, weights = saved[: ctx.count], [weight.detach().requires_grad_() for weight in saved[ctx.count :]]
        needed = [index for index in range(ctx.count) if ctx.needs_input_grad[2 + index]]
        input_grads = {index: torch.empty_like(inputs[index]) for index in needed}
        sums: list[Any] = [None] * len(weights)
        for number, (tile_grad, *tile) in enumerate(zip(*map(run.cut, (grad, *inputs)), strict=True)):
            tile = [each.detach().requires_grad_(index in needed) for index, each in enumerate(tile)]
            with torch.enable_grad():
                result = run.call(number, tile, weights)
            leaves = [*weights, *(tile[index] for index in needed)]
            terms = torch.autograd.grad(result, leaves, tile_grad.to(result.dtype), materialize_grads=True)
            for at, term in enumerate(terms[: len(weights)]):
                sums[at] = term if number == 0 else sums[at].add_(term) if number > 1 else precise(sums[at]) + term
            for index, term in zip(needed, terms[len(weights) :], strict=True):
                run.cut(input_grads[index])[number].copy_(term)
            del result, terms  # before the next tile's are made
        return None, None, *map(input_grads.get, range(ctx.count)), *sums
