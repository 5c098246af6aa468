import os
from unittest import mock

import pytest

from ds_tp.comm import host


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [({}, 64, [8]), ({}, 4, [4]), ({"OMP_NUM_THREADS": "64"}, 64, [])],
    ids=["a whole node", "bound to a few cores", "set by the user"],
)
def test_eight_ranks_share_64_cores(monkeypatch, variables, allowed, threads):
    chosen = []
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(host.torch, "get_num_threads", lambda: allowed)
    monkeypatch.setattr(host.torch, "set_num_threads", chosen.append)
    with mock.patch.dict(os.environ, {"RANK": "0", "WORLD_SIZE": "16", "LOCAL_SIZE": "8"} | variables, clear=True):
        host.share_cores()
    assert chosen == threads
