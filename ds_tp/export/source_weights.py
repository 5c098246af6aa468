"""What an export takes from the weights that training started from, if they are on this node."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ds_tp import hub
from ds_tp.checkpoint.provenance import Origin
from ds_tp.errors import UserError
from ds_tp.export.config_json import reads_as
from ds_tp.hf.conversion import StoredForm
from ds_tp.models.spec import find_layers
from ds_tp.models.weights import PretrainedWeights, open_files
from ds_tp.sharding.source import read_whole

_SAMPLED = 1024


def source_weights(source: str | None, model: Any) -> PretrainedWeights | None:
    """Nothing is downloaded."""
    folder = hub.local_folder(source) if source else None
    if folder is None or not hub.has_weights(folder):
        return None
    try:
        return PretrainedWeights(open_files(hub.weight_files(str(folder)), str(source)), model)
    except UserError:  # it may have changed since; an export needs only the checkpoint
        return None


def source_dtype(origin: Origin) -> torch.dtype:
    """The one that the source's config.json declares. It is fp32 if none is, or if the weights began at random."""
    blocks = origin.source_config, origin.source_config.get("text_config") or {}
    names = (block.get(key) for block in blocks for key in ("dtype", "torch_dtype"))
    name = next((name for name in names if name in ("float32", "bfloat16", "float16")), None)
    return getattr(torch, name) if name and not origin.is_from_scratch else torch.float32


def tower_names(model: Any) -> set[str]:
    """The parameters of a multimodal model that lie outside its text decoder and its head."""
    if model.config.get_text_config(decoder=True) is model.config:
        return set()
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    text = {parameter for part in parts for parameter in part.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter not in text}


def source_keys(form: StoredForm, source: PretrainedWeights, model: Any) -> dict[str, str]:
    """For each key that the export gets, the one in `form` that holds its values.

    The source may leave out a prefix, store a tied weight under each of its names, or not store a table that is
    computed. If it lacks anything else, transformers' own keys are taken, since a mix of the two may not load.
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
    """The source's tensors that transformers skips, such as the multi-token prediction that servers use for drafts."""
    if any(source.shapes.get(name, each.shape) != each.shape for name, each in model.named_parameters()):
        return []  # they would not fit the model any more
    if reads_as(origin.source_config, origin.hf_config):
        return source.unused_keys
    # Under other settings, any other one may be a stale table, or a layer that was cut off.
    skipped = model._keys_to_ignore_on_load_unexpected or ()
    keys = filter(re.compile(rf"\bmtp|layers\.{len(find_layers(model))}\.").search, source.unused_keys)
    return [key for key in keys if any(re.search(pattern, key) for pattern in skipped)]


def unrounded(tensor: Tensor, name: str, source: PretrainedWeights) -> Tensor:
    """A 16-bit run holds frozen weights in 16 bits only. If `tensor` is the source's, so rounded, that is returned."""
    if not tensor.is_floating_point():
        return tensor
    sample = tensor.flatten()[:_SAMPLED]  # shows a trained weight, for which the source need not be read
    dtypes = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(sample.to(dtype).to(sample), sample)]
    if not dtypes or source.shapes.get(name) != tensor.shape:
        return tensor
    original = read_whole(source, name, tuple(tensor.shape))
    return original if any(torch.equal(original.to(dtype).to(tensor), tensor) for dtype in dtypes) else tensor
