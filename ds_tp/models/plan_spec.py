"""The spec of a language model that a plan has sharded, which gives it `train_step`, cp and pp.

Its `forward` takes token ids, `[rows, length]`, and returns their logits. We cannot replace its attention, so it runs
one document at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.models.blocks.vocabulary import ReplicatedHead
from ds_tp.models.patching import hidden_of
from ds_tp.models.spec import ModelSpec, ProbeResult, find_layers
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding
from ds_tp.tensor_parallel.linear import TensorParallelColumnLinear, TensorParallelLayer
from ds_tp.tensor_parallel.mappings import gather_sequence, leave_parallel, splits_sequence


def spec_from_plan(model: nn.Module, topology: Topology, layout: ParallelismConfig) -> ModelSpec:
    """Build the spec of a model that a plan has sharded. It lists no blocks, since none is left to shard."""
    shards = layout.tp if splits_sequence(layout.tp_mode) else 1
    parallel_layers = [module for module in model.modules() if isinstance(module, TensorParallelLayer)]
    logits = _FullLogits(type(model).__name__, parallel_layers, topology.tp_pg, shards)
    spec = ModelSpec(
        model,
        find_layers(model),
        ProbeResult(),
        ReplicatedHead(),
        document_logits=logits,
        document_shards=shards,
        has_plan=True,
    )
    return spec if layout.pp == 1 else _for_pipeline(spec, layout.pp * layout.chunks_per_rank, topology.device)


@dataclass(frozen=True)
class _FullLogits:
    """Calls the model on one document and gathers its logits, which the plan may split by token or by vocabulary."""

    model_name: str
    parallel_layers: list[TensorParallelLayer]
    pg: ProcessGroup
    sequence_shards: int

    def __call__(self, forward: Callable[..., Any], input_ids: Tensor, _position_ids: Tensor) -> Tensor:
        if self.sequence_shards > 1 and any(layer.sequence_dim != 1 for layer in self.parallel_layers):
            raise UserError(
                "train_step gives a model its tokens as [rows, length]. Parallelize it with sequence_dim=1."
            )
        length, pg, called = input_ids.shape[1], self.pg, list[Any]()
        hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in self.parallel_layers]
        try:  # Padding comes last, so in a causal model no token sees it.
            output = forward(padded := F.pad(input_ids, (0, -length % self.sequence_shards)))
        finally:
            for hook in hooks:
                hook.remove()
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise UserError(f"train_step needs {self.model_name} to give logits, [rows, length, vocabulary].")
        head, width = called[-1] if called else None, logits.shape[-1]
        table = next((layer for layer in called if isinstance(layer, TensorParallelEmbedding)), None)
        if not isinstance(head, TensorParallelColumnLinear) and pg.size() > 1 and table and width == len(table.span):
            raise UserError("The logits are one rank's slice. Make the head an nn.Linear, with the rule 'column'.")
        if isinstance(head, TensorParallelColumnLinear) and width == len(head.span):
            term = F.pad(logits, (head.span.start, head.out_features - head.span.stop))
            logits = leave_parallel(term, pg, "all_reduce")
        elif logits.shape[1] < padded.shape[1]:
            logits = gather_sequence(logits, pg, 1)
        return logits[:, :length]


def _for_pipeline(spec: ModelSpec, stages: int, device: torch.device) -> ModelSpec:
    """Add what a pipeline must know, which one trial call shows: where each parameter is used."""
    model, layers = spec.model, spec.layers
    refusal = f"{type(model).__name__} cannot be cut into {stages} pipeline stages"
    if len(layers) < stages:
        raise UserError(f"{refusal}: it has no nn.ModuleList of so many layers. Use ds_tp.pipeline_module.")
    calls, logits = _trace(spec, device)
    if [layer for layer, _, _ in calls] != list(layers):
        raise UserError(f"{refusal}: it does not call each of its layers once, in order.")
    _, first_input, first_output = calls[0]
    previous = first_input
    for index, (layer, given, output) in enumerate(calls):
        if given is not previous or not _parameters_behind(hidden_of(output), given) <= set(layer.parameters()):
            raise UserError(f"{refusal}: layer {index} takes more than the output of the layer before it.")
        previous = hidden_of(output)
    early, late = _parameters_behind(first_input), _parameters_behind(logits, previous)
    in_layers = [parameter for layer in layers for parameter in layer.parameters()]
    if len(tied := early & late) > 1 or len({*in_layers, *early, *late}) < len(in_layers) + len(early | late):
        raise UserError(f"{refusal}: more weights than a tied embedding are used in several of them.")
    names = {parameter: name for name, parameter in model.named_parameters()}
    findings = ProbeResult(
        prologue=tuple(names[parameter] for parameter in names.keys() - late | tied),
        layer_outputs=None if isinstance(first_output, Tensor) else len(first_output),
    )
    return replace(spec, findings=findings, tied_name=next((names[parameter] for parameter in tied), None))


def _trace(spec: ModelSpec, device: torch.device) -> tuple[list[tuple[nn.Module, Tensor, Any]], Tensor]:
    """Call the model once. Returns each layer's call, with its input and its output, and the logits."""
    model, calls = spec.model.to(device), list[Any]()
    frozen, was_training = [each for each in model.parameters() if not each.requires_grad], model.training

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append((layer, (*args, *kwargs.values())[0], output))

    hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in spec.layers]
    tokens = torch.zeros(1, 2 * spec.document_shards, dtype=torch.long, device=device)
    with torch.enable_grad():
        model.eval().requires_grad_()
        logits = spec.document_logits(model.forward, tokens, tokens)
    for hook in hooks:
        hook.remove()
    for parameter in frozen:
        parameter.requires_grad_(False)
    model.train(was_training)
    return calls, logits


def _parameters_behind(tensor: Tensor, stop: Tensor | None = None) -> set[Any]:
    """The parameters that `tensor` depends on, other than through `stop`."""
    nodes: list[Any] = [tensor.grad_fn]
    seen = {None, None if stop is None else stop.grad_fn}
    found = set()
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            found |= {node.variable} if hasattr(node, "variable") else set()
    return found
