"""What a layer keeps for backward, where it keeps it, and what it computes again.

Fused blocks always recompute their norms and gates, which costs little. This file decides about the rest.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_tp.comm.host import available_host_bytes
from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.environment import ranks_on_node
from ds_tp.errors import UserError
from ds_tp.models.offload import Offloader
from ds_tp.models.patching import Wrapper
from ds_tp.models.state import current_state, running
from ds_tp.models.tiles import run_in_tiles
from ds_tp.sharding.splits import SHARE_OF_HEADROOM, token_tiles

_MEASURED_STEPS = 2  # the optimizer's state exists only from the second step on


@dataclass(frozen=True)
class ActivationPolicy:
    """Decides which parts of a layer are recomputed in backward. By default, none are.

    Attributes:
        has_pending_collectives: whether a layer starts collectives that it waits for only later, as experts and
            adapters do. Recomputation must then run to the layer's end, or it would leave one in flight.
        untiled: the classes of MLP that cannot run in tiles.
    """

    recomputes_layers: bool = False
    recomputes_experts: bool = False
    has_pending_collectives: bool = False
    untiled: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, layout: ParallelismConfig, untiled: tuple[str, ...] = (), *, has_pending_collectives: bool = False
    ) -> Self:
        recomputes_experts = layout.moe_layer_recompute and not layout.recomputes_layers
        return cls(layout.recomputes_layers, recomputes_experts, has_pending_collectives, untiled)

    def planned_layer_wrappers(self) -> list[Wrapper]:
        """The wrappers for a layer of a model with a plan, which a script may also call without a stage."""
        return [partial(checkpoint, use_reentrant=False)] if self.recomputes_layers else []

    def mlp_wrappers(self, mlp: nn.Module, *, sequence_parallel: bool) -> list[Wrapper]:
        is_tiled = self.recomputes_layers and type(mlp).__name__ not in self.untiled
        return [partial(_in_tiles, mlp, sequence_parallel)] if is_tiled else []

    def experts_wrappers(self) -> list[Wrapper]:
        return [_recomputed] if self.recomputes_experts else []


def _in_tiles(
    mlp: nn.Module,
    sequence_parallel: bool,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (tiles := current_state().tiles) == 1 or args or kwargs:  # such as a residual, which may not be token by token
        return forward(hidden_states, *args, **kwargs)
    tiles = min(tiles, hidden_states.shape[-2])
    return run_in_tiles(forward, mlp, [hidden_states], tiles, sequence_parallel=sequence_parallel)


def _recomputed(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = current_state()

    def compute(hidden_states: Tensor) -> Any:
        # With no seed, the generator is left as it is.
        with running(replace(state, seed=None), sequence_parallel=True):
            return forward(hidden_states.clone(), *args, **kwargs)  # A router's jitter changes its input in place.

    is_random = state.seed is not None
    return checkpoint(compute, hidden_states, use_reentrant=False, preserve_rng_state=is_random, early_stop=False)


class Checkpoints:
    """Runs a stage's layers under activation checkpointing, one forward pass after another.

    A layer always keeps its input. Some also keep their attention's output, so that backward repeats neither attention
    nor its ring. How many do is decided after two steps in which none did, by the memory that those left unused.
    """

    def __init__(self, layout: ParallelismConfig, topology: Topology, layers: list[int], hidden_size: int) -> None:
        self._layout, self._topology, self._layers, self._hidden_size = layout, topology, layers, hidden_size
        self._offloader: Offloader | None = None
        self._most_tokens = self._steps_to_measure = self._offloaded_bytes = 0
        self._keeping: list[int] = []  # the layers that keep their attention's output
        self._output_bytes = self._peak_output_bytes = 0  # that all layers would keep, now and at most

    def begin_pass(self, tokens: int, *, dp_in_step: bool) -> int:
        """Call it with a cp rank's tokens before the first layer runs. Returns the number of tiles for them.

        `dp_in_step` says that dp ranks communicate within a layer, so that they must all take as many tiles.
        """
        self._offloader = Offloader() if self._layout.activation_offload else None
        if torch.is_grad_enabled() and tokens > self._most_tokens:
            self._most_tokens, self._steps_to_measure, self._keeping = tokens, _MEASURED_STEPS, []
        tiles = token_tiles(tokens, self._hidden_size)
        return max(tiles, self._reduced(tiles, dist.ReduceOp.MAX, self._topology.dp_pg)) if dp_in_step else tiles

    def run_layer(self, index: int, compute: Callable[..., Any], hidden_states: Tensor, *, early_stop: bool) -> Any:
        """`compute(hidden_states, attention_cache)` must seed its random numbers itself."""
        if self._offloader and index == self._layers[0]:
            self._check_host_memory(hidden_states.nbytes * len(self._layers))
        cache = _AttentionCache(keeps=index in self._keeping)
        with self._offloader.layer() if self._offloader else nullcontext():
            replayable = partial(compute, attention_cache=cache)
            output = checkpoint(
                replayable, hidden_states, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop
            )
            cache.end_forward()
        self._count_outputs(cache.bytes)
        weakref.finalize(cache, self._count_outputs, -cache.bytes)
        return output

    def end_step(self) -> None:
        self._steps_to_measure -= 1
        if self._steps_to_measure == 0:
            affordable = SHARE_OF_HEADROOM * self._headroom() / max(self._peak_output_bytes, 1)
            count = int(min(affordable, 1) * len(self._layers))
            # A ring's ranks must agree, or one would wait for keys that another does not send again.
            self._keeping = self._layers[: self._reduced(count, dist.ReduceOp.MIN, self._topology.cp_pg)]

    @property
    def planned_host_bytes(self) -> int:
        """The host memory that the next step will take beyond what the last one did, to keep attention's outputs."""
        if self._steps_to_measure or not self._keeps_on_host:
            return 0
        return self._peak_output_bytes * len(self._keeping) // max(len(self._layers), 1)

    @property
    def _keeps_on_host(self) -> bool:
        return self._layout.activation_offload or self._topology.device.type != "cuda"

    def _count_outputs(self, change: int) -> None:
        self._output_bytes += change
        self._peak_output_bytes = max(self._peak_output_bytes, self._output_bytes)

    def _headroom(self) -> float:
        device = self._topology.device
        if self._keeps_on_host:
            return available_host_bytes() / ranks_on_node()
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return max(0, free - torch.cuda.max_memory_reserved(device))

    def _check_host_memory(self, pass_bytes: int) -> None:
        """What earlier passes took is used again."""
        in_flight = (self._layout.pp * self._layout.chunks_per_rank + 1) / 2  # micro-batches, on the average stage
        needed = int(pass_bytes * in_flight * ranks_on_node())
        if needed > self._offloaded_bytes:
            if needed > (available := available_host_bytes() + self._offloaded_bytes):
                raise UserError(
                    f"activation_offload needs {needed / 1e9:,.1f} GB of host memory for this node's ranks, and "
                    f"{available / 1e9:,.1f} GB is available. Use a shorter sequence, a smaller micro-batch, "
                    "tp_mode: reduce_scatter, or more nodes with a higher cp."
                )
            self._offloaded_bytes = needed

    def _reduced(self, number: int, operation: Any, pg: dist.ProcessGroup) -> int:
        if pg.size() == 1:
            return number
        dist.all_reduce(tensor := torch.full((), number, device=self._topology.device), operation, pg)
        return int(tensor)


class _AttentionCache:
    """Takes the results of a layer's attention in forward, and gives them back once, when the layer is replayed."""

    def __init__(self, *, keeps: bool) -> None:
        self.bytes, self._keeps = 0, keeps
        self._found: list[tuple[Tensor, ...]] | None = []  # None once forward has ended
        self._kept: list[Tensor] = []

    def __call__(self, attend: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
        if self._kept:
            holder = self._kept.pop(0)  # torch 2.11 frees what a node saved as soon as its output is gone
            return holder.grad_fn.saved_tensors  # type: ignore[union-attr]
        results = attend()
        if self._found is not None:
            self.bytes += sum(each.nbytes for each in results)
            self._found += [tuple(each.detach() for each in results)] * self._keeps
        return results

    def end_forward(self) -> None:
        anchor = torch.empty(0, requires_grad=True)
        self._kept, self._found = [_Save.apply(anchor, *results) for results in self._found or ()], None


class _Save(torch.autograd.Function):
    """Saves tensors in a node outside the graph, so that the hooks which measure or offload activations get them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()
