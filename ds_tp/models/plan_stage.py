"""A language model of the user's own, sharded by a plan, as a stage: so it gets `train_step`, cp and pp.

Its `forward` takes token ids, `[rows, length]`, and gives their logits. Its attention is its own, so it runs one
document at a time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch
from ds_tp.errors import UserError
from ds_tp.models.blocks.vocabulary import WholeHead
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.own_forward import OwnForwardStage, refusal_of_zero_3
from ds_tp.models.patching import hidden_of
from ds_tp.models.spec import find_layers
from ds_tp.sharding.shape import Chunk, chunks_of
from ds_tp.sharding.splits import even_split
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding
from ds_tp.tensor_parallel.linear import TensorParallelColumnLinear, TensorParallelLayer
from ds_tp.tensor_parallel.mappings import gather_sequence, leave_parallel, splits_sequence


class PlanStage(OwnForwardStage):
    def __init__(self, model: nn.Module, topology: Topology, layout: ParallelismConfig) -> None:
        layers = find_layers(model)
        spans = even_split(len(layers), layout.pp * layout.chunks_per_rank)
        super().__init__(model, topology, layout, chunks_of(spans, layout.pp, topology.pp_rank))
        self.head, self.is_tied, self.tied_weight = WholeHead(), False, None
        self._shards = layout.tp if splits_sequence(layout.tp_mode) else 1
        self._parallel_layers = [module for module in model.modules() if isinstance(module, TensorParallelLayer)]
        if layout.pp > 1:
            self._cut(layers, len(spans))

    def take_over(self) -> None:
        self.model.forward, self.model.ds_tp_stage = self.forward, self

    def forward(self, *args: Any, hidden_states: Tensor | None = None, **kwargs: Any) -> Any:
        """Any call but the engine's goes to the model's own `forward`."""
        if args and isinstance(args[0], MicroBatch):
            return self._run(args[0], hidden_states)
        if not self.is_whole:
            raise UserError("This rank holds one pipeline stage. Use ds_tp.train_step or ds_tp.token_logprobs.")
        return self._own_forward(*args, **kwargs, **({} if hidden_states is None else {"hidden_states": hidden_states}))

    def run(self, batch: Batch, hidden_states: Tensor | None, chunk: Chunk) -> Tensor | LazyLogits:
        if self._shards > 1 and any(layer.sequence_dim != 1 for layer in self._parallel_layers):
            raise UserError(
                "train_step gives a model its tokens as [rows, length]. Parallelize it with sequence_dim=1."
            )
        if batch.split.is_packed and hasattr(self._any_parameter(), "ds_id"):
            raise refusal_of_zero_3(self.model)
        output = self._by_document(batch, hidden_states, chunk)
        return LazyLogits(output, self.head, batch) if chunk.is_last else output

    def weight_readers(self) -> dict[nn.Module, list[nn.Parameter]]:
        return {}

    def _hidden_length(self, tokens: int) -> int:
        return math.ceil(tokens / self._shards)

    def _document_logits(self, number: int, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        length, pg, called = input_ids.shape[1], self.topology.tp_pg, list[Any]()
        hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in self._parallel_layers]
        try:  # Padding comes last, so in a causal model no token sees it.
            output = self._own_forward(padded := F.pad(input_ids, (0, -length % self._shards)))
        finally:
            for hook in hooks:
                hook.remove()
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3:
            raise UserError(f"train_step needs {type(self.model).__name__} to give logits, [rows, length, vocabulary].")
        head, width = called[-1] if called else None, logits.shape[-1]
        tables = [layer for layer in called if isinstance(layer, TensorParallelEmbedding)]
        if (
            not isinstance(head, TensorParallelColumnLinear)
            and pg.size() > 1
            and tables
            and width == len(tables[0].span)
        ):
            raise UserError("The logits are one rank's slice. Make the head an nn.Linear, with the rule 'column'.")
        if isinstance(head, TensorParallelColumnLinear) and width == len(head.span):
            logits = leave_parallel(
                F.pad(logits, (head.span.start, head.out_features - head.span.stop)), pg, "all_reduce"
            )
        elif logits.shape[1] < padded.shape[1]:
            logits = gather_sequence(logits, pg, 1)
        return logits[:, :length]

    def _cut(self, layers: nn.ModuleList, pp: int) -> None:
        """One call shows what each part of the model depends on."""
        refusal = f"{type(self.model).__name__} cannot be cut into {pp} pipeline stages"
        if len(layers) < pp:
            raise UserError(f"{refusal}: it has no nn.ModuleList of so many layers. Use ds_tp.pipeline_module.")
        calls, logits = self._trace(layers)
        if [layer for layer, _, _ in calls] != list(layers):
            raise UserError(f"{refusal}: it does not call each of its layers once, in order.")
        previous = calls[0][1]
        for index, (layer, given, output) in enumerate(calls):
            if given is not previous or not _parameters_behind(hidden_of(output), given) <= set(layer.parameters()):
                raise UserError(f"{refusal}: layer {index} takes more than the output of the layer before it.")
            previous = hidden_of(output)
        early, late = _parameters_behind(calls[0][1]), _parameters_behind(logits, previous)
        held = [parameter for layer in layers for parameter in layer.parameters()]
        if len(tied := early & late) > 1 or len({*held, *early, *late}) < len(held) + len(early | late):
            raise UserError(f"{refusal}: more weights than a tied embedding are used in several of them.")
        self.is_tied, self.tied_weight = bool(tied), next(iter(tied), None) if self.is_first or self.is_last else None
        self._keep_own_ends(layers, set(self.model.parameters()) - late | tied)
        self._keep_own_layers(layers, None if isinstance(calls[0][2], Tensor) else len(calls[0][2]))

    def _trace(self, layers: nn.ModuleList) -> tuple[list[tuple[nn.Module, Tensor, Any]], Tensor]:
        model, calls = self.model.to(self.topology.device), list[Any]()
        frozen, was_training = [each for each in model.parameters() if not each.requires_grad], model.training

        def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            calls.append((layer, (*args, *kwargs.values())[0], output))

        hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in layers]
        tokens = torch.zeros(1, 2 * self._shards, dtype=torch.long, device=self.topology.device)
        with torch.enable_grad():
            model.eval().requires_grad_()
            logits = self._document_logits(0, tokens, tokens)
        for hook in hooks:
            hook.remove()
        for parameter in frozen:
            parameter.requires_grad_(False)
        model.train(was_training)
        return calls, logits


def _parameters_behind(tensor: Tensor, stop: Tensor | None = None) -> set[Any]:
    """Those that `tensor` depends on, other than through `stop`."""
    nodes: list[Any] = [tensor.grad_fn]
    seen = {None, None if stop is None else stop.grad_fn}
    found = set()
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            found |= {node.variable} if hasattr(node, "variable") else set()
    return found
