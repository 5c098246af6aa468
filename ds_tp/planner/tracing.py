"""One tp rank's pass through a model's real layers, on meta tensors.

Code that cannot run on meta tensors is estimated from the weights that it holds.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_tp.comm.meter import in_autograd
from ds_tp.comm.simulated import SimulatedTopology
from ds_tp.config import ParallelismConfig
from ds_tp.hf.moe import is_expert_stack
from ds_tp.models.blocks.mlp import MLP
from ds_tp.models.lora.adapter import Adapter, attach
from ds_tp.models.objective import LazyLogits
from ds_tp.models.patching import wrap_forward
from ds_tp.models.spec import ModelSpec, ProbeResult, find_layers
from ds_tp.models.stage import Stage
from ds_tp.planner.parts import AttentionCall, Cost, Exchange, Fetch, Part, Trace, Weight
from ds_tp.planner.recorder import Account, Recorder, RecordingGroup
from ds_tp.probe.shrink import brief
from ds_tp.sharding.shape import Chunk, ModelShape


class Subject(NamedTuple):
    model: Any  # on the meta device, with its first layers only
    shape: ModelShape
    findings: ProbeResult
    examples: list[int]  # a layer of each kind
    active_share: float  # of the experts
    adapters: dict[str, Adapter]
    packed: dict[str, float]  # the bytes for each value of the weights that stay quantised if they are frozen


def trace(subject: Subject, layout: ParallelismConfig, rank: int, tokens: int) -> Trace:
    """Trace one rank. This shards the subject's model in place, so it cannot be traced again."""
    return _Tracer(subject, layout, rank, tokens).trace()


class _Tracer:
    def __init__(self, subject: Subject, layout: ParallelismConfig, rank: int, tokens: int) -> None:
        self._subject, self._layout, self._tokens = subject, layout, tokens
        self._layers = find_layers(subject.model)
        self._dtype = subject.model.get_input_embeddings().weight.dtype
        self._embedding, self._head, self._parts = Part(), Part(), [Part() for _ in self._layers]
        self._called: list[nn.Module] = []
        group = RecordingGroup(range(layout.tp), rank)
        self._recorder = group.recorder = Recorder(tokens, self._embedding)
        topology = SimulatedTopology(group, device=torch.device("meta"))
        self._stage = self._sharded_stage(topology, subject.findings)
        self._experts = {each for block in self._stage.spec.dispatched_blocks() for each in block.experts.parameters()}
        self._weights = {each: self._weight(name, each) for name, each in subject.model.named_parameters()}

    def trace(self) -> Trace:
        stage, (model, shape, _, examples, *_) = self._stage, self._subject
        is_sharded = stage.spec.shards_sequence_in_layers(self._layout)
        hidden_bytes = shape.hidden * self._dtype.itemsize / (self._layout.tp if is_sharded else 1)
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, _: self._called.append(module))
        try:
            shared, failure = self._recorder.run(self._loss), None
        except Exception as error:  # the model's own code may raise anything
            shared, failure = 0, brief(error)
            self._estimate_all(stage.spec)
        self._count_parameters()
        layers, vocab = [self._parts[index] for index in examples], len(stage.head.vocabulary.span) or shape.vocab
        tied = Weight(0, 0, is_trained=False) if stage.tied_weight is None else self._weights[stage.tied_weight]
        return Trace(self._tokens, self._embedding, layers, self._head, vocab, hidden_bytes, tied, shared, failure)

    def _sharded_stage(self, topology: Any, findings: ProbeResult) -> Stage:
        """Shard the model. Our wrappers go on first, so that they see the inputs of the model's original code."""
        spec = ModelSpec.of(self._subject.model, findings, self._layout.tp, topology.tp_pg.rank())
        attach(spec.model, self._subject.adapters)
        for module in untraceable(spec):
            wrap_forward(module, partial(self._estimated, module))
        for block in (block for block in spec.all_blocks if block.runs_by_document):
            wrap_forward(block.module, self._on_all_tokens)
        self._charge_layers()
        stage = Stage(spec, topology, self._layout, [Chunk(range(len(spec.layers)))])
        for block in spec.dispatched_blocks():
            block.experts.register_forward_pre_hook(self._charge_dispatch, with_kwargs=True)
        for block in (block for blocks in spec.blocks for block in blocks if isinstance(block, MLP)):
            if not block.is_replicated:
                wrap_forward(block.module, self._in_mlp)
        return stage

    def _weight(self, name: str, parameter: nn.Parameter) -> Weight:
        is_expert = parameter in self._experts
        if name in self._subject.packed and not parameter.requires_grad:
            nbytes = math.ceil(parameter.numel() * self._subject.packed[name])
            return Weight(nbytes, 1, False, is_expert, decoded_bytes=parameter.nbytes)
        return Weight(parameter.numel(), parameter.itemsize, parameter.requires_grad, is_expert)

    def _charge_dispatch(self, experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden_states, choices, _ = *args, *kwargs.values()
        if not in_autograd():
            part = self._recorder.account.part
            part.dispatched += hidden_states.nbytes * choices.shape[1] / self._tokens
            up = experts.gate_up_proj if hasattr(experts, "gate_up_proj") else experts.up_proj
            part.dispatched_inner += up[0].nbytes / hidden_states.shape[1] * choices.numel() / self._tokens
            part.top_k = choices.shape[1]
            one_expert = sum(weight[0].numel() for weight in experts.parameters(recurse=False))
            part.dispatched_flops += 2 * one_expert * choices.numel() / self._tokens
            part.counted_experts += len(experts.down_proj)

    def _charge_layers(self) -> None:
        for layer, part in zip(self._layers, self._parts, strict=True):
            wrap_forward(layer, partial(self._charged, _account(part), _account(self._head)))

    def _charged(self, account: Account, after: Account, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._recorder.open(account)
        output = forward(*args, **kwargs)
        self._recorder.open(after)
        return output

    def _on_all_tokens(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self._recorder.account
        layer.part.cp_gathered += hidden_states.nbytes / self._tokens
        return self._charged(Account(layer.part, layer.part.all_tokens), layer, forward, hidden_states, *args, **kwargs)

    def _in_mlp(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = self._recorder.account
        return self._charged(Account(layer.part, layer.part.mlp), layer, forward, *args, **kwargs)

    def _estimated(self, block: nn.Module, _forward: object, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        add_estimate(self._recorder.account.work, block, self._subject.active_share)
        return hidden_states.clone()

    def _loss(self) -> Tensor:
        batch = self._stage.collate({"input_ids": torch.zeros(1, self._tokens, dtype=torch.long)})
        logits = self._stage.run(batch, None, self._stage.chunks[0])
        assert isinstance(logits, LazyLogits)
        return logits.local_loss_sum() + logits.weighted_balancing()

    def _estimate_all(self, spec: ModelSpec) -> None:
        """Estimate everything from the weights, after a failed pass.

        A split block is assumed to sum the hidden states once in each direction.
        """
        shape, share = self._subject.shape, self._subject.active_share
        self._embedding, self._head, self._parts = Part(), Part(), [Part() for _ in self._layers]
        self._called, full_bytes = list(spec.layers.modules()), shape.hidden * self._dtype.itemsize
        self._head.local_tokens.flops = 6 * shape.hidden * (len(self._stage.head.vocabulary.span) or shape.vocab)
        for layer, blocks, part in zip(spec.layers, spec.blocks, self._parts, strict=True):
            for block in blocks:
                if block.sums_over_tp:
                    part.exchanges += [Exchange(back, all_reduces=1, all_reduced=full_bytes) for back in (False, True)]
                if block.runs_by_document:
                    add_estimate(part.all_tokens, block.module, share)
                    part.cp_gathered += full_bytes
                if shape.heads and spec.findings.sharding and (heads := block.local_heads(shape.heads, shape.kv_heads)):
                    part.attention.append(AttentionCall(*heads, shape.head_dim, None, 0))
            add_estimate(part.local_tokens, layer, share)
            part.local_tokens.flops -= part.all_tokens.flops
            part.local_tokens.saved -= part.all_tokens.saved

    def _count_parameters(self) -> None:
        model, shape, *_ = self._subject
        users = Counter(parameter for layer in self._layers for parameter in layer.parameters())
        owners: dict[nn.Parameter, Part] = {}
        for layer, part in zip(self._layers, self._parts, strict=True):
            owners |= {each: part if users[each] == 1 else self._embedding for each in layer.parameters()}
            part.fetches = self._fetches(layer, {each for each in layer.parameters() if users[each] == 1})
        for name, parameter in model.named_parameters():
            is_early = parameter is model.get_input_embeddings().weight or self._stage.spec.is_early(name)
            part = owners.get(parameter) or (self._embedding if is_early else self._head)
            part.norms += parameter.shape == (shape.hidden,) and name.endswith("weight")
            part.weights.append(self._weights[parameter])
            if ranks := self._recorder.summed.get(parameter):
                part.summed[ranks] += parameter.numel()

    def _fetches(self, layer: nn.Module, parameters: set[nn.Parameter]) -> list[Fetch]:
        readers, inside = self._stage.weight_readers(), set(layer.modules())
        fetches, left = [Fetch()], set(parameters)
        for module in (module for module in self._called if module in inside):
            requested = {*module.parameters(recurse=False), *readers.get(module, ())}
            if requested & left:
                fetches.append(Fetch([self._weights[each] for each in requested & left]))
            fetches[-1].requested += sum(self._weights[each].elements for each in requested - self._experts)
            left -= requested
        uncalled = [self._weights[each] for each in left]  # in a block that was estimated
        return [*fetches, Fetch(uncalled, sum(weight.elements for weight in uncalled))]


def _account(part: Part) -> Account:
    return Account(part, part.local_tokens)


def untraceable(spec: ModelSpec) -> Iterator[nn.Module]:
    """Find what cannot be traced: replicated experts, whose shapes depend on the data, and unknown recurrences."""
    traceable = {block.experts for block in spec.dispatched_blocks()}
    if spec.findings.sharding:
        traceable |= {block.module for block in spec.all_blocks if block.is_recurrent and not block.runs_by_document}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in (child for child in module.children() if child not in traceable):
            is_recurrent = any(isinstance(inner, nn.Conv1d) for inner in child.children())
            if is_recurrent or any(is_expert_stack(child, weight) for weight in child.parameters(recurse=False)):
                yield child
            else:
                yield from within(child)

    return within(spec.layers)


def active_share(layers: nn.Module, shape: ModelShape) -> float:
    """The fraction of a layer's experts that one token passes through."""
    sizes = [(weight.numel(), is_stack) for weight, is_stack in _matrices(layers)]
    stacked, dense = (sum(size for size, is_stack in sizes if is_stack == wanted) for wanted in (True, False))
    return min(1, (shape.layers * shape.layer_weights - dense) / stacked) if stacked else 1


def add_estimate(work: Cost, module: nn.Module, share: float) -> None:
    """Charge each matrix with one matmul forward and two backward, and with saving its input and its output."""
    for weight, is_stack in _matrices(module):
        matrices = share * len(weight) if is_stack else 1
        rows, elements = weight.shape[is_stack], weight.shape[is_stack:].numel()
        saved = matrices * (rows + elements // rows) * weight.element_size()
        work.flops += 6 * matrices * elements
        work.saved, work.largest_saved = work.saved + saved, max(work.largest_saved, saved)


def _matrices(root: nn.Module) -> Iterator[tuple[nn.Parameter, bool]]:
    for module in root.modules():
        weights = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
        yield from (
            (weight, is_expert_stack(module, weight)) for weight in weights if weight.ndim > 1 and weight.numel()
        )
