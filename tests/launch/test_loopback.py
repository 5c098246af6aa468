"""A job on one machine cannot be reached from another."""

import importlib
import os
from ipaddress import ip_address
from unittest import mock

import psutil
import torch.distributed as dist

import ds_tp.integrations
from ds_tp.engine.loopback import listening_on_loopback
from ds_tp.environment import Launch
from tests.support.ranks import SHARED, free_port
from tests.support.tiny import shared_context


def _listeners():
    return [tuple(each.laddr) for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]


def _own_listeners():
    shared_context({"tp": 2})
    return _listeners(), int(os.environ["MASTER_PORT"])


def test_the_store_and_the_groups_listen_on_the_loopback_alone():
    (first, port), (second, _) = SHARED.run(2, _own_listeners)
    assert ("127.0.0.1", port) in first
    assert all(ip_address(host).is_loopback for host, _ in first + second)


def test_a_store_that_others_make_later_listens_on_the_loopback_too():
    port = free_port()
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.object(dist, "is_initialized", lambda: False):
        importlib.reload(ds_tp.integrations)
        theirs = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True)
        with listening_on_loopback(Launch(0, 2, 0, 2)):
            assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert [host for host, at in _listeners() if at == theirs.port] == ["127.0.0.1"]


def test_under_torchrun_the_groups_take_the_loopback_whatever_the_host_is_called():
    variables = {"MASTER_ADDR": "node-7", "TORCHELASTIC_RUN_ID": "none"}
    with mock.patch.dict(os.environ, variables, clear=True), listening_on_loopback(Launch(1, 2, 1, 2)):
        assert os.environ["GLOO_SOCKET_IFNAME"] == os.environ["NCCL_SOCKET_IFNAME"] == "lo"


def test_a_job_on_several_nodes_is_left_alone():
    variables = {"MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables, clear=True), listening_on_loopback(Launch(0, 4, 0, 2)):
        assert dict(os.environ) == variables
