"""Making a peft model from a run's `model` section."""

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.models.lora.peft_model import STORED_ENDS, describe, import_peft, stored_options
from ds_tp.models.lora.record import PEFT_PREFIX
from ds_tp.models.lora.sources import adapter_files
from ds_tp.models.lora.text_names import renamed_key, renamed_options, text_names


def with_peft(model: Any, settings: ModelConfig, *, dropout: bool = True) -> Any:
    """Wrap `model` in a `PeftModel`. Its adapters are on the model's device, and get their values later."""
    changes = {} if dropout else {"lora_dropout": 0.0}
    if settings.lora is None:
        return _with_stored_adapter(model, Path(str(settings.adapter)), changes)
    adapted = _adapted(model, settings.lora.model_dump() | changes, "model.lora")
    _check_all_found(adapted, settings.lora.model_dump())
    return adapted


def _with_stored_adapter(model: Any, folder: Path, changes: dict[str, Any]) -> Any:
    options = stored_options(folder) | changes
    keys: Collection[str | None] = (files := adapter_files(folder)).shapes
    if (names := text_names(model)) and names.are_used_by(files.shapes):
        options = renamed_options(describe(_adapted(names.text_model, options, "model.adapter")), [names.to_full])
        keys = {renamed_key(key, names.to_full) for key in files.shapes}
    # peft may store the embedding and the head though they do not train, and loads them over the base model's.
    # As frozen modules_to_save, they go into checkpoints and exports.
    if frozen := _stored_ends(model, keys, options):
        options |= {"modules_to_save": [*(options.get("modules_to_save") or ()), *frozen], "ensure_weight_tying": False}
        if isinstance(tokens := options.get("trainable_token_indices"), list | dict):
            options["trainable_token_indices"] = _by_short_name(model, tokens, folder)
    adapted = _adapted(model, options, "model.adapter")
    for path in frozen:
        for name, parameter in model.get_submodule(path).named_parameters():
            parameter.requires_grad_("trainable_tokens_delta" in name)
    vars(adapted)[STORED_ENDS] = frozen
    return adapted


def _stored_ends(model: Any, keys: Collection[str | None], options: Mapping[str, Any]) -> list[str]:
    """The paths of the embedding and the head, if the adapter's file sets them and its config does not train them."""
    ends, saved = (model.get_input_embeddings(), model.get_output_embeddings()), options.get("modules_to_save") or ()
    paths = [path for path, module in model.named_modules() if module in ends and not path.endswith(tuple(saved))]
    if model.all_tied_weights_keys and options.get("ensure_weight_tying") and len(paths) < len(ends):
        return []  # the one that is listed trains both
    plain_keys = {key.replace(".token_adapter.base_layer", "") for key in keys if key}
    stored = [path for path in paths if f"{PEFT_PREFIX}{path}.weight" in plain_keys]
    return paths if stored and model.all_tied_weights_keys else stored


def _by_short_name(model: Any, tokens: list[int] | dict[str, list[int]], folder: Path) -> dict[str, list[int]]:
    """Key the tokens by short names. peft trains rows of a saved module only if two options spell it differently."""
    if model.all_tied_weights_keys:
        raise UserError(
            f"model.adapter: {folder} replaces a tied embedding and also trains rows of it, which ds_tp cannot load. "
            "Merge it with peft, and train a new adapter on the result."
        )
    embedding = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
    by_path = tokens if isinstance(tokens, dict) else {embedding: tokens}
    return {path.rpartition(".")[2]: ids for path, ids in by_path.items()}


def _adapted(model: Any, options: dict[str, Any], key: str) -> Any:
    peft = import_peft()
    try:
        with torch.device(model.device), warnings.catch_warnings(action="ignore"):
            return peft.get_peft_model(model, peft.LoraConfig(**options | {"task_type": "CAUSAL_LM"}))
    except Exception as error:  # a bad regular expression too
        hint = " Experts and routers take no dropout." * ("lora_dropout != 0" in str(error))
        raise UserError(f"{key}: peft cannot adapt {type(model).__name__}: {error}{hint}") from error


def _check_all_found(adapted: Any, given: Mapping[str, Any]) -> None:
    """Refuse a listed module that the model lacks. peft is satisfied if any one name of a list matches."""
    names: list[str] = [name for name, module in adapted.named_modules() if _is_wrapper(module)]
    for key in ("target_modules", "modules_to_save"):
        kept = getattr(adapted.active_peft_config, key) or ()
        for name in () if isinstance(given[key], str) else given[key]:
            if name in kept and not any(found.endswith(f".{name}") for found in names):
                raise UserError(f"model.lora.{key}: the model has no module {name!r}.")


def _is_wrapper(module: nn.Module) -> bool:
    return hasattr(module, "base_layer") or hasattr(module, "original_module")
