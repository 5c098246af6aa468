"""Our models as DeepSpeed's `PipelineModule`."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from deepspeed.pipe import DualPipeVModule, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.topology import ProcessTopology
from torch import Tensor, nn

from ds_tp.comm.topology import Topology
from ds_tp.engine.experts import mark_experts
from ds_tp.models.objective import MicroBatch
from ds_tp.models.stage import Stage
from ds_tp.sharding.placement import Placement

PLACEHOLDER = "ds_tp_placeholder"


def pipeline_module(
    layers: Sequence[Any], parallel_context: Topology, loss_fn: Callable[..., Tensor] | None = None, **options: Any
) -> PipelineModule:
    """A `PipelineModule` of your own layers on the context's grid, for `initialize`. It takes DeepSpeed's options."""
    return _on_grid(PipelineModule, layers, parallel_context, loss_fn=loss_fn, **options)


def _on_grid(kind: type[PipelineModule], layers: Sequence[Any], topology: Topology, **options: Any) -> PipelineModule:
    # cp is folded into the data axis: a fourth axis hangs DeepSpeed when it builds the groups of tied layers.
    sizes = topology.sizes
    grid = ProcessTopology(axes=["pipe", "data", "model"], dims=[sizes["pp"], sizes["dp"] * sizes["cp"], sizes["tp"]])
    with torch.no_grad():  # it broadcasts tied weights in place
        return kind(layers, topology=grid, **{"partition_method": "uniform", **options})


class StageRunner(nn.Module):
    """Runs one of a stage's chunks on its next micro-batch.

    Every stage collates the step's micro-batches itself, and the schedule takes them in order, so only the
    hidden states travel between stages.
    """

    def __init__(self, stage: Stage, chunk: int) -> None:
        super().__init__()
        self.model: nn.Module = stage.model
        self._queue: deque[MicroBatch] = deque()
        self._shape: torch.Size | None = None
        self._chunk, self._is_first = chunk, stage.chunks[chunk].is_first

    def queue(self, engine: PipelineEngine, micro_batches: Sequence[MicroBatch]) -> None:
        """They must have one shape."""
        if self._shape != (shape := micro_batches[0].batch.input_ids.shape):
            self._shape = shape
            engine.reset_activation_shape()  # stages tell each other the shape only when asked
        self._queue = deque(micro_batch._replace(chunk=self._chunk) for micro_batch in micro_batches)

    def forward(self, received: Tensor) -> Tensor:
        return self.model(self._queue.popleft(), hidden_states=None if self._is_first else received)


class _Tie(nn.Identity):
    """Shows DeepSpeed only the tied weight. It would treat every other weight of a tied layer as tied too."""

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight


def staged_module(stage: Stage) -> PipelineModule:
    """Equally many layers per chunk, so that the uniform partition is ours. DeepSpeed builds only this rank's."""
    topology, pp = stage.topology, stage.topology.pipeline_parallel_size
    if len(stage.chunks) == 2:  # Both ends are on the first rank, so no weight is tied across ranks.
        runners = {topology.pp_rank: StageRunner(stage, 0), 2 * pp - 1 - topology.pp_rank: StageRunner(stage, 1)}
        return _on_grid(DualPipeVModule, [runners.get(index, nn.Identity()) for index in range(2 * pp)], topology)
    layers: list[Any] = []
    for index in range(pp):
        tied = stage.spec.tied_name is not None and index in (0, pp - 1)
        layers.append(TiedLayerSpec("embedding", _Tie, stage.tied_weight) if tied else nn.Identity())
        layers.append(StageRunner(stage, 0) if index == topology.pp_rank else nn.Identity())
    return pipeline_module(layers, topology)


def add_placeholder(module: PipelineModule, topology: Topology, dtype: torch.dtype, ep: int) -> nn.Parameter:
    """Add a weight that nothing uses; with `ep`, an expert weight.

    All stages need the same optimizer groups, since the gradient norm takes a collective for each.
    """
    size = 2 * topology.world_size // topology.pipeline_parallel_size  # so that no ZeRO partition is padding alone
    placeholder = nn.Parameter(torch.zeros(size, device=topology.device, dtype=dtype))
    if ep:
        Placement((size,), 0, (range(size),), ep=ep).tag(placeholder)
        mark_experts([placeholder], topology, ep)
    module.register_parameter(f"{PLACEHOLDER}_{len(list(module.parameters(recurse=False)))}", placeholder)
    return placeholder


def keep_backward_going(module: PipelineModule) -> None:
    """Make the first chunk's outputs require a gradient: DeepSpeed runs backward even if none of it trains."""

    def as_leaf(output: Tensor) -> Tensor:
        is_cut_off = torch.is_grad_enabled() and output.is_floating_point() and not output.requires_grad
        return output.detach().requires_grad_() if is_cut_off else output

    module.register_forward_hook(
        lambda _, __, outputs: as_leaf(outputs) if isinstance(outputs, Tensor) else tuple(map(as_leaf, outputs))
    )
