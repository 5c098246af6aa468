"""Applying `model.overrides` to the fields of a transformers config. Mappings are merged."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from types import NoneType, UnionType
from typing import Any, get_args

from ds_tp.config.suggestions import misspelt
from ds_tp.errors import UserError
from ds_tp.hf.fields import TESTED_TYPES

_OF_ANY_MODEL = frozenset({"model_type", "is_causal", "is_encoder_decoder", "quantization_config"})
Fields = Mapping[str, Any]

ROPE = "rope_parameters"
# transformers still reads these older spellings, and folds them into rope_parameters.
ROPE_SPELLINGS = frozenset({"rope_theta", "rope_scaling", "partial_rotary_factor"})
# A config may hold these beside rope_parameters too, and some models read them there.
_ALSO_OUTSIDE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_SCALING = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
)
_NO_SCALING = {"rope_type": "default", **dict.fromkeys(_SCALING)}
_LONG_RANGE = "full_attention"


def declared_fields(config_class: Any) -> set[str]:
    """The fields that a config class adds to those of every config."""
    from transformers import PreTrainedConfig

    declared, common = ({field.name for field in dataclasses.fields(kind)} for kind in (config_class, PreTrainedConfig))
    return declared - common


def overridable_fields(config_class: Any) -> set[str]:
    names = declared_fields(config_class) | _OF_ANY_MODEL
    names |= {name for pair in config_class.attribute_map.items() for name in pair}
    if ROPE in names:
        names |= {*ROPE_SPELLINGS, "head_dim"}  # rotary tables read head_dim, declared or not
    if coverage := TESTED_TYPES.get(config_class.model_type):
        names |= {*coverage.fields, *coverage.fixed}
    return names


def derived_fields(config_class: Any) -> set[str]:
    """The fields that a config computes itself, such as qk_head_dim. It saves them, and reads them back."""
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
    """Apply the overrides to the stored fields. Mappings are merged, and a null removes a value.

    A null sets an optional field to None: if it were left out, `sliding_window` would get its class's default window.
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
    """Refuse an override of a derived field that the config class would compute again and so ignore."""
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


def merged(stored: Any, change: Any) -> Any:
    """A mapping is merged at every depth, and a null in it removes a value. Anything else replaces `stored`."""
    if not isinstance(change, Mapping):
        return change
    result = dict(stored) if isinstance(stored, Mapping) else {}
    for name, value in change.items():
        if value is not None:
            result[name] = merged(result.get(name), value)
        elif result.get(name) is not None:
            del result[name]
    return result


def with_rope(config_class: Any, fields: Fields, changes: Fields, key: str, *, is_new: bool) -> dict[str, Any]:
    """Apply the rotary `changes` to `fields`. `is_new` says that there is no stored config to merge them into."""
    for name in (ROPE, "rope_scaling"):
        if not isinstance(changes.get(name), Mapping | None):
            raise UserError(f"{key}.{name} is {changes[name]!r}; it should be a block, such as {{rope_type: yarn}}.")
    fields, changes = dict(fields), dict(changes)
    if ROPE in changes and (is_new or changes[ROPE] is None):
        fields.pop("rope_scaling", None)
        fields[ROPE] = changes.pop(ROPE)
    if not changes:
        return fields

    named = _named_values(changes, key)
    if not (fields.get(ROPE) or ROPE in changes):  # all is in the older spellings, which transformers will fold
        outside = {name: named.pop(name) for name in changes.keys() - {"rope_scaling"}}
        scaling = {"rope_scaling": _merged_rope(fields.get("rope_scaling") or {}, named)} if named else {}
        return _with_copies(merged(fields, outside), named) | scaling
    rope = _stored_rope(config_class, fields)
    fields.pop("rope_scaling", None)  # it would hide rope_parameters
    return _with_copies(fields, named) | {ROPE: _merged_by_layer_type(rope, named, key)}


def _named_values(changes: Fields, key: str) -> dict[str, Any]:
    """What the changes set, as rope_parameters spells it."""
    outside = {name: value for name, value in changes.items() if name not in (ROPE, "rope_scaling")}
    named: dict[str, Any] = {}
    for block in (outside, changes.get("rope_scaling"), changes.get(ROPE)):
        for spelling, value in (block or {}).items():
            if named.setdefault(name := "rope_type" if spelling == "type" else spelling, value) != value:
                raise UserError(f"{key}: {name} is set twice, to {named[name]!r} and to {value!r}. Keep one.")
    return _NO_SCALING | named if changes.get("rope_scaling", {}) is None else named


def _stored_rope(config_class: Any, fields: Fields) -> Fields:
    """The rotary parameters as transformers reads them, from any spelling and with its defaults."""
    with suppress(Exception):  # the config may be valid only with the change; validators raise many kinds
        return config_class.from_dict(deepcopy(fields)).rope_parameters or {}
    return fields.get("rope_scaling") or fields.get(ROPE) or {}


def _merged_by_layer_type(rope: Fields, named: Fields, key: str) -> dict[str, Any]:
    """Merge a change into the rotary parameters. If they differ by layer type, it defaults to full attention."""
    layer_types = [name for name, value in rope.items() if isinstance(value, Mapping)]
    blocks = {name: value for name, value in named.items() if isinstance(value, Mapping) or name in layer_types}
    if unknown := sorted(blocks.keys() - rope.keys()):
        known = f"only for {', '.join(layer_types)}" if layer_types else "only one set for all layers"
        raise UserError(f"{key}.{ROPE}: the model has no rotary settings for {unknown[0]}, {known}.")
    if not layer_types:
        return _merged_rope(rope, named)
    result = dict(rope)
    if untyped := {name: value for name, value in named.items() if name not in blocks}:
        if _LONG_RANGE not in layer_types:
            raise UserError(
                f"{key}: this model's rotary settings differ by layer type. "
                f"Put the change under {' or '.join(f'{ROPE}.{name}' for name in layer_types)}."
            )
        result[_LONG_RANGE] = _merged_rope(rope[_LONG_RANGE], untyped)
    return result | {
        name: block and _merged_rope(result[name] or {}, block) for name, block in blocks.items() if block != {}
    }


def _merged_rope(rope: Fields, change: Fields) -> dict[str, Any]:
    """Merge a change into one block, keeping `rope_type` and its older name `type` equal: readers use either."""
    if change.keys() & {"rope_type", "type"}:
        kind = change.get("rope_type", change.get("type"))
        if kind == "default" != rope.get("rope_type", rope.get("type", kind)):  # the scaling goes, with its arguments
            change = {**_NO_SCALING, **change}
        change = {**change, "rope_type": kind, "type": kind if "type" in rope else None}
    return merged(rope, change)


def _with_copies(fields: Fields, named: Fields) -> dict[str, Any]:
    return {**fields, **{name: named[name] for name in _ALSO_OUTSIDE if name in fields and named.get(name)}}
