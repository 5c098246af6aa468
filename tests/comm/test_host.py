import os
from unittest import mock

import pytest
import torch

from ds_tp.comm import host
from tests.support.ranks import run_ranks


def _threads_after_sharing(variables, threads_before):
    os.environ.pop("OMP_NUM_THREADS")
    os.environ.update(WORLD_SIZE="16", LOCAL_SIZE="8", **variables)
    torch.set_num_threads(threads_before)
    with mock.patch("psutil.cpu_count", return_value=64):
        host.share_cores()
    return torch.get_num_threads()


@pytest.mark.parametrize(
    ("variables", "before", "after"),
    [({}, 64, 8), ({}, 4, 4), ({"OMP_NUM_THREADS": "64"}, 64, 64)],
    ids=["a whole node", "bound to a few cores", "set by the user"],
)
def test_eight_ranks_share_64_cores(variables, before, after):
    assert run_ranks(1, _threads_after_sharing, variables, before) == [after]


_V2 = {"memory.max": "max", "memory.current": "600", "memory.stat": "anon 450\nactive_file 100\ninactive_file 50"}
_V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "600", "memory.stat": "total_inactive_file 50"}


@pytest.mark.parametrize(
    ("membership", "folders", "expected"),
    [
        ("0::/job/step", {"job": _V2 | {"memory.max": "1000"}, "job/step": _V2}, 550),
        ("4:memory:/docker/abc\n3:cpuset:/\n0::/", {"memory": _V1}, 450),
        ("0::/job", {"job": _V2}, 10_000),
        (None, {}, 10_000),
    ],
    ids=["a limit on the parent", "v1 in a container", "no limit", "no cgroups"],
)
def test_available_memory_is_the_least_under_any_limit(tmp_path, monkeypatch, membership, folders, expected):
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(content + "\n")
    if membership:
        (tmp_path / "membership").write_text(membership + "\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(available=10_000))
    assert host.available_host_bytes() == expected
