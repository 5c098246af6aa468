"""How long a collective takes among the ranks of one axis."""

import math
from typing import NamedTuple, Self

from ds_tp.planner.cluster import Cluster
from ds_tp.planner.traffic import ring_share


class GroupLink(NamedTuple):
    """A group of ranks, and the slowest link among them."""

    ranks: int
    bandwidth: float
    ring_bandwidth: float
    all_reduce_bandwidth: float
    latency: float
    skew: float
    overlap: float

    @classmethod
    def among(cls, cluster: Cluster, gpus: int, ranks: int, stride: int) -> Self:
        """For groups whose members lie `stride` apart in the rank grid."""
        node, link = cluster.gpus_per_node, cluster.inside
        ring = link.bandwidth
        if ranks > 1 and gpus > node and node % (ranks * stride):
            assert cluster.between is not None
            link = cluster.between
            # A ring leaves a node once, so its members there pool their network ports.
            pooled = link.bandwidth * max(1, min(ranks, node // stride))
            ring = max(link.bandwidth, min(ring, pooled))
        skew = link.skew if ranks > 1 else 0
        return cls(ranks, link.bandwidth, ring, ring * link.all_reduce_efficiency, link.latency, skew, link.overlap)

    def _start(self, calls: float, hops: int) -> float:
        return calls * (self.skew + hops * self.latency)

    def send(self, sent: float, calls: float = 1) -> float:
        return self._start(calls, 1) + sent / self.bandwidth if sent and self.ranks > 1 else 0

    def gather(self, whole: float, calls: float = 1) -> float:
        """An all-gather, or a reduce-scatter."""
        return self._start(calls, self.ranks - 1) + ring_share(self.ranks) * whole / self.ring_bandwidth

    def all_reduce(self, whole: float, calls: float = 1) -> float:
        hops = 2 * math.ceil(math.log2(self.ranks))  # up a tree, and down
        return self._start(calls, hops) + 2 * ring_share(self.ranks) * whole / self.all_reduce_bandwidth

    def exposed(self, transfer: float, compute: float) -> float:
        """What is left of a transfer that runs beside some compute."""
        return transfer - self.overlap * min(transfer, compute)
