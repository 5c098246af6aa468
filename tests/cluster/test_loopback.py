"""A job on one machine cannot be reached from another."""

import os
from ipaddress import ip_address
from unittest import mock

import psutil

from ds_tp.engine.loopback import listening_on_loopback
from ds_tp.environment import Launch
from tests.ranks import SHARED
from tests.tiny import shared_context


def _own_listeners():
    shared_context({"tp": 2})
    sockets = psutil.Process().net_connections("tcp")
    return [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN], int(os.environ["MASTER_PORT"])


def test_the_store_and_the_groups_listen_on_the_loopback_alone():
    (first, port), (second, _) = SHARED.run(2, _own_listeners)
    assert ("127.0.0.1", port) in first
    assert all(ip_address(host).is_loopback for host, _ in first + second)


def test_a_job_on_several_nodes_is_left_alone():
    variables = {"MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables, clear=True), listening_on_loopback(Launch(0, 4, 0, 2)):
        assert dict(os.environ) == variables
