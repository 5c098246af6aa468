"""Whether a trainer's data has images. The engine is built before the first batch, and must know if the tower trains.

A run on text keeps the tower frozen, which saves its gradients and its optimizer state.
"""

import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ds_tp.integrations.trl_trainers import trl_trainer_of
from ds_tp.models.images.inputs import PIXELS


def has_image_data(trainer: Any) -> bool:
    """Judge by the names of the fields that reach the collator."""
    held_out = trainer.eval_dataset if isinstance(trainer.eval_dataset, Mapping) else {"": trainer.eval_dataset}
    is_trl = trl_trainer_of(type(trainer)) is not None
    datasets = (dataset for dataset in (trainer.train_dataset, *held_out.values()) if dataset is not None)
    names = {name for dataset in datasets for name in _field_names(dataset, may_read_stream=is_trl)}
    if is_trl:
        return bool(names & {PIXELS, "image", "images"})
    return PIXELS in names or (not trainer.args.remove_unused_columns and any("image" in name for name in names))


def _field_names(dataset: Any, *, may_read_stream: bool) -> Collection[str]:
    """The dataset's columns, and the fields of its first row, which a transform may have made from them."""
    columns = getattr(dataset, "column_names", None) or ()
    # A stream of the script's own may not start again. TRL has read its first row already.
    if isinstance(dataset, IterableDataset) and (columns or not (may_read_stream or hasattr(dataset, "column_names"))):
        return columns
    with _keeping_random_state():
        first = next(iter(dataset), None)
    return {*columns, *map(str, first if isinstance(first, Mapping) else ())}


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        yield
    random.setstate(of_python)
    np.random.set_state(of_numpy)
