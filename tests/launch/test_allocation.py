import os
from unittest import mock

import pytest

from ds_tp.config import ParallelismConfig
from ds_tp.launch.slurm import Allocation, in_this_job, ranks_per_node


@pytest.mark.parametrize(
    ("ranks", "tp", "gpus", "expected"),
    [(16, 4, 8, 8), (2, 2, 8, 2), (12, 2, 8, 6), (24, 3, 8, 6), (16, 16, 8, 8), (11, 1, 8, 1), (16, 4, 0, 0)],
)
def test_nodes_are_filled_alike_and_hold_whole_tp_groups(ranks, tp, gpus, expected):
    assert ranks_per_node(ranks, tp, gpus) == expected


TWO_GPU_NODES = {"JOB_NUM_NODES": "2", "GPUS_ON_NODE": "8", "JOB_CPUS_PER_NODE": "64(x2)"}


@pytest.mark.parametrize(
    ("job", "layout", "wants_gpus", "expected"),
    [
        ({"TASKS_PER_NODE": "1"}, {"tp": 2}, False, None),
        ({"TASKS_PER_NODE": "8"}, {"tp": 2}, False, Allocation(2, 0, 1)),
        ({"TASKS_PER_NODE": "8", "NTASKS": "8", "CPUS_PER_TASK": "2"}, {"tp": 2}, False, Allocation(8, 0, 2)),
        ({"JOB_CPUS_PER_NODE": "64"}, {"tp": 2}, True, None),
        (TWO_GPU_NODES, {"tp": 4}, True, Allocation(16, 8, 8)),
        (TWO_GPU_NODES, {"tp": 4, "dp": 1}, True, Allocation(4, 4, 16)),
        (TWO_GPU_NODES, {"tp": 4, "dp": 8}, True, None),
        (TWO_GPU_NODES | {"JOB_CPUS_PER_NODE": "1(x2)"}, {"tp": 4}, True, None),
    ],
)
def test_a_running_job_is_used_only_if_it_is_large_enough(job, layout, wants_gpus, expected):
    variables = {f"SLURM_{name}": value for name, value in ({"JOB_NUM_NODES": "1"} | job).items()}
    with mock.patch.dict(os.environ, variables, clear=True):
        assert in_this_job(ParallelismConfig(**layout), wants_gpus) == expected
