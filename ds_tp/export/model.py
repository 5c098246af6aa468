"""A checkpoint as a folder that transformers loads, written one tensor at a time by one process."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_tp.checkpoint.provenance import Origin, fitting_model, read_origin
from ds_tp.checkpoint.reading import find_weights, stored_tensors
from ds_tp.checkpoint.rotation import Found
from ds_tp.data import BYTES, load_tokenizer
from ds_tp.errors import RunError, UserError
from ds_tp.export.config_json import check_reads_back, config_fields
from ds_tp.export.lora import BASE_CONFIG, base_advice, merged_model, write_adapter
from ds_tp.export.processor_files import write_processor
from ds_tp.export.source_weights import (
    keys_to_copy,
    source_dtype,
    source_keys,
    source_weights,
    tower_names,
    unrounded,
)
from ds_tp.export.special_tokens import SpecialTokens, special_tokens, token_id
from ds_tp.export.staging import staged
from ds_tp.export.tokenizer_files import find_tokenizer, write_tokenizer
from ds_tp.hf.config import import_plugins, meta_model
from ds_tp.hf.conversion import StoredForm
from ds_tp.hf.empty import kept_in_fp32
from ds_tp.models.lora.peft_config import CONFIG_FILE
from ds_tp.models.weights import PretrainedWeights
from ds_tp.sharding.source import SAFETENSORS_DTYPES, TensorSource, read_whole

_SAFETENSORS_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
FILE_BYTES = 5 * 10**9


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
    """`model` and `tokenizer` stand in for those that the checkpoint names.

    With no `dtype`, each tensor has the one that it has in the source, and an adapter has fp32.
    A LoRA checkpoint gives a peft adapter, or with `merge` a whole model.
    """
    import_plugins(plugins)  # the caller's, never those that the checkpoint names: reading one runs no code
    target = target.resolve()
    found = find_weights(run)
    for warning in found.warnings:
        say(warning)
    directory, manifest, lora = found.directory, found.manifest, found.manifest.lora
    if merge and not lora:
        raise UserError(f"--merge is for a LoRA run, and {directory} holds a whole model.")
    origin = read_origin(directory, manifest, model, tokenizer)
    try:
        with staged(target, last=CONFIG_FILE if lora and not merge else "config.json") as folder:
            if lora and not merge:
                write_adapter(directory, manifest, lora, origin, folder, dtype or torch.float32)
                _write_companions(
                    found, origin, meta_model(origin.hf_config), folder, dtype, say, tokenizer is not None
                )
                if advice := base_advice(origin, target):
                    (folder / BASE_CONFIG).mkdir()
                    shutil.copy(folder / "config.json", folder / BASE_CONFIG)
                    say(advice)
                (folder / "config.json").unlink()  # with it, readers would look for a whole model
            else:
                origin, empty, weights = _whole_model(found, origin)
                _write_companions(found, origin, empty, folder, dtype, say, tokenizer is not None)
                _write_weights(*_stored_form(found, origin, empty, weights, dtype, say), folder)
    except OSError as error:
        raise RunError(f"{target} could not be written: {error}") from error
    say(f"Exported step {manifest.step} to {target}{', as a peft adapter' * bool(lora and not merge)}.")


def _whole_model(found: Found, origin: Origin) -> tuple[Origin, Any, TensorSource]:
    directory, manifest = found.directory, found.manifest
    if manifest.lora is None:
        return origin, fitting_model(origin, directory, manifest), stored_tensors(directory, manifest)
    origin, weights = merged_model(directory, manifest, manifest.lora, origin)
    return origin, meta_model(origin.hf_config), weights


def _write_companions(
    found: Found,
    origin: Origin,
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    say: Callable[[str], None],
    needs_tokenizer: bool,
) -> None:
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
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), str(dtype or source_dtype(origin)).removeprefix("torch."))
    for block in origin.hf_config.sub_configs:  # a nested config has a dtype of its own
        if fields.get(block):
            fields[block] = fields[block] | dtypes | (ids if block == "text_config" else {})
    fields |= ids | dtypes
    _write_json(folder / "config.json", fields | {"architectures": [type(model).__name__]})
    _write_json(folder / "generation_config.json", _generation_fields(origin, tokens))
    if name and tokenizer is not None:
        write_tokenizer(name, tokenizer, folder, say)
    write_processor(origin, name if tokenizer is not None else None, folder, say)
    for path in folder.glob("*config.json"):
        _drop_auto_map(path)
    check_reads_back(folder, origin.hf_config)


def _drop_auto_map(path: Path) -> None:
    """`auto_map` points to code beside the source. Training never ran that code, and the export does not have it."""
    if b'"auto_map"' in (text := path.read_bytes()):
        fields = json.loads(text, object_pairs_hook=lambda pairs: {key: at for key, at in pairs if key != "auto_map"})
        _write_json(path, fields)


def _generation_fields(origin: Origin, tokens: SpecialTokens) -> dict[str, Any]:
    from transformers import GenerationConfig

    fields = origin.generation_config
    if fields is None:  # Readers took an old model's settings from config.json, which this new file will hide.
        settings = vars(GenerationConfig()).keys() - {"transformers_version"}
        fields = {key: value for key, value in origin.source_config.items() if key in settings and value is not None}
    changes = {key: value for key, value in (origin.overrides or {}).items() if key in fields} | tokens.generation
    return fields | {key: value for key, value in changes.items() if value != fields.get(key)}


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")


def _stored_form(
    found: Found,
    origin: Origin,
    model: Any,
    weights: TensorSource,
    dtype: torch.dtype | None,
    say: Callable[[str], None],
) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
    """The files' tensors on the meta device, and what reads them."""
    source = source_weights(origin.source, model)
    if tower_names(model) and origin.source and source is None:
        say(f"The weights of {origin.source} are not here, so the towers are the checkpoint's. A bf16 run rounds them.")
    pretrained = None if origin.is_from_scratch else source
    # To take the source's types, tensors stay in fp32 until they have the form in which it stores them.
    common = dtype or (torch.float32 if pretrained else source_dtype(origin))
    tensors, read = _model_tensors(found, model, weights, pretrained, common)
    form = StoredForm(model, tensors, read, source.transforms if source else None)
    if pretrained is None:
        return form.tensors, form.read

    files, keys = pretrained.files, source_keys(form, pretrained, model)
    entries = {key: form.tensors[own] for key, own in keys.items()}
    for key in entries if dtype is None else ():
        if key in files.shapes or entries[key].is_floating_point():
            entries[key] = entries[key].to(files.mapped(key).dtype if key in files.shapes else source_dtype(origin))
    if copied := set(keys_to_copy(pretrained, model, origin)) - keys.keys():
        say(f"The model has no use for {len(copied)} tensors of the source, such as {min(copied)}. They are copied.")
    entries |= {key: files.mapped(key).to("meta") for key in sorted(copied)}
    return entries, lambda key: files.mapped(key) if key in copied else _cast(form.read(keys[key]), entries[key], key)


def _model_tensors(
    found: Found, model: Any, weights: TensorSource, pretrained: PretrainedWeights | None, dtype: torch.dtype
) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
    """The parameters and persistent buffers under the model's names, on the meta device, and what reads them."""
    buffers, in_fp32 = _buffers(found), kept_in_fp32(model, dtype)
    if pretrained:  # A 16-bit run has rounded some.
        buffers = {name: unrounded(buffer, name, pretrained) for name, buffer in buffers.items()}
    tensors = {name: buffer.to("meta") for name, buffer in buffers.items()}
    for name, parameter in model.named_parameters():
        tensors[name] = torch.empty(parameter.shape, dtype=torch.float32 if name in in_fp32 else dtype, device="meta")

    def read(name: str) -> Tensor:
        if name in buffers:
            return buffers[name]
        tensor = read_whole(weights, name, tuple(tensors[name].shape))
        return _cast(unrounded(tensor, name, pretrained) if pretrained else tensor, tensors[name], name)

    return tensors, read


def _cast(tensor: Tensor, like: Tensor, name: str) -> Tensor:
    result = tensor.to(like.dtype)
    if result is not tensor and not _is_finite(result) and _is_finite(tensor):
        raise UserError(f"{name} has values too large for {like.dtype}. Export with another --dtype.")
    return result


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _write_weights(entries: dict[str, Tensor], read: Callable[[str], Tensor], folder: Path) -> None:
    parts: list[dict[str, Tensor]] = [{}]
    for name, entry in entries.items():
        if parts[-1] and sum(other.nbytes for other in parts[-1].values()) + entry.nbytes > FILE_BYTES:
            parts.append({})
        parts[-1][name] = entry
    if len(parts) == 1:
        _write_file(folder / "model.safetensors", entries, read)
        return
    weight_map = {}
    for number, part in enumerate(parts, 1):
        file = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        _write_file(folder / file, part, read)
        weight_map.update(dict.fromkeys(part, file))
    index = {"metadata": {"total_size": sum(entry.nbytes for entry in entries.values())}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)


def _buffers(found: Found) -> dict[str, Tensor]:
    if not found.manifest.buffers:
        return {}
    from ds_tp.checkpoint.buffers import stored_buffers  # imports DeepSpeed, which few exports need

    return stored_buffers(found.directory, found.manifest)


def _write_file(path: Path, entries: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    """The safetensors library writes only tensors that are all in memory at once, so this streams the format."""
    names = sorted(entries, key=lambda name: -entries[name].dtype.itemsize)  # so that each tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        entry = entries[name]
        place = [offset, offset + entry.nbytes]
        header[name] = {"dtype": _SAFETENSORS_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": place}
        offset += entry.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            file.write(read(name).contiguous().flatten().view(torch.uint8).numpy().data)
