"""Keeping a job on one machine off the network. Its sockets take any caller, with no password."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ds_tp.environment import LOOPBACK, Launch

_INTERFACE = "lo"


@contextmanager
def listening_on_loopback(launch: Launch) -> Iterator[None]:
    """For the block in which this process joins its job. A job that is joined, or spans nodes, is left as it is."""
    env = os.environ
    meets_on_loopback = launch.local_size == launch.world_size and env.get("MASTER_ADDR") in (LOOPBACK, "localhost")
    store = None
    if not dist.is_initialized() and (meets_on_loopback or launch.world_size == 1):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            env.setdefault(name, _INTERFACE)
        if launch.world_size > 1 and launch.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _start_store(int(env["MASTER_PORT"]))
    yield
    del store  # torch's own now keeps the server alive


def _start_store(port: int) -> dist.TCPStore | None:
    """torch's store would listen on every interface, whatever MASTER_ADDR says. But it shares a server on its port."""
    with suppress(OSError):  # the port is taken, which the rendezvous will report
        listener = socket.create_server((LOOPBACK, port)).detach()
        return dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    return None
