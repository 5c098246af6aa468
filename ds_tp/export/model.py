"""Exporting a checkpoint as a folder that transformers or peft loads. One process does it, without ranks."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ds_tp.checkpoint.provenance import Origin, fitting_model, read_origin
from ds_tp.checkpoint.reading import find_weights, stored_tensors
from ds_tp.checkpoint.rotation import Found
from ds_tp.data import BYTES, load_tokenizer
from ds_tp.errors import RunError, UserError
from ds_tp.export.config_json import check_reads_back, config_fields, write_json
from ds_tp.export.lora import BASE_CONFIG, base_advice, merged_model, quantizing_advice, write_adapter
from ds_tp.export.special_tokens import SpecialTokens, special_tokens, token_id
from ds_tp.export.tokenizer_files import find_tokenizer, write_processor, write_tokenizer
from ds_tp.export.weights import (
    source_dtype,
    stored_form,
    write_weights,
)
from ds_tp.hf.config import import_plugins
from ds_tp.hf.quantization import KEY as QUANTIZATION
from ds_tp.models.lora.peft_model import CONFIG_FILE
from ds_tp.outputs import staged
from ds_tp.sharding.source import TensorSource


def export(
    run: Path,
    target: Path,
    dtype: torch.dtype | None,
    *,
    plugins: list[str],
    say: Callable[[str], None],
    model: str | None = None,
    tokenizer: str | None = None,
    merge: bool = False,
) -> None:
    """Export the newest checkpoint of `run` to the new or empty folder `target`.

    `model` and `tokenizer` replace those that the checkpoint names. A LoRA checkpoint gives a peft adapter, or with
    `merge` a full model. Without `dtype`, each tensor gets its dtype in the source, and an adapter gets fp32.
    """
    import_plugins(plugins)  # the caller's, never those that the checkpoint names: reading one runs no code
    target = target.resolve()
    found = find_weights(run)
    for warning in found.warnings:
        say(warning)
    directory, manifest, lora = found.directory, found.manifest, found.manifest.lora
    if merge and not lora:
        raise UserError(f"--merge is for a LoRA run, and {directory} holds a full model.")
    origin = read_origin(directory, manifest, model, tokenizer)
    try:
        with staged(target, last=CONFIG_FILE if lora and not merge else "config.json") as folder:
            if lora and not merge:
                write_adapter(directory, manifest, lora, origin, folder, dtype or torch.float32)
                _write_configs_and_tokenizer(
                    found, origin, origin.meta_model(), folder, dtype, say, tokenizer is not None
                )
                if advice := base_advice(origin, target):
                    _write_base_config(origin, folder)
                    say(advice)
                if advice := quantizing_advice(lora, origin):
                    say(advice)
                (folder / "config.json").unlink()  # with it, readers would look for a full model
            else:
                origin, empty, weights = _full_model(found, origin)
                _write_configs_and_tokenizer(found, origin, empty, folder, dtype, say, tokenizer is not None)
                write_weights(*stored_form(found, origin, empty, weights, dtype, say), folder)
    except OSError as error:
        raise RunError(f"{target} could not be written: {error}") from error
    say(f"Exported step {manifest.step} to {target}{', as a peft adapter' * bool(lora and not merge)}.")


def _write_base_config(origin: Origin, folder: Path) -> None:
    """Write the config with which to load the source's files, which may be quantised, as the adapter's base."""
    stored = {QUANTIZATION: origin.source_config[QUANTIZATION]} if QUANTIZATION in origin.source_config else {}
    (folder / BASE_CONFIG).mkdir()
    write_json(folder / BASE_CONFIG / "config.json", json.loads((folder / "config.json").read_bytes()) | stored)


def _full_model(found: Found, origin: Origin) -> tuple[Origin, Any, TensorSource]:
    directory, manifest = found.directory, found.manifest
    if manifest.lora is None:
        return origin, fitting_model(origin, directory, manifest), stored_tensors(directory, manifest)
    origin, weights = merged_model(directory, manifest, manifest.lora, origin)
    return origin, origin.meta_model(), weights


def _write_configs_and_tokenizer(
    found: Found,
    origin: Origin,
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    say: Callable[[str], None],
    needs_tokenizer: bool,
) -> None:
    """Write everything but the weights: the config, the generation config, the tokenizer and the processor."""
    name, tokenizer = find_tokenizer(origin, found.directory), None
    try:
        tokenizer = None if name is None or name == BYTES else load_tokenizer(name)
    except UserError:
        if needs_tokenizer:
            raise
        say(f"The export has no tokenizer: none could be loaded from {name}. --tokenizer names one.")
    tokens = special_tokens(origin, tokenizer)
    fields = config_fields(origin.hf_config, origin.source_config)
    ids = {key: value for key, value in tokens.config.items() if value != token_id(origin.hf_config, key)}
    if origin.is_classifier:  # it finds each row's end by this token
        ids.pop("pad_token_id", None)
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype or source_dtype(origin)).removeprefix("torch."))
    for block in origin.hf_config.sub_configs:  # a nested config has a dtype of its own
        if fields.get(block):
            fields[block] = fields[block] | dtypes | (ids if block == "text_config" else {})
    fields |= ids | dtypes
    write_json(folder / "config.json", fields | {"architectures": [type(model).__name__]})
    if not origin.is_classifier:
        write_json(folder / "generation_config.json", _generation_fields(origin, tokens))
    if name and tokenizer is not None:
        write_tokenizer(name, tokenizer, folder, say)
    write_processor(origin, name if tokenizer is not None else None, folder, say)
    for path in folder.glob("*config.json"):
        _drop_auto_map(path)
    check_reads_back(folder, origin.hf_config)


def _drop_auto_map(path: Path) -> None:
    """Remove `auto_map`, which points to the source's custom code. Training never ran that, and it is not copied."""
    if b'"auto_map"' in (text := path.read_bytes()):
        fields = json.loads(text, object_pairs_hook=lambda pairs: {key: at for key, at in pairs if key != "auto_map"})
        write_json(path, fields)


def _generation_fields(origin: Origin, tokens: SpecialTokens) -> dict[str, Any]:
    from transformers import GenerationConfig

    fields = origin.generation_config
    if fields is None:  # Readers took an old model's settings from config.json, which this new file will hide.
        settings = vars(GenerationConfig()).keys() - {"transformers_version"}
        fields = {key: value for key, value in origin.source_config.items() if key in settings and value is not None}
    changes = {key: value for key, value in (origin.overrides or {}).items() if key in fields} | tokens.generation
    return fields | {key: value for key, value in changes.items() if value != fields.get(key)}
