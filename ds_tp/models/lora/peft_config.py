"""peft's options: reading those of a stored adapter, and refusing those that we do not honour."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_tp.errors import UserError

CONFIG_FILE = "adapter_config.json"
# Their whole effect shows in the layers that peft builds.
_HONOURED = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
_HONOURED |= {"target_modules", "target_parameters", "exclude_modules", "modules_to_save"}
_HONOURED |= {"layers_to_transform", "layers_pattern", "ensure_weight_tying", "trainable_token_indices"}
_INERT = {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"}
_INERT |= {"megatron_core", "qalora_group_size", "eva_config"}
# The other initialisations change the base model.
_CHOICES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise UserError("LoRA needs peft. In a clone of ds_tp, run: pip install '.[lora]'") from error
    return peft


def check_options(options: Mapping[str, Any], origin: str) -> None:
    unknown = {name: value for name, value in options.items() if value and name not in _HONOURED | _INERT}
    if refused := [f"{name}={value!r}" for name, value in unknown.items() if value not in _CHOICES.get(name, ())]:
        raise UserError(f"{origin} has {', '.join(refused)}, which ds_tp does not honour. Only plain LoRA trains.")


def stored_options(folder: Path) -> dict[str, Any]:
    """Those that decide which layers peft builds."""
    try:
        options = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.adapter: {folder / CONFIG_FILE} cannot be read: {error}") from error
    options.pop("task_type", None)  # it only chooses the class of peft's outermost wrapper
    check_options(options, f"model.adapter: {folder / CONFIG_FILE}")
    return {name: value for name, value in options.items() if name in _HONOURED}
