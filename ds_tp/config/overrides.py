"""Changing a config's raw settings by dotted key, from the command line or from Python."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ds_tp.config.deepspeed.block import load_deepspeed
from ds_tp.config.deepspeed.overlay import OVERLAY
from ds_tp.config.parallelism import ContextParallelMode, ParallelismConfig, is_auto
from ds_tp.config.reading import MAX_DEPTH, parse_yaml
from ds_tp.config.validation import ConfigErrors, normalize_case

# The values of these keys are not parsed as YAML, so `123`, `a:b` and `a #b` stay as typed.
TEXT_KEYS = {
    *("model.name_or_path", "model.tokenizer", "data.path", "data.text_field", "data.cache_dir", "data.eval_path"),
    *("train.output_dir", "train.resume", "wandb.mode", "wandb.project", "wandb.entity", "wandb.name", "wandb.group"),
}
_TEXT_UNLESS_BRACKETED = {"deepspeed", OVERLAY, "model.plugins", "wandb.tags"}
_SIZES = {f"parallelism.{name}" for spellings in ParallelismConfig.long_names.items() for name in spellings}
# The keys of a pair exclude each other, so an override of one removes the other.
_ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.warmup_steps", "train.warmup_ratio"),
    ("data.path", "data.sources"),
)


def parse_overrides(overrides: Iterable[str], errors: ConfigErrors) -> list[tuple[str, Any]]:
    """Turn `section.key=value` texts into keys and values."""
    changes = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            errors.refuse("override", override, "write it as section.key=value, such as train.steps=100")
            continue
        try:
            changes.append((key.strip(), _parse_value(key.strip(), text)))
        except ValueError as error:
            errors.refuse(key, text, f"cannot read the value: {error}")
    return changes


def format_override(key: str, value: object) -> str:
    """Write a change as the `section.key=value` text that `parse_overrides` reads."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def _parse_value(key: str, text: str) -> Any:
    if not text.strip():  # often a shell variable that was not set
        raise ValueError("it is empty; write null for the default")
    if text != "null" and (key in TEXT_KEYS or (key in _TEXT_UNLESS_BRACKETED and text[0] not in "[{")):
        return text
    value, repeats = parse_yaml(text)
    if repeats:
        raise ValueError(repeats[0])
    return value


def apply_changes(
    settings: Mapping[str, Any], changes: Iterable[tuple[str, Any]], errors: ConfigErrors, beside: Path | None = None
) -> dict[str, Any]:
    """Return the settings with the changes made in order, and with DeepSpeed's files replaced by their content."""
    result, changed, changes = dict(settings), set[str](), list(changes)
    names_layout = any(key in _SIZES for key, _ in changes)
    for key, value in changes:
        names = key.split(".")
        if not all(names) or len(names) > MAX_DEPTH:
            errors.refuse("override", key, "the key should be names joined by dots, such as train.steps")
            continue
        if key == "parallelism":  # flags come before it, and would be lost
            for lost in sorted(each for each in changed if each.startswith("parallelism.") and is_auto(value)):
                errors.refuse(key, value, f"the planner would choose {lost} too; give one of them")
        elif key == "deepspeed":
            result.pop(OVERLAY, None)
        elif names[0] == "deepspeed":
            result |= load_deepspeed_files(result, errors, beside)
            if result.get(OVERLAY) is not None:  # Change both, or a null would uncover the block's value.
                if (base_block := _editable_block(result, names[:-1])) is not None:
                    base_block[names[-1]] = value
                names[0] = OVERLAY
        elif names[:-1] == ["parallelism"] and is_auto(result.get("parallelism")):
            if not names_layout:
                errors.refuse(key, value, "parallelism is auto; to name a layout in its place, also give --tp or --dp")
                continue
            del result["parallelism"]
        block = _editable_block(result, names[:-1])
        if block is None:
            errors.refuse(key, value, f"{'.'.join(names[:-1])} is not a block of settings")
            continue
        if names[:-1] == ["parallelism"]:
            for spellings in ParallelismConfig.long_names.items():
                if names[-1] in spellings:
                    for spelling in spellings:
                        block.pop(spelling, None)
            leaves_hybrid = names[-1] == "cp_mode" and normalize_case(value) != ContextParallelMode.HYBRID
            if leaves_hybrid and "parallelism.ulysses_size" not in changed:
                block.pop("ulysses_size", None)
        for other in {other for pair in _ALTERNATIVES if key in pair and value is not None for other in pair} - changed:
            block.pop(other.partition(".")[2], None)
        block[names[-1]] = value
        changed.add(key)
    return result | load_deepspeed_files(result, errors, beside)


def load_deepspeed_files(
    settings: Mapping[str, Any], errors: ConfigErrors, beside: Path | None = None
) -> dict[str, Any]:
    """Return the `deepspeed` and `deepspeed_config` blocks, reading each from its file if it is a path."""
    keys = ("deepspeed",) if settings.get(OVERLAY) is None else ("deepspeed", OVERLAY)
    return {key: load_deepspeed(settings.get(key), errors, beside, key) for key in keys}


def _editable_block(block: dict[str, Any], names: list[str]) -> dict[str, Any] | None:
    """Return the inner block at `names`. Each level is copied, since a YAML alias or the caller may share it."""
    for name in names:
        inner = block.get(name)
        if not isinstance(inner, Mapping | None):
            return None
        block[name] = dict(inner or {})
        block = block[name]
    return block
