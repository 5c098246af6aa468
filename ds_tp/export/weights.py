"""An export's weight files, with the names and dtypes of the source model. They are written one tensor at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_tp import hub
from ds_tp.checkpoint.provenance import Origin
from ds_tp.checkpoint.reading import stored_buffers
from ds_tp.checkpoint.rotation import Found
from ds_tp.errors import UserError
from ds_tp.export.config_json import reads_as, write_json
from ds_tp.hf.conversion import StoredForm
from ds_tp.hf.empty import kept_in_fp32
from ds_tp.hf.overrides import merged
from ds_tp.hf.quantization import quantization_in, without_quantization
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.hf.towers import tower_parameters
from ds_tp.models.spec import find_layers
from ds_tp.models.weights import PretrainedWeights, open_files
from ds_tp.sharding.source import SAFETENSORS_DTYPES, TensorSource, read_full

_SAFETENSORS_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
FILE_BYTES = 5 * 10**9
_SAMPLED = 1024


def stored_form(
    found: Found,
    origin: Origin,
    model: Any,
    weights: TensorSource,
    dtype: torch.dtype | None,
    say: Callable[[str], None],
) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
    """Return the tensors to store, on the meta device, and a function that reads each by its key."""
    source = source_weights(origin, model)
    if tower_parameters(model) and origin.source and source is None:
        say(f"The weights of {origin.source} are not here, so the towers are the checkpoint's. A bf16 run rounds them.")
    pretrained = None if origin.is_from_scratch else source
    # To take the source's types, tensors stay in fp32 until they have the form in which it stores them.
    common = dtype or (torch.float32 if pretrained else source_dtype(origin))
    tensors, read = _model_tensors(found, model, weights, pretrained, common)
    form = StoredForm(model, tensors, read, source.transforms if source else None)
    if pretrained is None:
        return form.tensors, form.read

    files, keys = pretrained.files, source_keys(form, pretrained, model)
    entries = {key: form.tensors[form_key] for key, form_key in keys.items()}

    def stored_dtype(key: str) -> torch.dtype:
        return (
            files.mapped(key).dtype if key in files.shapes and key not in packings_of(files) else source_dtype(origin)
        )

    for key in entries if dtype is None else ():
        if key in files.shapes or entries[key].is_floating_point():
            entries[key] = entries[key].to(stored_dtype(key))
    if copied := set(keys_to_copy(pretrained, model, origin)) - keys.keys():
        say(f"The model has no use for {len(copied)} tensors of the source, such as {min(copied)}. They are copied.")
    entries |= {key: torch.empty(files.shapes[key], dtype=stored_dtype(key), device="meta") for key in sorted(copied)}
    return entries, lambda key: _cast(files.mapped(key) if key in copied else form.read(keys[key]), entries[key], key)


def _model_tensors(
    found: Found, model: Any, weights: TensorSource, pretrained: PretrainedWeights | None, dtype: torch.dtype
) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
    """Like `stored_form`, but under the model's names: its parameters and its persistent buffers."""
    buffers, in_fp32 = stored_buffers(found.directory, found.manifest), kept_in_fp32(model, dtype)
    if pretrained:  # A 16-bit run has rounded some.
        buffers = {name: unrounded(buffer, name, pretrained) for name, buffer in buffers.items()}
    tensors = {name: buffer.to("meta") for name, buffer in buffers.items()}
    for name, parameter in model.named_parameters():
        tensors[name] = torch.empty(parameter.shape, dtype=torch.float32 if name in in_fp32 else dtype, device="meta")

    def read(name: str) -> Tensor:
        if name in buffers:
            return buffers[name]
        tensor = read_full(weights, name, tuple(tensors[name].shape))
        return _cast(unrounded(tensor, name, pretrained) if pretrained else tensor, tensors[name], name)

    return tensors, read


def _cast(tensor: Tensor, like: Tensor, name: str) -> Tensor:
    result = tensor.to(like.dtype)
    if result is not tensor and not _is_finite(result) and _is_finite(tensor):
        raise UserError(f"{name} has values too large for {like.dtype}. Export with another --dtype.")
    return result


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def write_weights(
    entries: dict[str, Tensor], read: Callable[[str], Tensor], folder: Path, file_bytes: int | None = None
) -> None:
    """Write one safetensors file, or several and their index."""
    parts: list[dict[str, Tensor]] = [{}]
    for name, entry in entries.items():
        if parts[-1] and sum(other.nbytes for other in parts[-1].values()) + entry.nbytes > (file_bytes or FILE_BYTES):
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
    write_json(folder / "model.safetensors.index.json", index)


def _write_file(path: Path, entries: dict[str, Tensor], read: Callable[[str], Tensor]) -> None:
    """Write a safetensors file one tensor at a time. The library needs all tensors in memory at once."""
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


def source_weights(origin: Origin, model: Any) -> PretrainedWeights | None:
    """Open the weights that training started from, if they are on this node. Nothing is downloaded."""
    folder = hub.local_folder(origin.source) if origin.source else None
    if folder is None or not hub.has_weights(folder):
        return None
    try:
        files = open_files(hub.weight_files(str(folder)), str(origin.source))
        return PretrainedWeights(files, model, quantization_in(merged(origin.source_config, origin.overrides or {})))
    except UserError:  # it may have changed since; an export needs only the checkpoint
        return None


def source_dtype(origin: Origin) -> torch.dtype:
    """Return the dtype that the source's config.json declares.

    If there is none, it is bf16 for a quantised source, and otherwise fp32. Random weights get fp32.
    """
    blocks = origin.source_config, origin.source_config.get("text_config") or {}
    names = (block.get(key) for block in blocks for key in ("dtype", "torch_dtype"))
    default = "float32" if without_quantization(origin.source_config) == origin.source_config else "bfloat16"
    name = next((name for name in names if name in ("float32", "bfloat16", "float16")), default)
    return torch.float32 if origin.is_from_scratch else getattr(torch, name)


def source_keys(form: StoredForm, source: PretrainedWeights, model: Any) -> dict[str, str]:
    """Map each key that the export stores to the key in `form` that holds its values.

    The source may leave out a prefix, store a tied weight under each of its names, or not store a table that is
    computed. If it lacks anything else, transformers' default keys are taken, since a mix of the two may not load.
    """
    tensors, names = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        names[tensor].append(name)
    keys: dict[str, str] = {}
    for key in form.tensors:
        if (name := form.names.get(key)) in tensors:
            found = [source.keys[each] for each in names[tensors[name]] if each in source.keys]
        else:
            found = [key] if key in source.files.shapes else []
        if not (found or name in (model._keys_to_ignore_on_save or ())):
            return {key: key for key in form.tensors}
        keys |= dict.fromkeys(found, key)
    return keys


def keys_to_copy(source: PretrainedWeights, model: Any, origin: Origin) -> list[str]:
    """List the source's tensors that transformers skips but servers may use, such as multi-token prediction layers."""
    if any(source.shapes.get(name, each.shape) != each.shape for name, each in model.named_parameters()):
        return []  # they would not fit the model any more
    if reads_as(origin.source_config, origin.hf_config):
        return source.unused_keys
    # Under other settings, any other one may be a stale table, or a layer that was cut off.
    skipped = model._keys_to_ignore_on_load_unexpected or ()
    keys = filter(re.compile(rf"\bmtp|layers\.{len(find_layers(model))}\.").search, source.unused_keys)
    return [key for key in keys if any(re.search(pattern, key) for pattern in skipped)]


def unrounded(tensor: Tensor, name: str, source: PretrainedWeights) -> Tensor:
    """Return the source's tensor if `tensor` is only its 16-bit rounding, as a frozen weight in a 16-bit run is."""
    if not tensor.is_floating_point():
        return tensor
    sample = tensor.flatten()[:_SAMPLED]  # a trained weight fails this quick test, and the source is not read
    dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(sample.to(dtype).to(sample), sample)]
    if not dtypes or source.shapes.get(name) != tensor.shape:
        return tensor
    original = read_full(source, name, tuple(tensor.shape))
    return original if any(torch.equal(original.to(dtype).to(tensor), tensor) for dtype in dtypes) else tensor
