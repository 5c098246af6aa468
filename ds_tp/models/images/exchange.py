"""Dividing a batch's images among the ranks, and sending each row of features to the rank that has its token.

A row travels along one axis at a time: dp, cp and then tp. Every rank plans all of it on the host.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.host import to_device
from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.comm.topology import Topology
from ds_tp.context_parallel.collator import Batch
from ds_tp.models.images.inputs import Images
from ds_tp.tensor_parallel.mappings import launch_async, leave_parallel


class Exchange:
    """The routes of one micro-batch's features.

    Attributes:
        local_images: the numbers of the images that this rank encodes.
        index: where the rows that `deliver` returns lie in this rank's hidden states.
    """

    def __init__(
        self, images: Images, costs: Sequence[float], batch: Batch, topology: Topology, *, sequence_parallel: bool
    ) -> None:
        dp_pg: Any = SimulatedGroup() if images.dp_ranks is None else topology.dp_pg
        self._groups, self._sequence_parallel = (dp_pg, topology.cp_pg, topology.tp_pg), sequence_parallel
        self._here = torch.tensor([[pg.rank()] for pg in self._groups])
        sizes = [pg.size() for pg in self._groups]
        encoders = torch.tensor(balanced_ranks(costs, math.prod(sizes)), dtype=torch.long)
        coordinates = torch.stack(torch.unravel_index(encoders, sizes))
        self.local_images = (coordinates == self._here).all(0).nonzero().flatten().tolist()

        # Both are [axes, rows]. Where another dp rank has the token, its cp and tp ranks do not matter here.
        self._sources = coordinates[:, images.numbers()]
        self._targets = torch.zeros_like(self._sources)
        if images.dp_ranks is not None:
            self._targets[0] = images.dp_ranks
        cp_ranks, index = _places(batch, images)
        shard = batch.input_ids.numel() // (topology.tp_pg.size() if sequence_parallel else 1)
        tp_ranks = index // shard if sequence_parallel else torch.full_like(index, topology.tp_pg.rank())
        self._targets[1:, self._targets[0] == dp_pg.rank()] = torch.stack([cp_ranks, tp_ranks])
        self.index = index[(cp_ranks == topology.cp_pg.rank()) & (tp_ranks == topology.tp_pg.rank())] % shard

    def deliver(self, features: Tensor) -> Tensor:
        """Take the rows of this rank's images, and return those of its tokens. Both are in the batch's order."""
        holders = self._sources.clone()
        for axis, pg in enumerate(self._groups):
            is_here = holders == self._here
            in_group = is_here[:axis].all(0) & is_here[axis + 1 :].all(0)
            if axis < 2 or self._sequence_parallel:  # or all tp ranks hold every token
                features = _send(features, holders[axis, in_group], self._targets[axis, in_group], pg)
            else:
                features = _replicate(features, holders[axis, in_group], pg)
            holders[axis] = self._targets[axis]
        return features


def balanced_ranks(costs: Sequence[float], ranks: int) -> list[int]:
    """A rank for each cost. From the highest cost down, each goes to the rank that has the least so far."""
    loads, chosen = [0.0] * ranks, [0] * len(costs)
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        chosen[number] = loads.index(min(loads))
        loads[chosen[number]] += costs[number]
    return chosen


def _places(batch: Batch, images: Images) -> tuple[Tensor, Tensor]:
    """For each image token of this dp rank: its cp rank, and its index among that rank's tokens."""
    rows, columns = ((batch.full_input_ids == images.token_id) & bool(images.tokens)).nonzero().T
    places, length = batch.split.columns().flatten().argsort()[columns], batch.split.local_shape[1]
    return places // length, rows * length + places % length


def _send(features: Tensor, holders: Tensor, targets: Tensor, pg: ProcessGroup) -> Tensor:
    """Move the group's rows from their holders to their targets."""
    if torch.equal(holders, targets):
        return features
    outgoing, incoming = targets[holders == pg.rank()], holders[targets == pg.rank()]
    sent, received = (peers.bincount(minlength=pg.size()).tolist() for peers in (outgoing, incoming))
    by_target = features.index_select(0, to_device(outgoing.argsort(stable=True), features.device))
    forth = partial(collectives.all_to_all, sent=sent, received=received, pg=pg)
    back = partial(collectives.all_to_all, sent=received, received=sent, pg=pg)
    by_holder = launch_async(by_target, forth, back)()
    return by_holder.index_select(0, to_device(incoming.argsort(stable=True).argsort(), features.device))


def _replicate(features: Tensor, holders: Tensor, pg: ProcessGroup) -> Tensor:
    """Give all the group's rows to each of its ranks. Their gradients are equal, so backward sends nothing."""
    if pg.size() == 1 or not len(holders):
        return features
    index = to_device((holders == pg.rank()).nonzero().flatten(), features.device)
    term = features.new_zeros(len(holders), features.shape[1]).index_copy(0, index, features)
    return leave_parallel(term, pg, "all_reduce")
