"""Opening and checking a run's model config and data, which needs no ranks."""

from dataclasses import dataclass
from typing import Any

from ds_tp import hub
from ds_tp.checkpoint.provenance import stored_config
from ds_tp.config import Config
from ds_tp.config.deepspeed.block import check_zero_with_experts
from ds_tp.data import Dataset, open_dataset
from ds_tp.data.sources.hf_datasets import Revisions
from ds_tp.export.tokenizer_files import stamp_of_files
from ds_tp.hf.config import read_generation_settings
from ds_tp.hf.config_checks import check_length
from ds_tp.hf.fields import HfConfig
from ds_tp.models.measure import shape_of
from ds_tp.sharding.shape import ModelShape, check_fit
from ds_tp.training.resume import (
    config_as_trained,
    open_datasets,
    resumed_metadata,
)


@dataclass(frozen=True)
class Inputs:
    hf_config: HfConfig
    shape: ModelShape
    dataset: Dataset
    held_out: Dataset | None
    notices: list[str]
    cache_format: int
    revisions: Revisions


def load_inputs(config: Config) -> Inputs:
    notices, resumed = list(config.notices), resumed_metadata(config)
    hf_config = config_as_trained(config.model, resumed, notices)
    shape = shape_of(hf_config)
    check_fit(shape, config.parallelism)
    if shape.experts and config.parallelism.ep * config.parallelism.tp > 1:
        check_zero_with_experts(config.deepspeed["zero_optimization"])
    too_long = check_length(config.data.seq_len, hf_config, shape)

    revisions: Revisions = dict(resumed.get("data_revisions", {}))  # A run stays on those that it began with.

    def dataset(path: str | None, cache_format: int) -> Dataset:
        model: dict[str, Any] = {"tokenizer": tokenizer_name(config), "vocab_size": shape.vocab}
        return open_dataset(config.data, **model, path=path, cache_format=cache_format, revisions=revisions)

    training, held_out, cache_format = open_datasets(dataset, config, resumed, notices)
    notices += dict.fromkeys([*training.notices, *(held_out.notices if held_out else ())])
    return Inputs(hf_config, shape, training, held_out, notices + too_long, cache_format, revisions)


def tokenizer_name(config: Config) -> str | None:
    return config.model.tokenizer or config.model.name_or_path


def provenance(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Describe a run for its checkpoints. A resume compares this, and an export rebuilds the model from it."""
    tokenizer = tokenizer_name(config)
    return {
        "config": config.to_dict(),
        "model": inputs.hf_config.to_dict(),
        "source": config.model.name_or_path and hub.absolute_name(config.model.name_or_path),
        "source_config": stored_config(config.model.name_or_path),
        "generation": read_generation_settings(config.model),
        "tokenizer": tokenizer and hub.absolute_name(tokenizer),
        "tokenizer_stamp": stamp_of_files(tokenizer),
        "stop_tokens": list(dict.fromkeys(inputs.dataset.stop_tokens)),
        "data_fingerprint": inputs.dataset.fingerprint,
        "data_revisions": inputs.revisions,
        "best_fit": inputs.dataset.is_best_fit,
        "cache_format": inputs.cache_format,
    }
