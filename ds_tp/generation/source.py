"""The model to generate from, and its limits. It may be a hub name, a folder, a run or a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.provenance import Origin, fitting_model, read_origin
from ds_tp.checkpoint.reading import find_weights, stored_tensors
from ds_tp.checkpoint.rotation import list_checkpoints
from ds_tp.comm.control import on_first_rank
from ds_tp.comm.topology import Topology
from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.export.lora import merged_model
from ds_tp.export.special_tokens import EOS, id_list, token_id
from ds_tp.hf.config import check_hf_config, import_plugins, meta_model, read_generation_settings, read_hf_config
from ds_tp.hf.empty import cast_buffers, load_buffers, parameter_dtypes
from ds_tp.hf.fields import HfConfig
from ds_tp.models.inference import InferenceModel
from ds_tp.models.lora.peft_model import CONFIG_FILE
from ds_tp.models.recurrence import avoid_unusable_kernels
from ds_tp.models.weights import empty_model, initial_weights
from ds_tp.probe.generation import inference_form
from ds_tp.sharding.shape import ModelShape
from ds_tp.sharding.source import TensorSource, read_into


class Source(NamedTuple):
    hf_config: HfConfig
    weights: TensorSource
    eos_ids: list[int]  # a model's own; a checkpoint's depend on its `origin` and its tokenizer
    origin: Origin | None = None

    def load(self, topology: Topology, dtype: torch.dtype) -> InferenceModel:
        """Build the model and read this rank's shards of it."""
        from ds_tp.engine.allocate import allocate  # imports DeepSpeed, which only the ranks need

        model, pg = empty_model(self.hf_config), topology.tp_pg
        avoid_unusable_kernels(model, topology.device)
        sharded = InferenceModel(
            model, on_first_rank("Probing the model", lambda: inference_form(model, pg.size())), pg
        )
        allocate(parameter_dtypes(model, dtype), topology.device)
        for name, parameter in model.named_parameters():
            read_into(parameter, name, self.weights)
        load_buffers(model, self.weights)
        cast_buffers(model, dtype)
        model.to(topology.device)  # moves the rotary tables
        return sharded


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


def check_model(hf_config: HfConfig, tp: int, batch_size: int, say: Callable[[str], None]) -> None:
    """Run the probe and report the model's limits. The ranks then find the probe's result in the cache."""
    form = inference_form(meta_model(hf_config), tp)
    if tp > 1 and not form.findings.tiers:
        say("No block of this model can be split for generation, so every rank holds all of its layers.")
    if not form.use_cache:
        say("This model's cache does not work here, so each new token runs the whole text again.")
    if batch_size > 1 and not form.takes_padding:
        say("A batch would change this model's answers, so the prompts run one at a time.")
