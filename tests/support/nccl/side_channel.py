"""Datagrams on loopback, in which the ranks tell each other what they are about to launch.

The checker compares notes before every collective. With gloo's own all-gather, that took longer than the collectives.
"""

import json
import socket
from collections import Counter
from functools import cache

import torch.distributed as dist


class _SideChannel:
    def __init__(self, world):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        store = dist.PrefixStore("side channel", world.get_group_store())
        store.set(str(world.rank()), str(self._socket.getsockname()[1]))
        self._address_of = cache(lambda rank: ("127.0.0.1", int(store.get(str(rank)))))
        self._rounds, self._arrived = Counter(), {}

    def all_gather(self, value, group, timeout):
        self._rounds[group.group_name] += 1
        this_round, ranks = (group.group_name, self._rounds[group.group_name]), dist.get_process_group_ranks(group)
        message = json.dumps([*this_round, dist.get_rank(), value]).encode()
        for rank in ranks:
            self._socket.sendto(message, self._address_of(rank))
        self._socket.settimeout(timeout.total_seconds())
        while any((*this_round, rank) not in self._arrived for rank in ranks):
            *key, received = json.loads(self._socket.recv(2**16))
            self._arrived[*key] = received
        return [self._arrived.pop((*this_round, rank)) for rank in ranks]


_channel_of = cache(_SideChannel)


def all_gather_json(value, group, timeout):
    """Return each rank's value, once all ranks of the group have called this. Raises `TimeoutError` if one does not."""
    if dist.get_world_size(group) == 1:
        return [value]
    return _channel_of(dist.group.WORLD).all_gather(value, group or dist.group.WORLD, timeout)
