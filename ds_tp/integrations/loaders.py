"""Data loaders that give every rank the same batches: those of all dp ranks together, as one process reads them."""

import math
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler
from transformers.trainer_utils import has_length

from ds_tp.comm.control import on_every_rank
from ds_tp.comm.topology import Topology
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.models.patching import mapped

_READERS: ContextVar[Topology | None] = ContextVar("readers", default=None)
_DONE = "done"
_SAME_DATA = "Every rank reads all the data, and the model splits each batch over dp."


def for_one_process(loader: DataLoader, factor: int, *, in_old_order: bool = False) -> DataLoader:
    """Return a copy of the loader whose batches are `factor` times as large.

    `in_old_order` is for a run that began when each dp rank had its own loader, so that it ends on the same samples.
    That order differs in two cases: samples were grouped by length for one rank's batch, and the shards of a stream
    were dealt out to the ranks.
    """
    _check_not_split(loader)
    loader = copy(loader)
    fields = vars(loader)  # DataLoader forbids setting most of them, and Accelerate builds a new one from them
    dataset: Any = loader.dataset
    fields["in_order"] = True  # the ranks wait for each other's batch anyway, so another order would gain nothing
    fields["collate_fn"] = partial(_collate, loader.collate_fn, len(dataset) if has_length(dataset) else None)
    if isinstance(seed_worker := loader.worker_init_fn, partial) and "rank" in seed_worker.keywords:
        fields["worker_init_fn"] = partial(seed_worker, rank=0)
    if in_old_order and is_dealt_out(dataset, factor) and loader.batch_size:
        fields["dataset"] = DealtOutStream(dataset, factor, loader.batch_size)
    if isinstance(loader.sampler, LengthGroupedSampler) and not in_old_order:
        fields["sampler"] = sampler = copy(loader.sampler)
        sampler.batch_size *= factor
    if loader.batch_size:
        fields["batch_size"] = size = loader.batch_size * factor
        fields["batch_sampler"] = BatchSampler(loader.sampler, size, loader.drop_last)
    elif isinstance(loader.batch_sampler, BatchRebalanceSampler):
        fields["batch_sampler"] = _rebalanced_for_one_process(loader.batch_sampler, factor)
    elif loader.batch_sampler is not None and factor > 1:
        fields["batch_sampler"] = _JoinedBatches(loader.batch_sampler, factor)
    return loader


@contextmanager
def reading_together(topology: Topology) -> Iterator[None]:
    """In this block, which all ranks must enter, the loaders give them all the same batches.

    Outside it they wait for no other rank, so a script may look at a batch on one rank alone.
    """
    outer = _READERS.set(topology)
    try:
        yield
    finally:
        _READERS.reset(outer)
    _agreed(_DONE, None, topology)  # meets any rank that has one more batch


def _check_not_split(loader: DataLoader) -> None:
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(each, DistributedSampler) and each.num_replicas > 1 for each in samplers):
        raise UserError(f"The loader has a DistributedSampler. Remove it. {_SAME_DATA}")
    if getattr(getattr(loader.dataset, "_distributed", None), "world_size", 1) > 1:
        raise UserError(f"The dataset comes from split_dataset_by_node. Remove that call. {_SAME_DATA}")


def _rebalanced_for_one_process(given: BatchRebalanceSampler, factor: int) -> BatchRebalanceSampler:
    """The Trainer makes this sampler for one of all the job's ranks."""
    sampler, size = copy(given), given.effective_batch_size // given.dp_size * factor  # it may be a script's subclass
    order = {"shuffle": given.shuffle, "seed": given.seed, "drop_last": given.drop_last}
    BatchRebalanceSampler.__init__(sampler, given.lengths, size, dp_size=1, grad_accum=given.grad_accum, **order)
    return sampler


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
    """A collated batch. Accelerate calls `to` in the rank's main process, where the ranks can compare their batches."""

    batch: Any
    dataset_length: int | None

    def pin_memory(self) -> "_HostBatch":
        return replace(self, batch=pin_memory(self.batch))

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        from accelerate.utils import send_to_device  # optional, and the mixin says so if it is missing

        topology = _READERS.get()
        batch = _agreed(self.dataset_length, self.batch, topology) if topology else self.batch
        return send_to_device(batch, device, non_blocking)


def _agreed(length: int | str | None, batch: Any, topology: Topology) -> Any:
    """Return the first rank's batch. Refuse datasets of different lengths, which would give different step counts."""
    if topology.all_equal((length, _with_image_checksums(batch)), "dp", "cp", "tp"):
        return batch
    if len(set(on_every_rank("Reading a batch", lambda: length))) > 1:
        raise UserError(
            "The ranks' datasets differ in length. Seed every shuffle, split and filter, and do not split the data "
            f"by rank. {_SAME_DATA}"
        )
    if topology.rank == 0:
        warnings.warn(
            "The ranks' batches differ, so all take the first rank's. After a shuffle with no seed, that only costs "
            "time. If your dataset splits itself by rank, turn that off, or the other ranks' data is never read.",
            stacklevel=1,
        )
    shared = [batch]
    dist.broadcast_object_list(shared)
    return shared[0]


def _with_image_checksums(batch: Any) -> Any:
    """The trainers that generate leave their images uncollated. Their `repr`, which ranks compare, is an address."""
    if not (pil := sys.modules.get("PIL.Image")):
        return batch
    return mapped(batch, pil.Image, lambda image: (image.size, zlib.crc32(image.tobytes())))


def _collate(collate: Callable[[Any], Any], dataset_length: int | None, samples: Any) -> _HostBatch:
    batch = collate(samples)
    return _HostBatch(_without_targets_of_left_padding(batch) if isinstance(batch, Mapping) else batch, dataset_length)


def _without_targets_of_left_padding(batch: Any) -> Any:
    """Remove the label that left padding would have to predict, before the Trainer counts the targets."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and isinstance(labels, Tensor) and mask.shape == labels.shape and mask.ndim == 2:
        is_first = (mask != 0) & ((mask != 0).cumsum(1) == 1)
        is_first[:, 0] = False
        batch["labels"] = labels.masked_fill(is_first, IGNORE_INDEX)
    return batch


def is_dealt_out(dataset: Any, ranks: int) -> bool:
    """Whether an earlier release dealt this stream's shards out to the ranks."""
    return getattr(dataset, "n_shards", 0) >= ranks > 1


class DealtOutStream(IterableDataset):
    """Yields a batch from each rank's shards in turn."""

    def __init__(self, dataset: Any, ranks: int, batch_size: int) -> None:
        self._parts, self._batch_size = [dataset.shard(ranks, rank) for rank in range(ranks)], batch_size

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            part.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        parts = list(map(iter, self._parts))
        while samples := list(chain.from_iterable(islice(part, self._batch_size) for part in parts)):
            yield from samples
