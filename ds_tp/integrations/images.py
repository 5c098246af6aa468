"""Whether a trainer's data has images. The engine is built before the first batch, and must know if the tower trains.

A run on text keeps the tower frozen, which saves its gradients and its optimizer state.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ds_tp.integrations.random_states import RandomStates
from ds_tp.integrations.trl_trainers import trl_trainer_of
from ds_tp.models.images.inputs import PIXELS

_CPU = torch.device("cpu")


def has_image_data(trainer: Any) -> bool:
    """Judge by the names of the fields that reach the collator."""
    held_out = trainer.eval_dataset if isinstance(trainer.eval_dataset, Mapping) else {"": trainer.eval_dataset}
    is_trl = trl_trainer_of(type(trainer)) is not None
    datasets = (dataset for dataset in (trainer.train_dataset, *held_out.values()) if dataset is not None)
    names = {name for dataset in datasets for name in _field_names(dataset, may_read_stream=is_trl)}
    reach_collator = is_trl or not trainer.args.remove_unused_columns
    return PIXELS in names or (reach_collator and bool(names & {"image", "images"}))


def _field_names(dataset: Any, *, may_read_stream: bool) -> Collection[str]:
    """The dataset's columns, and the fields of its first row, which a transform may have made from them."""
    columns = getattr(dataset, "column_names", None) or ()
    # A stream of the script's own may not start again. TRL has read its first row already.
    if isinstance(dataset, IterableDataset) and (columns or not (may_read_stream or hasattr(dataset, "column_names"))):
        return columns
    states = RandomStates.now(_CPU)
    first = next(iter(dataset), None)
    states.restore(_CPU)
    return {*columns, *map(str, first if isinstance(first, Mapping) else ())}
