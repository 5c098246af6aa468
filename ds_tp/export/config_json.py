"""An export's config.json: the source's file, updated with what training changed.

transformers 5 would write only its new field names, which older readers silently ignore in favour of their defaults.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from ds_tp.errors import RunError
from ds_tp.hf.quantization import without_quantization

_ROPE = "rope_parameters"
_ABSENT = object()
_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")
# An export sets these itself, or they do not change what the model computes.
_NOT_COMPARED = {"_name_or_path", "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"}
_NOT_COMPARED |= {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "quantization_config"}


def config_fields(hf_config: Any, source: dict[str, Any]) -> dict[str, Any]:
    """Return config.json fields that load as `hf_config`, spelled as in `source` where that means the same."""
    trained, source = hf_config.to_diff_dict(), without_quantization(source)  # an export is never quantised
    fields = trained
    if (read := _read(source, hf_config)) is not None:
        before = read.to_diff_dict()
        changed = {name for name in before | trained if before.get(name, _ABSENT) != trained.get(name, _ABSENT)}
        fields = {name: value for name, value in source.items() if name not in changed}
        if changed:  # A field that the source leaves out may be derived from a changed one, so all are spelt out.
            fields = {name: value for name, value in trained.items() if name != _ROPE or name in changed} | fields
    # Types that transformers 4 never had may misread its spellings.
    for spelling in (_with_legacy_rope(fields, hf_config), fields):
        if reads_as(spelling, hf_config):
            return spelling
    return trained


def differing_fields(read: Any, trained: Any) -> list[str]:
    """Return the dotted names of the settings in which two transformers configs differ."""
    return sorted(_differences(*(json.loads(json.dumps(config.to_dict())) for config in (read, trained))))


def reads_as(fields: dict[str, Any], hf_config: Any) -> bool:
    """Whether these config.json fields load as a config with the same settings as `hf_config`."""
    return (read := _read(fields, hf_config)) is not None and not differing_fields(read, hf_config)


def check_reads_back(folder: Path, hf_config: Any) -> None:
    """Fail unless transformers reads the config.json in `folder` as `hf_config`."""
    from transformers import AutoConfig

    try:
        read = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise many kinds
        raise RunError(f"Nothing was exported: transformers cannot read the config back: {error!r}") from error
    if names := differing_fields(read, hf_config):
        raise RunError(f"Nothing was exported: transformers would read {', '.join(names)} differently from training.")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")


def _differences(read: dict[str, Any], trained: dict[str, Any]) -> Iterator[str]:
    # Some classes keep a copy of the old spellings that they have folded into rope_parameters.
    for name in (read.keys() - _BESIDE_ROPE | trained.keys()) - _NOT_COMPARED:
        first, second = read.get(name), trained.get(name)
        if isinstance(first, dict) and isinstance(second, dict) and name != _ROPE:
            yield from (f"{name}.{inner}" for inner in _differences(first, second))
        elif first != second:
            yield name


def _read(fields: dict[str, Any], hf_config: Any) -> Any | None:
    if fields.get("model_type") == hf_config.model_type:
        with suppress(Exception):  # it may be valid only with the run's overrides; validators raise many kinds
            return type(hf_config).from_dict(deepcopy(fields))
    return None


def _with_legacy_rope(fields: dict[str, Any], hf_config: Any) -> dict[str, Any]:
    text = fields.get("text_config")
    if isinstance(text, dict) and text.get(_ROPE):
        fields = fields | {"text_config": text | _legacy_rope(text[_ROPE], hf_config.model_type)}
    if fields.get(_ROPE) and (rope := getattr(hf_config, _ROPE, None)):
        fields = fields | _legacy_rope(rope, hf_config.model_type)
    return fields


def _legacy_rope(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Convert `rope_parameters` to the fields that transformers 4 reads."""
    if "rope_theta" not in rope:  # by layer type
        if not (rope.get("full_attention") and rope.get("sliding_attention")):
            return {}
        local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        return _legacy_rope(rope["full_attention"], model_type) | (local if model_type.startswith("gemma3") else {})
    apart = {name: rope[name] for name in _BESIDE_ROPE if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in apart}
    return apart | {"rope_scaling": None if rope.get("rope_type", "default") == "default" else scaling}
