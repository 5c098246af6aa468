"""The census of exports: a type's files go through our loader, a checkpoint and `export`, and back into transformers.

It starts no rank. The checkpoint is written here, since its format does not depend on the model.
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ds_tp.checkpoint.manifest import BUFFERS, MANIFEST, WEIGHTS, Manifest, file_checksum, file_name
from ds_tp.export.model import export
from ds_tp.hf.config import model_class_of
from ds_tp.models.recurrence import torch_form
from ds_tp.models.reference import logits_of
from ds_tp.models.weights import open_model
from ds_tp.probe.trial import undisturbed
from ds_tp.sharding.source import read_full
from tests.support.zoo import model_of


def export_problem(hf_config):
    """How the export of a tiny model differs from its source, trained, if it does."""
    with tempfile.TemporaryDirectory() as folder, undisturbed():
        source, checkpoint, out = (Path(folder, name) for name in ("source", "checkpoint", "out"))
        _write_source(hf_config, source)
        expected = _load(hf_config, source)
        # Moving a tensor's values about stands in for training, and is exact in any type.
        trained = [name for name, each in expected.named_parameters() if each.requires_grad][::2]
        for parameter in map(expected.get_parameter, trained):
            parameter.data = parameter.data.roll(1)
        _write_checkpoint(source, set(trained), checkpoint)
        export(checkpoint, out, None, plugins=[], say=lambda _: None)

        before, after = _contents(source), _contents(out)
        if keys := [key for key in before | after if before.get(key) != after.get(key)]:
            return f"{keys[0]} is {after.get(keys[0])}, and {before.get(keys[0])} in the source"
        loaded = _load(hf_config, out)
        state = loaded.state_dict()
        if names := [name for name, each in expected.state_dict().items() if not torch.equal(state[name], each)]:
            return f"{names[0]} has other values"
        return None if torch.equal(_logits(loaded), _logits(expected)) else "the logits differ"


def _write_source(hf_config, folder):
    """With its matrices in bf16 and the rest in fp32, as many published models have them."""
    model = model_of(hf_config)
    for parameter in (each for each in model.parameters() if each.ndim > 1 and each.requires_grad):
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)


def _write_checkpoint(source, trained, folder):
    model, weights = open_model(str(source))
    persistent = model.state_dict()
    parameters = {name: read_full(weights, name, tuple(each.shape)).float() for name, each in model.named_parameters()}
    parameters |= {name: parameters[name].roll(1) for name in trained}
    buffers = {
        name: read_full(weights, name, tuple(each.shape)) for name, each in model.named_buffers() if name in persistent
    }
    folder.mkdir()
    files = {}
    for kind, tensors in ((WEIGHTS, parameters), (BUFFERS, buffers)):
        save_file(tensors, path := folder / file_name(kind, 0))
        files[path.name] = {"holds": kind, "bytes": path.stat().st_size, "sha256": file_checksum(path)}
    shapes = {name: list(each.shape) for name, each in parameters.items()}
    writers = {name: [[0]] for name in buffers}
    manifest = Manifest(1, shapes, files, {}, None, 1.0, [], {}, writers, model.config.to_dict())
    (folder / MANIFEST).write_text(manifest.to_json())


def _contents(folder):
    """Each file's name, and each tensor's shape and type."""
    tensors = load_file(folder / "model.safetensors")
    return {path.name: "a file" for path in folder.iterdir()} | {
        key: f"{tensor.dtype}{list(tensor.shape)}" for key, tensor in tensors.items()
    }


def _load(hf_config, folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class_of(hf_config).from_pretrained(folder, dtype=torch.float32, **eager)


@torch.no_grad()
def _logits(model):
    tokens = torch.arange(24)[None]
    torch.manual_seed(0)
    with torch_form(model):
        return logits_of(model, tokens % 8, tokens)
