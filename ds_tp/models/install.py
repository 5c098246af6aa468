"""Every change that turns a model into one rank's shard of it, in the order in which the changes are made."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.hf.towers import tower_parameters
from ds_tp.models.activations import ActivationPolicy
from ds_tp.models.blocks.attention import IMPLEMENTATION, use_attention
from ds_tp.models.blocks.base import BlockContext
from ds_tp.models.blocks.rotary import rotate_by_document
from ds_tp.models.images.tower import prepare_tower
from ds_tp.models.lora.record import ROWS
from ds_tp.models.partial_grads import PartialGrad, PartialGrads, partial_grads_of
from ds_tp.models.patching import hidden_of, override_attrs, with_hidden, wrap_forward
from ds_tp.models.pipeline_cut import PipelineCut
from ds_tp.models.routing import Routing
from ds_tp.models.spec import ModelSpec
from ds_tp.models.state import current_state, running
from ds_tp.sharding.placement import placement_of
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import gather_sequence, split_sequence
from ds_tp.tensor_parallel.wgrad_queue import delay_wgrad


def install(
    spec: ModelSpec,
    topology: Topology,
    layout: ParallelismConfig,
    cut: PipelineCut,
    routing: Routing,
    *,
    has_pending_collectives: bool,
) -> PartialGrads:
    """Shard the spec's model in place. A later step's wrapper goes around an earlier one's.

    Returns the parameters whose gradients must be summed over tp.
    """
    model, findings = spec.model, spec.findings
    overlap, regather = layout.tp_linear_async_communication, layout.tp_recompute_allgather
    tp = TensorParallel(topology.tp_pg, spec.shards_sequence_in_layers(layout), overlap, regather)
    tp_at_ends = replace(tp, sequence_parallel=spec.shards_sequence_at_ends(layout))
    activations = ActivationPolicy.of(layout, findings.reshaping_mlps, has_pending_collectives=has_pending_collectives)
    ep_pg = topology.expert_groups(layout.ep)[0] if spec.dispatched_blocks() else None
    context = BlockContext(tp, ep_pg, routing.add_choices, activations, is_packed=bool(findings.sharding))
    grads = PartialGrads(tp.pg)

    # 1. What holds for the whole model.
    if findings.sharding or findings.needs_eager:
        use_attention(model, IMPLEMENTATION if findings.sharding else "eager")
    if findings.sharding:
        rotate_by_document(model)
    if findings.images:
        prepare_tower(model, layout)
    for name, parameter in model.named_parameters():
        if spec.is_unused(name):
            parameter.requires_grad_(False)

    # 2. The ends: the embeddings, the last norm and the head.
    for block in spec.ends:
        block.install(replace(context, tp=tp_at_ends))
    cut.drop_other_ends(sequence_shards=tp_at_ends.shards)
    if tp_at_ends.sequence_parallel:
        grads.add_outside_layers(_replicated_outside_layers(spec, tp.pg))

    # 3. Each block of this stage's layers, and then the layer around them.
    for index, blocks in spec.blocks_of(cut.layers):
        layer, applied = spec.layers[index], [block.install(context) for block in blocks]
        partial_grads = [grad for each in applied for grad in each.partial_grads]
        if tp.sequence_parallel:
            in_blocks = {parameter for block in blocks for parameter in block.module.parameters()}
            partial_grads += partial_grads_of(layer, tp.pg, but=in_blocks)
        grads.add_layer(index, partial_grads)
        delayed = [weight for each in applied for weight in each.delayed_wgrads]
        ends_in_tiles = [block.takes_tiles for block in blocks if block.has_matrices][-1:] == [True]
        wrap_forward(layer, partial(_run_layer, index, context, grads, delayed, ends_in_tiles))

    # 4. The pipeline.
    cut.drop_other_layers()

    # 5. Sequence parallelism between ends that need the full sequence.
    if tp.sequence_parallel and not tp_at_ends.sequence_parallel:
        wrap_forward(spec.layers[0], partial(_splitting_input, tp.pg))
        wrap_forward(spec.layers[-1], partial(_gathering_output, tp.pg))
    return grads


def _replicated_outside_layers(spec: ModelSpec, pg: ProcessGroup) -> list[PartialGrad]:
    """The replicated parameters outside the layers, except trained token rows and a tower, which sum their own."""
    in_layers = set(spec.layers.modules())
    in_tower = set(tower_parameters(spec.model).values() if spec.findings.images else ())
    outside = (grad for grad in partial_grads_of(spec.model, pg, but=in_tower) if grad.module not in in_layers)
    return [grad for grad in outside if placement_of(grad.parameter) is None and grad.name != ROWS]


def _run_layer(
    index: int,
    context: BlockContext,
    grads: PartialGrads,
    delayed_wgrads: Sequence[Tensor],
    ends_in_tiles: bool,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = current_state()  # Recomputation runs in backward, when there is no current state.
    weights = grads.weights_in(index, state.weights)

    def compute(hidden_states: Tensor, **changes: Any) -> Any:
        with (
            running(state.part(index, **changes), sequence_parallel=context.tp.sequence_parallel),
            override_attrs(weights),
            delay_wgrad(hidden_states, delayed_wgrads) as hidden_states,
        ):
            return forward(hidden_states, *args, **kwargs)

    if not (state.checkpoints and torch.is_grad_enabled()):
        return compute(hidden_states)
    early_stop = not context.activations.has_pending_collectives or (ends_in_tiles and state.tiles > 1)
    return state.checkpoints.run_layer(index, compute, hidden_states, early_stop=early_stop)


def _splitting_input(
    pg: ProcessGroup, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return forward(split_sequence(hidden_states, pg, 1), *args, **kwargs)


def _gathering_output(pg: ProcessGroup, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return with_hidden(output, gather_sequence(hidden_of(output), pg, 1))
