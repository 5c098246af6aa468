"""The order of samples in a run whose checkpoints record none, so that it ends on the samples that it began with.

There each dp rank had a loader of its own. That gave another order than one process's in two cases: samples were
grouped by length for one rank's batch, and the shards of a stream were dealt out to the ranks.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import IterableDataset


def is_dealt_out(dataset: Any, ranks: int) -> bool:
    return getattr(dataset, "n_shards", 0) >= ranks > 1


class DealtOutStream(IterableDataset):
    """A batch from each rank's shards in turn."""

    def __init__(self, dataset: Any, ranks: int, batch_size: int) -> None:
        self._parts, self._batch_size = [dataset.shard(ranks, rank) for rank in range(ranks)], batch_size

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts:
            part.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        parts = list(map(iter, self._parts))
        while samples := list(chain.from_iterable(islice(part, self._batch_size) for part in parts)):
            yield from samples
