"""Applying `model.overrides` to the fields of a transformers config."""

import dataclasses
from collections.abc import Mapping
from copy import deepcopy
from types import NoneType, UnionType
from typing import Any, get_args

from ds_tp.config.suggestions import misspelt
from ds_tp.errors import UserError
from ds_tp.hf.merging import ROPE, ROPE_SPELLINGS, merged, with_rope
from ds_tp.hf.tested_types import TESTED_TYPES

_OF_ANY_MODEL = frozenset({"model_type", "is_causal", "is_encoder_decoder", "quantization_config"})


def declared_fields(config_class: Any) -> set[str]:
    """The fields that a config class adds to those of every config."""
    from transformers import PreTrainedConfig

    own, common = ({field.name for field in dataclasses.fields(kind)} for kind in (config_class, PreTrainedConfig))
    return own - common


def overridable_fields(config_class: Any) -> set[str]:
    names = declared_fields(config_class) | _OF_ANY_MODEL
    names |= {name for pair in config_class.attribute_map.items() for name in pair}
    if ROPE in names:
        names |= {*ROPE_SPELLINGS, "head_dim"}  # rotary tables read head_dim, declared or not
    if coverage := TESTED_TYPES.get(config_class.model_type):
        names |= {*coverage.fields, *coverage.fixed}
    return names


def derived_fields(config_class: Any) -> set[str]:
    """Those that a config works out itself, such as qk_head_dim. It saves them, and then reads them like any other."""
    from transformers import PreTrainedConfig

    try:
        names = config_class().to_dict().keys() - PreTrainedConfig().to_dict().keys()
    except Exception:  # its defaults may make no config; transformers' validators raise many kinds
        return set()
    return names - overridable_fields(config_class)


def block_class(config_class: Any, name: str, block: Mapping[str, Any]) -> Any:
    """The config class of a nested block, such as text_config. None if its type is unknown."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    spec = config_class.sub_configs_defaults[name]
    if issubclass(spec.config_class, PreTrainedConfig):
        return spec.config_class
    model_type = block.get("model_type", spec.model_type)
    return CONFIG_MAPPING[model_type] if isinstance(model_type, str) and model_type in CONFIG_MAPPING else None


def with_overrides(
    config_class: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any], key: str = "model.overrides"
) -> dict[str, Any]:
    """Mappings are merged into the stored ones, and a null removes a value.

    A field that may be None becomes so: left out, `sliding_window` would get its class's default, which is a window.
    """
    _check_names(config_class, stored, overrides, key)
    aliases = config_class.attribute_map
    changes = {aliases.get(name, name): value for name, value in overrides.items()}
    for name, value in overrides.items():
        if changes[aliases.get(name, name)] != value:
            raise UserError(f"{key}: {name} is set twice, under two names for {aliases.get(name, name)}. Keep one.")
    for name, spec in config_class.sub_configs_defaults.items():
        if isinstance(changes.get(name), Mapping):
            block = stored.get(name) or spec.init_kwargs
            if (kind := block_class(config_class, name, {**block, **changes[name]})) is None:
                raise UserError(f"{key}.{name}: transformers does not have this block's model_type.")
            changes[name] = with_overrides(kind, block, changes[name], f"{key}.{name}")
    has_rope = ROPE in declared_fields(config_class)
    rope = {name: changes.pop(name) for name in (ROPE, *sorted(ROPE_SPELLINGS)) if has_rope and name in changes}
    fields = {name: value for name, value in stored.items() if aliases.get(name) not in changes}
    for name, value in changes.items():
        fields[name] = value if name in config_class.sub_configs_defaults else merged(stored.get(name), value)
        if value is None and _needs_a_value(config_class, name):
            del fields[name]
    fields = with_rope(config_class, fields, rope, key, is_new=not stored)
    if derived := overrides.keys() - overridable_fields(config_class):
        _check_kept(config_class, fields, derived, key)
    return fields


def _needs_a_value(config_class: Any, name: str) -> bool:
    kind = next((field.type for field in dataclasses.fields(config_class) if field.name == name), None)
    return kind in (bool, int, float, str) or (isinstance(kind, UnionType) and NoneType not in get_args(kind))


def _check_kept(config_class: Any, fields: dict[str, Any], names: set[str], key: str) -> None:
    """Some classes work a field out again, whatever they are given."""
    try:
        read = config_class.from_dict(deepcopy(fields)).to_dict()
    except Exception:  # the check of the whole config says why
        return
    for name in sorted(names):
        if read.get(name) != fields[name]:
            raise UserError(f"{key}: {name} follows from other fields, which make it {read.get(name)!r}. Set those.")


def _check_names(config_class: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any], key: str) -> None:
    known = sorted(overridable_fields(config_class))
    others = set(overrides) - set(known)
    if not (others and (unknown := sorted(others - derived_fields(config_class)))):
        return
    text_class = None
    if "text_config" in config_class.sub_configs_defaults:
        text_class = block_class(config_class, "text_config", stored.get("text_config") or {})
    nested = overridable_fields(text_class) if text_class else set()
    meant = [f"text_config.{name}" if name in nested else misspelt(name, known) for name in unknown]
    advice = f"Did you mean {', '.join(filter(None, meant))}?" if all(meant) else f"It has: {', '.join(known)}."
    raise UserError(f"{key}: {config_class.model_type} has no {unknown}. {advice}")
