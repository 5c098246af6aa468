"""A checkpoint as a folder that transformers loads, written one tensor at a time by one process."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ds_tp.checkpoint import disk
from ds_tp.checkpoint.reading import find_trained_model, stored_tensors
from ds_tp.data import BYTES, load_tokenizer
from ds_tp.errors import RunError, UserError
from ds_tp.outputs import check_empty
from ds_tp.tensor.shard import Box
from ds_tp.tensor.source import SafetensorsSource

_SAFETENSORS_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
FILE_BYTES = 5 * 10**9


def export(run: Path, target: Path, dtype: torch.dtype, *, plugins: list[str], say: Callable[[str], None]) -> None:
    target = target.resolve()
    check_empty(target)
    found, description = find_trained_model(run, plugins)
    for warning in found.warnings:
        say(warning)
    description.dtype = dtype
    try:
        staging = disk.begin(target)
        _write_weights(stored_tensors(found.directory, found.manifest), staging, dtype)
        description.save_pretrained(staging)
        _write_companions(found.manifest.metadata, staging, say)
        disk.commit(target)
    except OSError as error:
        raise RunError(f"{target} could not be written: {error}") from error
    finally:
        disk.discard(target)
    say(f"Exported step {found.manifest.step} to {target}.")


def _write_weights(source: SafetensorsSource, folder: Path, dtype: torch.dtype) -> None:
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in source.shapes.items()}
    parts: list[dict[str, int]] = [{}]
    for name, size in sizes.items():
        if parts[-1] and sum(parts[-1].values()) + size > FILE_BYTES:
            parts.append({})
        parts[-1][name] = size
    if len(parts) == 1:
        _write_file(folder / "model.safetensors", source, sizes, dtype)
        return
    weight_map = {}
    for number, part in enumerate(parts, 1):
        file = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
        _write_file(folder / file, source, part, dtype)
        weight_map.update(dict.fromkeys(part, file))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_file(path: Path, source: SafetensorsSource, sizes: dict[str, int], dtype: torch.dtype) -> None:
    """The safetensors library writes only tensors that are all in memory at once, so this streams the format."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, size in sizes.items():
        place = [offset, offset + size]
        header[name] = {"dtype": _SAFETENSORS_NAMES[dtype], "shape": source.shapes[name], "data_offsets": place}
        offset += size
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in sizes:
            tensor = source.read(name, source.shapes[name], Box.whole(source.shapes[name])).to(dtype)
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise UserError(f"{name} has values too large for {dtype}. Export in another dtype.")
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
    disk.sync(path)


def _write_companions(metadata: dict[str, Any], folder: Path, say: Callable[[str], None]) -> None:
    if metadata["generation"]:
        (folder / "generation_config.json").write_text(json.dumps(metadata["generation"], indent=2))
    if metadata["tokenizer"] not in (None, BYTES):
        try:
            load_tokenizer(metadata["tokenizer"]).save_pretrained(folder)
        except UserError:
            say(f"The export has no tokenizer: none could be loaded from {metadata['tokenizer']}.")
