"""Reading which transformers model a checkpoint holds, and which model and tokenizer its training started from."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ds_tp import hub
from ds_tp.checkpoint.manifest import Manifest
from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.hf.classifier import SCORE_WEIGHT, meta_classifier
from ds_tp.hf.config import meta_model, read_generation_settings

_TRAINER_KEYS = {"config", "model", "generation", "tokenizer"}


@dataclass(frozen=True)
class Origin:
    """What an export or generation must know about a checkpoint, besides its tensors."""

    hf_config: Any
    source: str | None  # the hub name or the folder of the model that training started from
    tokenizer: str | None
    has_source_tokenizer: bool  # whether `tokenizer` is the source's
    source_config: dict[str, Any]  # the source's config.json, as it spells its fields; empty if unknown
    overrides: dict[str, Any] | None = None  # None if a custom training loop saved the checkpoint
    generation: dict[str, Any] | None = None  # the source's generation_config.json, as a Trainer recorded it
    tokenizer_stamp: str | None = None
    stop_tokens: tuple[int, ...] = ()  # those that end a turn in the training data; empty if unknown
    is_from_scratch: bool = False  # the source gave only its config
    is_classifier: bool = False

    def meta_model(self) -> Any:
        """The checkpoint's model, with no values."""
        return (meta_classifier if self.is_classifier else meta_model)(self.hf_config)

    @cached_property
    def generation_config(self) -> dict[str, Any] | None:
        if self.overrides is None:
            with suppress(UserError):
                return read_generation_settings(ModelConfig(name_or_path=self.source)) if self.source else None
        return self.generation


def read_origin(directory: Path, manifest: Manifest, model: str | None = None, tokenizer: str | None = None) -> Origin:
    """Read a checkpoint's origin. `model` and `tokenizer` replace the locations that it recorded."""
    if model is not None and not (hub.config_folder(model) / "config.json").is_file():
        raise UserError(f"--model: {model} has no config.json.")
    if manifest.metadata.keys() >= _TRAINER_KEYS:
        origin = _of_trainer(manifest.metadata, model)
    else:
        origin = replace(_of_custom_loop(directory, manifest, model), is_classifier=SCORE_WEIGHT in manifest.shapes)
    if tokenizer is None:
        return origin
    is_from_source = origin.has_source_tokenizer and (origin.overrides is not None or tokenizer == origin.source)
    return replace(origin, tokenizer=tokenizer, has_source_tokenizer=is_from_source, tokenizer_stamp=None)


def stored_config(name: str | None) -> dict[str, Any]:
    """Return the raw fields of a model's config.json, or none if the file is not on this node."""
    if name and (folder := hub.local_folder(name)):
        with suppress(OSError, ValueError):
            return json.loads((folder / "config.json").read_bytes())
    return {}


def fitting_model(origin: Origin, directory: Path, manifest: Manifest) -> Any:
    """Build the checkpoint's transformers model on the meta device, and check that the stored shapes fit it."""
    try:
        model = origin.meta_model()
    except (UserError, ValueError) as error:
        raise UserError(f"{directory} holds a {origin.hf_config.model_type}, which is not a causal model.") from error
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    for name in shapes | manifest.shapes:
        if shapes.get(name) != manifest.shapes.get(name):
            raise UserError(
                f"{directory} does not fit {type(model).__name__} with this config: {name} is "
                f"{manifest.shapes.get(name, 'missing')} there, and {shapes.get(name, 'missing')} in the model."
            )
    return model


def _of_trainer(saved: dict[str, Any], model: str | None) -> Origin:
    section = saved["config"]["model"]
    name = section["name_or_path"]
    is_from_source = name is not None and section["tokenizer"] in (None, name)
    tokenizer = (model or saved["tokenizer"]) if is_from_source else saved["tokenizer"]
    folder = saved.get("source")  # like the tokenizer's name, it holds in any working directory
    source = tokenizer if is_from_source else model or (folder if folder and Path(folder).is_dir() else name)
    return Origin(
        hf_config=_hf_config(saved["model"]),
        source=source,
        tokenizer=tokenizer,
        has_source_tokenizer=is_from_source,
        source_config=saved.get("source_config") or stored_config(source),
        overrides=section["overrides"],
        generation=saved["generation"],
        tokenizer_stamp=saved.get("tokenizer_stamp"),
        stop_tokens=tuple(saved.get("stop_tokens", ())),
        is_from_scratch=section["init"] == "random",
    )


def _of_custom_loop(directory: Path, manifest: Manifest, model: str | None) -> Origin:
    source = model or (manifest.hf_config or {}).get("_name_or_path") or None
    source_config = stored_config(source)
    if not (fields := manifest.hf_config or source_config):
        raise UserError(
            f"{directory} does not say which model it holds. If that is a transformers model, "
            "give --model its hub name, or a folder with its config.json."
        )
    return Origin(_hf_config(fields), source, source, source is not None, source_config)


def _hf_config(fields: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if (model_type := fields.get("model_type")) not in CONFIG_MAPPING:
        raise UserError(f"transformers has no model type {model_type!r}. Give --plugin the module that registers it.")
    try:
        return CONFIG_MAPPING[model_type].from_dict(deepcopy(fields))
    except Exception as error:  # transformers' validators raise many kinds
        raise UserError(f"The model's config is not a valid {model_type} config: {error}") from error
