"""Everything that a run reads, opened and checked without starting a rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ds_tp.config import Config
from ds_tp.data import Dataset, open_dataset, sample_indices
from ds_tp.layout.fit import check_fit
from ds_tp.layout.shape import ModelShape
from ds_tp.models.description import read_description, read_generation_settings, shape_of
from ds_tp.models.families import ModelDescription


@dataclass(frozen=True)
class Inputs:
    description: ModelDescription
    shape: ModelShape
    dataset: Dataset
    held_out: Dataset | None
    notices: list[str]


def open_inputs(config: Config) -> Inputs:
    description = read_description(config.model)
    shape = shape_of(description)
    check_fit(shape, config.parallelism)

    def dataset(path: str) -> Dataset:
        return open_dataset(config.data, tokenizer=tokenizer_name(config), vocab_size=shape.vocab, path=path)

    training = dataset(config.data.path)
    held_out = dataset(config.data.eval_path) if config.data.eval_path else None
    notices = [*config.notices, *training.notices, *(held_out.notices if held_out else ())]
    if config.data.seq_len > description.max_position_embeddings:
        notices.append(
            f"data.seq_len is {config.data.seq_len}, beyond the model's "
            f"max_position_embeddings of {description.max_position_embeddings}."
        )
    return Inputs(description, shape, training, held_out, notices)


def step_order(config: Config, dataset: Dataset, step: int) -> np.ndarray:
    """The indices of a step's samples, for all dp ranks."""
    return sample_indices(step, config.batch_size, len(dataset), shuffle=config.data.shuffle, seed=config.train.seed)


def tokenizer_name(config: Config) -> str | None:
    return config.model.tokenizer or config.model.name_or_path


def provenance(config: Config, inputs: Inputs) -> dict[str, Any]:
    """What a checkpoint records of its run, for a resume to compare and for an export to rebuild."""
    tokenizer = tokenizer_name(config)
    return {
        "config": config.to_dict(),
        "model": inputs.description.to_dict(),
        "generation": read_generation_settings(config.model),
        "tokenizer": str(Path(tokenizer).resolve()) if tokenizer and Path(tokenizer).is_dir() else tokenizer,
        "data_fingerprint": inputs.dataset.fingerprint,
    }
