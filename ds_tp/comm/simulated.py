"""Ranks as threads of one process, for a check that must not wait for a job and cannot hang one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Mailboxes = dict[tuple[int, int], SimpleQueue[Tensor | None]]

_PATIENCE_SECONDS = 120


class PeerGone(RuntimeError):
    """A rank waited for one that had failed or ended."""


class SimulatedGroup:
    """Stands in for a process group in `collectives`, without overlap. By default it has only this rank."""

    group_desc = "tp"

    def __init__(self, members: Sequence[int] = (0,), rank: int = 0, mailboxes: Mailboxes | None = None) -> None:
        self._members, self._rank, self._mailboxes = list(members), rank, mailboxes or {}

    def size(self) -> int:
        return len(self._members)

    def rank(self) -> int:
        return self._members.index(self._rank)

    def all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        tensor.copy_(torch.stack(self._exchange(tensor)).sum(0))
        return lambda: tensor

    def all_gather(self, shard: Tensor) -> Callable[[], Tensor]:
        full = torch.cat(self._exchange(shard))
        return lambda: full

    def reduce_scatter(self, shard: Tensor, full: Tensor) -> Callable[[], Tensor]:
        shard.copy_(torch.stack(self._exchange(full)).sum(0).chunk(self.size())[self.rank()])
        return lambda: shard

    def send_recv(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> Callable[[], None]:
        for tensor, peer in outgoing:
            self._mailboxes[self._rank, self._members[peer]].put(tensor.detach().clone())
        for tensor, peer in incoming:
            try:
                received = self._mailboxes[self._members[peer], self._rank].get(timeout=_PATIENCE_SECONDS)
            except Empty:
                raise TimeoutError("a simulated rank timed out waiting for its peer") from None
            if received is None:
                raise PeerGone("the ranks did not make the same collectives")
            if received.shape != tensor.shape:
                raise RuntimeError(f"a rank sent {tuple(received.shape)}, where {tuple(tensor.shape)} was expected")
            tensor.copy_(received)
        return lambda: None

    def _exchange(self, tensor: Tensor) -> list[Tensor]:
        peers = [peer for peer in range(self.size()) if peer != self.rank()]
        terms = [tensor.detach() if peer == self.rank() else torch.empty_like(tensor) for peer in range(self.size())]
        self.send_recv([(tensor, peer) for peer in peers], [(terms[peer], peer) for peer in peers])
        return terms


class SimulatedTopology(NamedTuple):
    """The parts of a `Topology` that sharding a model needs."""

    tp_pg: Any = SimulatedGroup()
    cp_pg: Any = SimulatedGroup()
    pp_rank: int = 0
    dp_rank: int = 0
    device: torch.device = torch.device("cpu")

    @property
    def tensor_parallel_size(self) -> int:
        return self.tp_pg.size()

    def all_equal(self, _value: Any, *_axes: str) -> bool:
        return True

    def expert_groups(self, _ep: int) -> tuple[Any, Any]:
        return SimulatedGroup(), SimulatedGroup()


def simulate(tp: int, cp: int, function: Callable[[Any], Result]) -> list[Result]:
    """Run `function(topology)` on a thread for each rank of a grid. If any fail, raise the root cause."""
    ranks = range(tp * cp)
    mailboxes: Mailboxes = {(a, b): SimpleQueue() for a in ranks for b in ranks}

    def run(rank: int) -> Result:
        tp_pg = SimulatedGroup(ranks[rank - rank % tp :][:tp], rank, mailboxes)
        try:
            return function(SimulatedTopology(tp_pg, SimulatedGroup(ranks[rank % tp :: tp], rank, mailboxes)))
        finally:
            for peer in ranks:
                mailboxes[rank, peer].put(None)

    with ThreadPoolExecutor(len(ranks), "ds_tp probe") as threads:
        futures = [threads.submit(run, rank) for rank in ranks]
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, PeerGone))
    return [future.result() for future in futures]
