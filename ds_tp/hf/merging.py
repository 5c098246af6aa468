"""Merging an override into a stored mapping, and into the rotary settings in any of their spellings."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from ds_tp.errors import UserError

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
    """`fields` with the rotary `changes`. `is_new`: there is no stored config, so they need no merging into one."""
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
    """As transformers reads it, from whichever spellings and defaults."""
    with suppress(Exception):  # the config may be valid only with the change; validators raise many kinds
        return config_class.from_dict(deepcopy(fields)).rope_parameters or {}
    return fields.get("rope_scaling") or fields.get(ROPE) or {}


def _merged_by_layer_type(rope: Fields, named: Fields, key: str) -> dict[str, Any]:
    """Where layer types have settings of their own, a value that names no type is for the full-attention layers."""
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
    """`type` is the older name of `rope_type`, and readers differ on which of them they take."""
    if change.keys() & {"rope_type", "type"}:
        kind = change.get("rope_type", change.get("type"))
        if kind == "default" != rope.get("rope_type", rope.get("type", kind)):  # the scaling goes, with its arguments
            change = {**_NO_SCALING, **change}
        change = {**change, "rope_type": kind, "type": kind if "type" in rope else None}
    return merged(rope, change)


def _with_copies(fields: Fields, named: Fields) -> dict[str, Any]:
    return {**fields, **{name: named[name] for name in _ALSO_OUTSIDE if name in fields and named.get(name)}}
