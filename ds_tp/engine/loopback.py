"""Keeping a single-machine job off the network. Its sockets accept any caller, with no password."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ds_tp.environment import LOOPBACK, Launch, read_launch

_INTERFACE = "lo"
_stores: list[dist.TCPStore] = []  # each keeps its server alive until torch's own store shares it


@contextmanager
def listening_on_loopback(launch: Launch) -> Iterator[None]:
    """Join the job inside this block to keep its sockets on loopback. A job that spans nodes is not changed."""
    _prepare(launch)
    try:
        yield
    finally:
        _stores.clear()


def prepare_for_others_to_join() -> None:
    """Do the same for code that joins the job before ds_tp does, such as transformers' `TrainingArguments`."""
    if launch := read_launch():
        _prepare(launch)


def _prepare(launch: Launch) -> None:
    env = os.environ
    meets_on_loopback = env.get("MASTER_ADDR") in (LOOPBACK, "localhost")
    # torchrun gives the host's name, but unlike a launch by hand, it always says how many ranks are on this node.
    is_local = launch.local_size == launch.world_size and (meets_on_loopback or "TORCHELASTIC_RUN_ID" in env)
    if not (is_local or launch.world_size == 1):
        return
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # each new group opens sockets, in a joined job too
        env.setdefault(name, _INTERFACE)
    hosts_store = launch.rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not dist.is_initialized()
    if hosts_store and meets_on_loopback and "MASTER_PORT" in env:
        _start_store(int(env["MASTER_PORT"]))


def _start_store(port: int) -> None:
    """Start the store's server on loopback, for torch to share. torch would listen on every interface."""
    with suppress(OSError):  # The port is ours already, or another's, which the rendezvous will report.
        listener = socket.create_server((LOOPBACK, port)).detach()
        store = dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
        _stores.append(store)
