"""Data loaders that give every rank the batches of one process: those of all dp ranks, together."""

import math
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data._utils.pin_memory import pin_memory
from transformers.trainer_pt_utils import LengthGroupedSampler

from ds_tp.comm.control import all_equal
from ds_tp.conventions import IGNORE_INDEX


def for_one_process(loader: DataLoader, factor: int, timeout: timedelta) -> DataLoader:
    """A copy of the loader whose batches are `factor` times as large, and the same on all ranks."""
    loader = copy(loader)
    fields = vars(loader)  # DataLoader forbids setting most of them, and Accelerate builds a new one from them
    fields["collate_fn"] = partial(_collate, loader.collate_fn, timeout)
    if isinstance(seed_worker := loader.worker_init_fn, partial) and "rank" in seed_worker.keywords:
        fields["worker_init_fn"] = partial(seed_worker, rank=0)
    if isinstance(loader.sampler, LengthGroupedSampler):
        fields["sampler"] = sampler = copy(loader.sampler)
        sampler.batch_size *= factor
    if loader.batch_size:
        fields["batch_size"] = size = loader.batch_size * factor
        fields["batch_sampler"] = BatchSampler(loader.sampler, size, loader.drop_last)
    elif loader.batch_sampler is not None and factor > 1:
        fields["batch_sampler"] = _JoinedBatches(loader.batch_sampler, factor)
    return loader


@dataclass(frozen=True)
class _JoinedBatches:
    batch_sampler: Any  # Accelerate and the Trainer find it by this name, to tell it the epoch
    factor: int

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while joined := list(chain.from_iterable(islice(batches, self.factor))):
            yield joined

    def __len__(self) -> int:
        return math.ceil(len(self.batch_sampler) / self.factor)


@dataclass(frozen=True)
class _HostBatch:
    """A collated batch. Accelerate calls `to` in the rank's main process, which is where ranks can compare batches."""

    batch: Any
    timeout: timedelta

    def pin_memory(self) -> "_HostBatch":
        return replace(self, batch=pin_memory(self.batch))

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        """Where the ranks differ, as after a shuffle with no seed, all take the first rank's batch."""
        shared = [self.batch]
        if not all_equal(self.batch, range(dist.get_world_size()), self.timeout):
            dist.broadcast_object_list(shared)
        return send_to_device(shared[0], device, non_blocking)


def _collate(collate: Callable[[Any], Any], timeout: timedelta, samples: Any) -> _HostBatch:
    batch = collate(samples)
    return _HostBatch(_without_targets_of_left_padding(batch) if isinstance(batch, Mapping) else batch, timeout)


def _without_targets_of_left_padding(batch: Any) -> Any:
    """Padding predicts nothing, so a row's first token is no target. It must go before the Trainer counts them."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.shape == labels.shape and mask.ndim == 2:
        is_first = (mask != 0) & ((mask != 0).cumsum(1) == 1)
        is_first[:, 0] = False
        batch["labels"] = labels.masked_fill(is_first, IGNORE_INDEX)
    return batch
