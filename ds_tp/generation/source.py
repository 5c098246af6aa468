"""A model to generate from: a hub name, a model's folder, a run or one of its checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.reading import find_trained_model, stored_tensors
from ds_tp.checkpoint.series import list_checkpoints
from ds_tp.comm.topology import Topology
from ds_tp.config import ModelConfig, TensorParallelLinearMode
from ds_tp.models.description import description_from, import_plugins, read_description, read_generation_settings
from ds_tp.models.families import ModelDescription
from ds_tp.models.parallelize import parallelize
from ds_tp.models.weights import empty_model, first_weights
from ds_tp.tensor.shard import place_of
from ds_tp.tensor.source import TensorSource


class Source(NamedTuple):
    description: ModelDescription
    weights: TensorSource
    tokenizer: str | None
    eos_ids: list[int]

    def load(self, topology: Topology, mode: TensorParallelLinearMode | str, dtype: torch.dtype) -> nn.Module:
        """This rank's slices of the model; it reads no others."""
        from ds_tp.engine.allocate import allocate  # imports DeepSpeed, which only the ranks need

        model = parallelize(empty_model(self.description), topology, tp_mode=mode).requires_grad_(False)
        allocate(model, topology.device, dtype)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.weights.read(name, *place_of(parameter)).view_as(parameter))
        return model.to(topology.device).eval()  # moves the rotary tables


def locate(name: str, plugins: list[str], say: Callable[[str], None]) -> str:
    """For a run, its newest whole checkpoint: checked once, and the same for all ranks while the run goes on saving."""
    if not _is_trained(path := Path(name).expanduser()):
        return str(path) if path.is_dir() else name
    found, _ = find_trained_model(path, plugins)
    for warning in found.warnings:
        say(warning)
    return str(found.directory)


def open_source(location: str, plugins: list[str]) -> Source:
    """The model at what `locate` returned."""
    import_plugins(plugins)
    if _is_trained(path := Path(location)):
        manifest = read_manifest(path)
        saved = manifest.metadata
        # Not the config's own EOS: in a model made from overrides, that is a default that no data ever held.
        eos_ids = _eos_ids(saved["config"]["model"].get("overrides"), saved["generation"])
        return Source(description_from(saved["model"]), stored_tensors(path, manifest), saved["tokenizer"], eos_ids)
    model = ModelConfig(name_or_path=location)
    description = read_description(model)
    eos_ids = _eos_ids(read_generation_settings(model), description.to_dict())
    return Source(description, first_weights(model, description, seed=0), location, eos_ids)


def _is_trained(path: Path) -> bool:
    return path.is_dir() and (bool(list_checkpoints(path)) or not (path / "config.json").exists())


def _eos_ids(*settings: dict | None) -> list[int]:
    """Those of the first settings that name any."""
    for fields in filter(None, settings):
        if (ids := fields.get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []
