"""Admitting a model to a layout: the probe's findings, cached, and what they mean for the user."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from pydantic import TypeAdapter
from torch import nn
from transformers.activations import ACT2CLS

from ds_tp.config import ParallelismConfig
from ds_tp.config.sections import default_cache_dir
from ds_tp.errors import UserError
from ds_tp.hf.config import is_tested, meta_model
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.own_loss import check_own_loss
from ds_tp.hf.patches import patches
from ds_tp.models.blocks.base import FUSED, REPLICATED, CpTier, Tier, TpTier
from ds_tp.models.measure import active_weights
from ds_tp.models.spec import ModelSpec, ProbeResult, Sharding, pattern_of
from ds_tp.models.stage import refusal_of_zero_3
from ds_tp.outputs import replacing
from ds_tp.probe.census import read_census
from ds_tp.probe.source_code import code_hash
from ds_tp.probe.trial import probe
from ds_tp.tensor_parallel.mappings import splits_sequence

_NO_BEARING = ("_name_or_path", "architectures", "dtype", "use_cache")

Result = TypeVar("Result")


def findings_for(model: Any, layout: ParallelismConfig) -> ProbeResult:
    """The tiers at which the model is exact in this layout. Raises `UserError` if there are none."""
    return tested_findings(model, layout.tp) or cached(probe, ProbeResult, model, layout)


def known_to_pipeline(hf_config: HfConfig) -> bool:
    """Whether the census has trained this type of model with pp. This runs no probe."""
    return read_census()["types"].get(hf_config.model_type, {}).get("pp") == "exact"


def tested_findings(model: Any, tp: int) -> ProbeResult | None:
    """A tested type needs no probe if its modules and code are unchanged. Returns None for any other model."""
    if not (is_tested(model.config) and _has_only_stock_modules(model)) or patches(model):
        return None
    tiers = {name: ladder[0] for name, ladder in ModelSpec.of(model, ProbeResult(), tp).ladders().items()}
    if set(tiers.values()) - {FUSED}:  # as with more tp ranks than heads
        return None
    return ProbeResult(Sharding.EVERYWHERE, tiers, splits_vocabulary=True, prologue=("model.embed_tokens.weight",))


def _has_only_stock_modules(model: Any) -> bool:
    file = type(model.config).__module__.replace(".configuration_", ".modeling_")
    activations = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()}
    common = {nn.Linear, nn.Embedding, nn.ModuleList, *activations}
    others = set(map(type, model.modules())) - common
    return file.startswith("transformers.") and all(kind.__module__ == file for kind in others)


def cached(run: Callable[..., Result], kind: type[Result], model: Any, layout: ParallelismConfig, *more: Any) -> Result:
    """The result of the probe `run(model, layout, *more)`, from the cache if it is there."""
    if (code := code_hash(model)) is None:  # With no source code to hash, an edit would go unnoticed.
        return run(model, layout, *more)
    path, stored = _cache_file(model, layout, code, *more).with_suffix(f".{kind.__name__}.json"), TypeAdapter(kind)
    with suppress(OSError, ValueError):
        return stored.validate_json(path.read_bytes())
    findings = run(model, layout, *more)
    with suppress(OSError), replacing(path) as draft:  # The next run can probe again.
        draft.write_bytes(stored.dump_json(findings))
    return findings


def admit(hf_config: HfConfig, layout: ParallelismConfig, zero_stage: int = 0) -> None:
    """Probe before any rank starts, so that a refusal costs seconds. The ranks then find the result in the cache."""
    if not is_tested(hf_config):
        findings = findings_for(model := meta_model(hf_config), layout)
        if not findings.sharding and zero_stage == 3:
            raise refusal_of_zero_3(model)
        check_own_loss(model, findings.own_loss)  # a command has no `loss_fn`
        check_experts(ModelSpec.of(model, findings, layout.tp), layout)


def check_experts(spec: ModelSpec, layout: ParallelismConfig) -> None:
    """Refuse settings for experts that would have no effect."""
    mixtures = [block for block in spec.all_blocks if block.has_experts]
    if (layout.ep > 1 or layout.moe_layer_recompute) and not spec.dispatched_blocks():
        why = "it runs a document at a time" if not spec.findings.sharding else "they are not exact when dispatched"
        if not any(block.experts for block in mixtures):
            why = "they do not follow transformers' experts interface"
        raise UserError(
            f"The experts of {type(spec.model).__name__} cannot be sharded: {why}. Use --ep 1, without "
            "moe_layer_recompute; tp, cp and dp work, and ZeRO partitions the experts."
        )


def describe_tiers(model: Any, layout: ParallelismConfig) -> tuple[str, list[str]]:
    """List each kind of block with its tier, and what the lower tiers cost. The model must not be sharded yet."""
    spec = ModelSpec.of(model, findings := findings_for(model, layout), layout.tp)
    total, sizes = _size(model), Counter[tuple[str, Tier, bool]]()
    work = Counter[str]()
    for block in spec.all_blocks:
        work[block.class_name] += active_weights(block.module, model.config)
        sizes[block.class_name, block.tier, block.has_matrices] += _size(block.module)
    tiers = [f"{name} {tier}" for name, tier, _ in sizes]
    tiers.append(f"embedding and head {spec.head.tier}")

    rest = _size(spec.layers) - sizes.total()
    if rest > 0.01 * total:
        sizes["The rest of a layer", REPLICATED, True] = rest
    total_work = active_weights(spec.layers, model.config) + _size(model.get_input_embeddings())  # for the head
    costs = []
    for (name, tier, has_matrices), size in sizes.items():
        ranks = layout.tp * (layout.cp if tier.cp is CpTier.BY_DOCUMENT else 1)
        if has_matrices and tier.tp is TpTier.REPLICATED and ranks > 1:
            share = work.get(name, size) / total_work
            costs.append(
                f"{name} is {tier}: every tp rank holds all of it, {size / total:.0%} of the model's parameters, and "
                f"{ranks} ranks do the same work in it. That adds about {(ranks - 1) * share:.0%} to a step's "
                f"matmuls, and each rank keeps {ranks} times its share of the activations there."
            )
    if spec.dispatched_blocks() and layout.ep == 1 and layout.dp and layout.world_size > layout.pp:
        costs.append("ep is 1, so every rank holds all the experts of its layers. parallelism.ep shards them.")
    if spec.head.is_replicated:
        costs.append("The head is replicated: every tp rank holds all of it, and all its logits.")
    if not findings.sharding:
        alike = f" All {layout.cp} cp ranks run every document, so cp saves little but ZeRO's state." * (layout.cp > 1)
        costs.append(f"The model's code cannot take packed or sharded rows, so it runs a document at a time.{alike}")
    elif findings.sharding < Sharding.LAYERS and splits_sequence(layout.tp_mode) and layout.tp > 1:
        costs.append("The model's layers cannot take a shard of the sequence, so they run as in all_reduce mode.")
    if unused := sum(p.numel() for name, p in model.named_parameters() if spec.is_unused(name)):
        costs.append(
            f"{unused:,} parameters that get no gradient from text, such as {findings.unused[0]}, stay frozen."
        )
    return "; ".join(tiers), costs


def _size(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _cache_file(model: Any, layout: ParallelismConfig, code: str, *more: Any) -> Path:
    fields = {name: value for name, value in model.config.to_dict().items() if name not in _NO_BEARING}
    axes = layout.tp, layout.cp > 1, layout.pp > 1, splits_sequence(layout.tp_mode)
    classes = sorted({(pattern_of(name), repr(type(module))) for name, module in model.named_modules()})
    key = fields, axes, classes, torch.__version__, transformers.__version__, code, *more
    digest = hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()
    return Path(default_cache_dir(), "probes", f"{digest[:32]}.json")
