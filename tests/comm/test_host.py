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
