"""A transformers model's own modules, sharded as its spec says."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch
from ds_tp.errors import UserError
from ds_tp.hf.fields import dropout_rates
from ds_tp.models.blocks.attention import IMPLEMENTATION, use_attention
from ds_tp.models.blocks.base import FUSED
from ds_tp.models.blocks.context import BlockContext, PartialGrad, summed
from ds_tp.models.blocks.norm import fuse_norm, norm_offset
from ds_tp.models.blocks.rotary import rotate_by_document
from ds_tp.models.blocks.vocabulary import SplitHead, WholeHead, split_embedding
from ds_tp.models.lora.record import ROWS, Lora
from ds_tp.models.objective import LazyLogits
from ds_tp.models.own_forward import OwnForwardStage, refusal_of_zero_3
from ds_tp.models.patching import hidden_of, override_attrs, with_hidden, wrap_forward
from ds_tp.models.reference import logits_of
from ds_tp.models.routing import Routing
from ds_tp.models.spec import ModelSpec, Sharding, pattern_of
from ds_tp.models.state import ForwardState, Weights, current_state, running
from ds_tp.sharding.placement import placement_of
from ds_tp.sharding.random import derive_seed, draw_seed
from ds_tp.sharding.shape import Chunk
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import gather_sequence, split_sequence, splits_sequence, sum_gradients
from ds_tp.tensor_parallel.wgrad_queue import delay_wgrad


class InPlaceStage(OwnForwardStage):
    def __init__(
        self,
        spec: ModelSpec,
        topology: Topology,
        layout: ParallelismConfig,
        chunks: list[Chunk],
        lora: Lora | None = None,
    ) -> None:
        model, findings = spec.model, spec.findings
        super().__init__(model, topology, layout, chunks)
        self.spec, self.lora, self._sharding = spec, lora, findings.sharding
        can_split = splits_sequence(layout.tp_mode) and layout.tp > 1
        overlap, regather = layout.tp_linear_async_communication, layout.tp_recompute_allgather
        self._tp = TensorParallel(topology.tp_pg, can_split and findings.sharding >= Sharding.LAYERS, overlap, regather)
        self._ends = replace(self._tp, sequence_parallel=can_split and findings.sharding is Sharding.EVERYWHERE)
        self._is_random = findings.is_random or _has_dropout(model)
        self.own_loss, self.ignores_token_types = findings.own_loss, findings.ignores_token_types
        self._has_recurrence = findings.has_blocks_by_document

        if findings.sharding or findings.needs_eager:
            use_attention(model, IMPLEMENTATION if findings.sharding else "eager")
        if findings.sharding:
            rotate_by_document(model)
        for name, parameter in model.named_parameters():
            if spec.is_unused(name):
                parameter.requires_grad_(False)
        self._routing = Routing(spec, topology)
        self.balancing_coefficient = self._routing.balancing.coefficient if self._routing.balancing else None
        recomputes_experts = layout.moe_layer_recompute and not layout.recompute_layer
        self._context = BlockContext(self._tp, None, self._routing.add_choices, recomputes_experts)
        if spec.dispatched_blocks():
            self.ep = layout.ep if layout.ep * layout.tp > 1 else 0
            self._context = replace(self._context, ep_pg=topology.expert_groups(layout.ep)[0])
        self._summed_at_ends = self._shard_ends()
        self._summed = {index: self._shard_layer(index) for index in self.layers}
        # One all-reduce sums the gradients of all the vectors. The others are summed layer by layer.
        self._small = {
            each: index
            for index, partial_grads in self._summed.items()
            for each in partial_grads
            if getattr(each.module, each.name).ndim < 2 and len(each.ranks) == layout.tp
        }
        self._keep_own_layers(spec.layers, findings.layer_outputs)
        if self._tp.sequence_parallel and not self._ends.sequence_parallel:
            self._split_between_ends()

    def run(self, batch: Batch, hidden_states: Tensor | None, chunk: Chunk) -> Tensor | LazyLogits:
        small = [each for each, index in self._small.items() if index in chunk.layers]
        at_ends = _with_summed_gradients([*self._summed_at_ends, *small], self._tp)
        state = ForwardState(batch, batch.split, self._tp.pg.rank(), at_ends, self._draw_seed())
        state = replace(state, membership=self._routing.membership(batch))
        hidden_states = self._routing.begin(batch, hidden_states)
        outside = {key: at_ends[key] for each in self._summed_at_ends if (key := each[:2]) in at_ends}
        with override_attrs(outside), running(state, sequence_parallel=self._ends.sequence_parallel):
            if self._sharding:
                hidden_states = self._call(partial(self._sharded_logits, batch), hidden_states, chunk)
            else:
                hidden_states = self._by_document(batch, hidden_states, chunk)
        if not chunk.is_last:
            return self._routing.hand_on(hidden_states)
        return LazyLogits(hidden_states, self.head, batch, self._routing.loss(), self.balancing_coefficient or 0.0)

    def pool_balancing(self) -> None:
        self._routing.is_pooled = True

    def begin_step(self) -> None:
        self._routing.reset()

    def step_metrics(self) -> dict[str, float]:
        return self._routing.metrics()

    def weight_readers(self) -> dict[nn.Module, list[nn.Parameter]]:
        readers: dict[nn.Module, list[nn.Parameter]] = {self.model: _parameters([*self._summed_at_ends, *self._small])}
        if isinstance(self.head, SplitHead):
            readers[self.model] += self.model.get_output_embeddings().parameters()
        for index, partial_grads in self._summed.items():
            ours = (block for block in self.spec.blocks[index] if not block.is_replicated)
            in_blocks = (parameter for block in ours for parameter in block.module.parameters())
            readers[self.spec.layers[index]] = list(dict.fromkeys([*_parameters(partial_grads), *in_blocks]))
        return readers

    def irregular_blocks(self) -> list[nn.Module]:
        if not self._sharding:
            raise refusal_of_zero_3(self.model)
        blocks = (block for index in self.layers for block in self.spec.blocks[index])
        return [block.module for block in blocks if block.has_matrices and block.is_replicated]

    def _shard_ends(self) -> list[PartialGrad]:
        """All that is outside the layers. The first stage holds what comes before them, and what is never used."""
        model, findings, tp = self.model, self.spec.findings, self._ends
        in_layers = set(self.spec.layers.modules())
        outside = {name: module for name, module in model.named_modules() if module not in in_layers}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = getattr(head, "weight", None) if getattr(head, "weight", 0) is getattr(embedding, "weight", 1) else None
        self.is_tied, self.tied_weight = tied is not None, tied if self.is_first or self.is_last else None

        def is_early(name: str) -> bool:
            return pattern_of(name) in findings.prologue or self.spec.is_unused(name)

        early = {parameter for name, parameter in model.named_parameters() if is_early(name)}
        tables = [each for each in outside.values() if type(each) is nn.Embedding and each.weight in early]
        tables = [each for each in tables if each.weight.requires_grad and each.num_embeddings >= tp.pg.size()]
        looked_up = dict.fromkeys([embedding, *(tables if findings.splits_vocabulary else ())])
        for table in looked_up if findings.splits_vocabulary else ():
            split_embedding(table, tp)
        for table in () if self.is_whole else looked_up:
            wrap_forward(table, partial(self._look_up, table.embedding_dim))
        for module in outside.values():
            if findings.tiers.get(type(module).__name__) == FUSED and norm_offset(module) is not None:
                fuse_norm(module)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        self.head = SplitHead(head, tp, softcap) if findings.splits_vocabulary else WholeHead()

        self._keep_own_ends(self.spec.layers, early)
        held = [each for each in summed(tp, model, set()) if each.module not in in_layers and each.name != ROWS]
        unsplit = [each for each in held if placement_of(getattr(each.module, each.name)) is None]
        return unsplit if tp.sequence_parallel else []

    def _look_up(self, width: int, forward: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """In a later chunk, the code before the first layer needs only a tensor of the right shape."""
        if self._chunk.is_first:
            return forward(ids, *args, **kwargs)
        shards = self._ends.pg.size() if self._ends.sequence_parallel else 1
        return self._any_parameter().new_zeros(*ids.shape[:-1], ids.shape[-1] // shards, width)

    def _shard_layer(self, index: int) -> list[PartialGrad]:
        layer, blocks, tp = self.spec.layers[index], self.spec.blocks[index], self._tp
        applied, recompute = [block.install(self._context) for block in blocks], self.layout.recompute_layer
        partial_grads = [grad for each in applied for grad in each.partial_grads]
        delayed = [weight for each in applied for weight in each.delayed_wgrads]
        if tp.sequence_parallel:
            partial_grads += summed(
                tp, layer, {parameter for block in blocks for parameter in block.module.parameters()}
            )

        def run_layer(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            state = current_state()
            weights = {key: state.weights[key] for each in partial_grads if (key := each[:2]) in state.weights}
            weights |= _with_summed_gradients([each for each in partial_grads if each not in self._small], tp)

            def compute(hidden_states: Tensor) -> Any:
                with (
                    running(state.part(index), sequence_parallel=tp.sequence_parallel),
                    override_attrs(weights),
                    delay_wgrad(hidden_states, delayed) as hidden_states,
                ):
                    return forward(hidden_states, *args, **kwargs)

            if recompute and torch.is_grad_enabled():
                # Stopping early could leave an expert's or an adapter's collective in flight.
                return checkpoint(
                    compute,
                    hidden_states,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    early_stop=not (self.ep or self.lora),
                )
            return compute(hidden_states)

        wrap_forward(layer, run_layer)
        return partial_grads

    def _split_between_ends(self) -> None:
        layers, pg = self.spec.layers, self._tp.pg
        wrap_forward(layers[0], partial(_splitting_input, pg))
        wrap_forward(layers[-1], partial(_gathering_output, pg))

    def _sharded_logits(self, batch: Batch) -> Tensor:
        """The rows are laid end to end, so that a shard of the sequence is contiguous."""
        ids, positions = batch.input_ids.view(1, -1), batch.position_ids.view(1, -1)
        # With no mask for attention, transformers would wait for the device to find the documents. For a recurrence it
        # would wait to look for padding, but only in a mask of two dimensions.
        options: dict[str, Any] = {}
        if not self._has_recurrence:
            options["attention_mask"] = torch.ones_like(ids, dtype=torch.bool)
        elif hasattr(self.model.config.get_text_config(), "num_attention_heads"):
            options["attention_mask"] = torch.ones_like(ids[None], dtype=torch.bool)
        if self._routing.balancing:  # transformers' own would pool whatever this rank happens to see
            options["output_router_logits"] = False
        return self._own_forward(input_ids=ids, position_ids=positions, use_cache=False, **options).logits

    def _document_logits(self, number: int, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        with running(current_state().part(number), sequence_parallel=False):
            return logits_of(self._own_forward, input_ids, position_ids)

    def _draw_seed(self) -> int | None:
        """From torch's CPU generator, which checkpoints store."""
        if not (self._is_random and self.model.training):
            return None
        topology = self.topology
        seed = derive_seed(draw_seed(), topology.pp_rank, topology.dp_rank, topology.cp_pg.rank())
        if not topology.all_equal(seed, "tp"):
            raise UserError(
                "tp ranks would drop different elements. Call torch.manual_seed alike on all ranks, and let no rank "
                "draw from torch's CPU generator alone."
            )
        return seed


def _has_dropout(model: Any) -> bool:
    rates = dropout_rates(model.config.get_text_config().to_dict())
    return any(rates) or any(module.p for module in model.modules() if isinstance(module, nn.Dropout))


def _parameters(partial_grads: Iterable[PartialGrad]) -> list[Any]:
    return [each.module._parameters[each.name] for each in partial_grads]


def _with_summed_gradients(partial_grads: list[PartialGrad], tp: TensorParallel) -> Weights:
    by_ranks = defaultdict(list)
    for each, parameter in zip(partial_grads, _parameters(partial_grads), strict=True):
        is_replaced = each.name in vars(each.module)  # by DPO's frozen reference
        if parameter.requires_grad and len(each.ranks) > 1 and not is_replaced:
            by_ranks[each.ranks].append(each)
    return {
        (each.module, each.name): weight
        for ranks, group in by_ranks.items()
        for each, weight in zip(group, sum_gradients(_parameters(group), tp.pg, ranks), strict=True)
    }


def _splitting_input(pg: Any, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(split_sequence(hidden_states, pg, 1), *args, **kwargs)


def _gathering_output(pg: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return with_hidden(output, gather_sequence(hidden_of(output), pg, 1))
