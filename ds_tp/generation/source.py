"""The model to generate from, and its limits. It may be a hub name, a folder, a run or a checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.provenance import Origin, fitting_model, read_origin
from ds_tp.checkpoint.reading import find_weights, stored_tensors
from ds_tp.checkpoint.rotation import list_checkpoints
from ds_tp.comm.control import on_first_rank
from ds_tp.comm.topology import Topology
from ds_tp.config import ModelConfig, ParallelismConfig, TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.export.lora import merged_model
from ds_tp.export.special_tokens import EOS, id_list, token_id
from ds_tp.hf.config import check_hf_config, import_plugins, meta_model, read_generation_settings, read_hf_config
from ds_tp.hf.empty import cast_buffers, load_buffers, parameter_dtypes
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.models.lora.adapter import Adapter, attach
from ds_tp.models.lora.peft_model import CONFIG_FILE
from ds_tp.models.lora.record import Target
from ds_tp.models.lora.sources import MergedWeights
from ds_tp.models.packing import pack_weights
from ds_tp.models.recurrence import avoid_unusable_kernels
from ds_tp.models.spec import ModelSpec
from ds_tp.models.stage import Stage
from ds_tp.models.weights import empty_model, initial_weights
from ds_tp.probe.generation import findings_for_generation
from ds_tp.sharding.shape import Chunk, ModelShape
from ds_tp.sharding.source import TensorSource, read_into
from ds_tp.tensor_parallel.mappings import splits_sequence


class Source(NamedTuple):
    hf_config: HfConfig
    weights: TensorSource
    eos_ids: list[int]  # a model's own; a checkpoint's depend on its `origin` and its tokenizer
    origin: Origin | None = None

    def load(self, topology: Topology, dtype: torch.dtype, tp_mode: str = "all_reduce") -> Stage:
        """Build the model and read this rank's shards of it. Quantised weights stay packed."""
        from ds_tp.engine.allocate import allocate  # imports DeepSpeed, which only the ranks need

        model, device = empty_model(self.hf_config).requires_grad_(False), topology.device
        weights, targets = (
            self.weights.except_packed() if isinstance(self.weights, MergedWeights) else (self.weights, {})
        )
        stage = shard_for_generation(model, topology, tp_mode, targets)
        allocate(pack_weights(model, packings_of(weights), parameter_dtypes(model, dtype), device), device)
        for name, parameter in model.named_parameters():
            read_into(parameter, name, weights)
        load_buffers(model, weights)
        cast_buffers(model, dtype)
        model.to(device)  # moves the rotary tables
        return stage


def shard_for_generation(model: Any, topology: Topology, tp_mode: str, targets: Mapping[str, Target]) -> Stage:
    """Shard a model that will not train over tp, and its experts too if tp divides their number.

    Each of the `targets` gets an adapter on the meta device.
    """
    avoid_unusable_kernels(model, topology.device)
    model.generation_config = GenerationConfig()  # only the command's flags decide
    if getattr(text := model.config.get_text_config(decoder=True), "output_router_logits", False):
        text.output_router_logits = False
    layout = _layout(topology.tensor_parallel_size, tp_mode)
    findings, form = on_first_rank("Probing the model", lambda: findings_for_generation(model, layout))
    spec = ModelSpec.of(model, findings, layout.tp, topology.tp_rank)
    if not any(len(block.experts.down_proj) % layout.tp for block in spec.dispatched_blocks()):
        layout = layout.model_copy(update={"ep": layout.tp})
    attach(model, {name: _empty_adapter(target) for name, target in targets.items()})
    stage = Stage(spec, topology, layout, [Chunk(range(len(spec.layers)))])
    stage.generation_form = lambda: form
    return stage


def _empty_adapter(target: Target) -> Adapter:
    return Adapter(target, *(torch.empty(target.factor_shape(factor), device="meta") for factor in "AB"))


def _layout(tp: int, tp_mode: str) -> ParallelismConfig:
    return ParallelismConfig(tp=tp, tp_mode=TensorParallelLinearMode(tp_mode))


def locate(name: str, say: Callable[[str], None]) -> str:
    """Resolve a run to its newest complete checkpoint, so that all ranks read the same one while the run saves on."""
    if (Path(name).expanduser() / CONFIG_FILE).is_file():
        raise UserError(f"{name} is a peft adapter. Name the run that trained it, or an export made with --merge.")
    if not _is_trained(path := Path(name).expanduser()):
        return str(path) if path.is_dir() else name
    found = find_weights(path)
    for warning in found.warnings:
        say(warning)
    return str(found.directory)


def open_source(
    location: str, plugins: list[str], base: str | None = None, tokenizer: str | None = None, *, check: bool = True
) -> Source:
    """Open the model at a location from `locate`. `base` and `tokenizer` replace those that a checkpoint names.

    A LoRA adapter is merged. `check` compares its base model with the one that it was trained on.
    """
    import_plugins(plugins)  # the caller's, never those that a checkpoint names: reading one runs no code
    if _is_trained(path := Path(location)):
        manifest = read_manifest(path)
        origin = read_origin(path, manifest, base, tokenizer)
        if origin.is_classifier:
            raise UserError(f"{location} holds a sequence classifier, which cannot generate. Export it to use it.")
        check_hf_config(origin.hf_config)
        if manifest.lora:
            origin, weights = merged_model(path, manifest, manifest.lora, origin, check=check)
            return Source(origin.hf_config, weights, [], origin)
        if origin.overrides is None:  # a custom loop's model may have been anything
            fitting_model(origin, path, manifest)
        return Source(origin.hf_config, stored_tensors(path, manifest), [], origin)
    if base is not None:
        raise UserError(f"--model is for a run or a checkpoint, and {location} is a model.")
    model = ModelConfig(name_or_path=location)
    hf_config = read_hf_config(model)
    eos_ids = id_list((read_generation_settings(model) or {}).get(EOS)) or id_list(token_id(hf_config, EOS))
    return Source(hf_config, initial_weights(model, hf_config, seed=0), eos_ids)


def _is_trained(path: Path) -> bool:
    return path.is_dir() and (bool(list_checkpoints(path)) or not (path / "config.json").exists())


def check_text_length(hf_config: HfConfig, shape: ModelShape, longest: int, say: Callable[[str], None]) -> None:
    # The last new token is never fed back, so it needs no position.
    if shape.positions and longest - 1 > shape.positions:
        raise UserError(
            f"A text may reach {longest} tokens, but the model has only {shape.positions} positions. "
            "Lower --max-new-tokens, or shorten the longest prompt."
        )
    limit = getattr(hf_config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and 0 < limit < longest:
        say(f"A text may reach {longest} tokens, beyond the model's max_position_embeddings of {limit}.")


def check_model(hf_config: HfConfig, tp: int, tp_mode: str, batch_size: int, say: Callable[[str], None]) -> None:
    """Run the probe and report the model's limits. The ranks then find the probe's result in the cache."""
    findings, form = findings_for_generation(meta_model(hf_config), layout := _layout(tp, tp_mode))
    if form.problem:
        raise UserError(form.problem)
    if tp > 1 and splits_sequence(layout.tp_mode) and not form.shards_prompt:
        say("This model's layers cannot take a shard of the prompt, so they run as in all_reduce mode.")
    if tp > 1 and not findings.tiers:
        say("No block of this model can be split for generation, so every rank holds all of its layers.")
    if not form.use_cache:
        say("This model's cache does not work here, so each new token runs the whole text again.")
    if batch_size > 1 and not form.takes_padding:
        say("A batch would change this model's answers, so the prompts run one at a time.")
