"""A model as the planner sees it: its tiers, its kinds of layers, and a trace for each way to split it over tp."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn

from ds_tp.config import Config, ParallelismConfig, TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model, read_hf_config
from ds_tp.hf.config_checks import check_length
from ds_tp.models.lora.peft_model import unwrap
from ds_tp.models.measure import shape_of
from ds_tp.models.packing import expected_packings
from ds_tp.models.spec import ModelSpec, ProbeResult, Sharding, find_layers
from ds_tp.models.trainable import select_trained
from ds_tp.planner.parts import Trace
from ds_tp.planner.tracing import Subject, active_share, trace, untraceable
from ds_tp.probe.admission import check_experts, findings_for
from ds_tp.probe.trial import undisturbed
from ds_tp.sharding.shape import check_fit
from ds_tp.sharding.splits import aligned_split, split_heads

# The hardest layout that the probe tells apart. What is exact in it is taken to be exact in the others.
_PROBED: dict[str, Any] = {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}
_SHORT_TRACE = 64
_TRACED_SETTINGS = {"tp_linear_async_communication", "tp_recompute_allgather", "moe_layer_recompute"}


class TracedModel:
    """A model on the meta device, traced on demand. Raises `UserError` for a model that no layout can train.

    Attributes:
        kinds: for each layer, its index in a trace's `layers`.
        runs_by_document: every cp rank runs all of the model on every document.
        shares_experts: ep may be above 1.
        no_pipeline: why the probe refuses pp, if it does.
    """

    def __init__(self, config: Config) -> None:
        hf_config = read_hf_config(config.model)
        self.shape, self._parallelism = shape_of(hf_config), config.parallelism
        check_length(config.data.seq_len, hf_config, self.shape)
        model = meta_model(hf_config)
        findings, self.no_pipeline = _probe(model)
        self.runs_by_document = findings.sharding is Sharding.NONE
        spec = ModelSpec.of(model, findings, 1)
        self.shares_experts = bool(spec.dispatched_blocks())
        kept = ParallelismConfig(moe_layer_recompute=config.parallelism.moe_layer_recompute)  # in every layout
        check_fit(self.shape, kept)
        check_experts(spec, kept)

        adapted = select_trained(model, config.model)
        adapters = unwrap(adapted)[1] if config.model.has_lora else {}
        layers = find_layers(model)
        keys = list(self._kinds_of(model, layers))
        distinct = list(dict.fromkeys(keys))
        self.kinds = [distinct.index(key) for key in keys]
        examples = [keys.index(key) for key in distinct]
        share = active_share(layers, self.shape)
        # A layer's code may depend on its index, so the first ones stay. Two show what layers share.
        del layers[max([1, *examples]) + 1 :]
        adapters = {name: adapters[name] for name, _ in model.named_parameters() if name in adapters}
        for module in (model, *adapters.values()):
            module.to(torch.float32 if config.precision == "fp32" else torch.bfloat16).train()
        packed = {name: each.bytes_per_value for name, each in expected_packings(config.model, hf_config).items()}
        self._subject = Subject(model, self.shape, findings, examples, share, adapters, packed)
        self._seq_len = config.data.seq_len
        self._traced, self.ranks = cache(self._trace), cache(self._ranks)

    def trace(self, tp: int, mode: TensorParallelLinearMode, rank: int | None = None) -> Trace:
        """Trace one tp rank. By default it is the busiest, since the others wait for it at every collective."""
        return self._traced(tp, mode, next(iter(self.ranks(tp))) if rank is None else rank)

    def notes(self, tp: int, mode: TensorParallelLinearMode) -> Iterator[str]:
        """Notes on how the model runs at this tp, and on what the estimates leave out."""
        model, findings = self._subject.model, self._subject.findings
        spec = ModelSpec.of(model, findings, max(tp, 2))
        tiers = dict.fromkeys(f"{block.class_name} {block.tier}" for block in spec.all_blocks if block.has_matrices)
        yield f"At tp {max(tp, 2)}: {'; '.join([*tiers, f'embedding and head {spec.head.tier}'])}."
        if self.runs_by_document:
            yield "The model runs one document at a time, so every cp rank does all the work, and ZeRO-3 is left out."
        if self.shares_experts:
            yield "The experts' loads are taken to be even."
        if self.no_pipeline:
            yield f"Layouts with pp are left out. {self.no_pipeline}"
        rough = "were estimated from the weights alone, and the activations may be several times larger."
        names = sorted({type(block).__name__ for block in untraceable(spec)})
        if failure := self.trace(tp, mode).failure:
            yield f"The model does not run on meta tensors ({failure}). Its work, traffic and activations {rough}"
        elif names:
            yield f"{' and '.join(names)} cannot be traced. The work and activations there {rough}"

    def _trace(self, tp: int, mode: TensorParallelLinearMode, rank: int) -> Trace:
        settings = self._parallelism.model_dump(include=_TRACED_SETTINGS)
        layout = ParallelismConfig(tp=tp, tp_mode=mode, **settings)
        # A model's original attention may hold every score, which is not in proportion to the tokens.
        findings = self._subject.findings
        has_original_attention = self.runs_by_document or findings.has_blocks_by_document
        length = self._seq_len if has_original_attention else min(self._seq_len, _SHORT_TRACE)
        subject = copy.deepcopy(self._subject)
        with undisturbed():
            return trace(subject, layout, rank, length + -length % tp)

    def _ranks(self, tp: int) -> dict[int, float]:
        """One tp rank for each distinct shard size, largest first, with the fraction of ranks that have that size."""
        shape = self.shape
        columns = [list(map(len, aligned_split(size, tp))) for size in (shape.mlp, shape.vocab)]
        if tp <= shape.heads:
            heads = split_heads(shape.heads, shape.kv_heads, tp)
            holders = Counter(local.kv for local in heads)
            columns = [[len(local.query) for local in heads], *columns, [holders[local.kv] for local in heads]]
        sizes = list(zip(*columns, strict=True))
        return {sizes.index(local): count / tp for local, count in sorted(Counter(sizes).items(), reverse=True)}

    def _kinds_of(self, model: Any, layers: nn.ModuleList) -> Iterator[Hashable]:
        types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
        lists = [values for values in (types, self.shape.windows) if len(values) == len(layers)]
        for index, layer in enumerate(layers):
            sizes = tuple(
                (name, parameter.shape, parameter.requires_grad) for name, parameter in layer.named_parameters()
            )
            yield sizes, tuple(map(type, layer.modules())), *(values[index] for values in lists)


def _probe(model: Any) -> tuple[ProbeResult, str | None]:
    try:
        return findings_for(model, ParallelismConfig(**_PROBED, pp=2)), None
    except UserError as error:
        return findings_for(model, ParallelismConfig(**_PROBED)), str(error)
