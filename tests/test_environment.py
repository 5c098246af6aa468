import os
from unittest import mock

import pytest

from ds_tp.environment import Launch, export_launch, first_host, per_node, read_launch

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "node[3-5]",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # a batch script, outside srun
        ({"RANK": "3", "WORLD_SIZE": "4"}, Launch(3, 4, 3, 4)),
        ({"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}, Launch(3, 4, 1, 2)),
        ({"RANK": "3", "WORLD_SIZE": "4", "LOCAL_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, Launch(3, 4, 1, 2)),
        (SRUN, Launch(9, 10, 1, 2)),
        (SRUN | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, Launch(3, 4, 1, 2)),  # torchrun under srun
    ],
)
def test_each_launcher_is_read(variables, launch):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert read_launch() == launch


def test_srun_ranks_meet_on_the_first_node_at_a_port_of_their_step():
    ports = set()
    for step in ({}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"}):
        with mock.patch.dict(os.environ, SRUN | step, clear=True):
            export_launch(read_launch())
            assert (os.environ["MASTER_ADDR"], read_launch()) == ("node3", Launch(9, 10, 1, 2))
            ports.add(os.environ["MASTER_PORT"])
    assert len(ports) == 3


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a-1", "a-1"), ("b,a[1-2]", "b"), ("gpu[03-05,9],login", "gpu03"), ("r[2,4]n[08-10]", "r2n08")],
)
def test_the_first_host_is_read_without_scontrol(hosts, first):
    assert first_host(hosts) == first


def test_slurm_counts_are_written_out():
    assert per_node("16(x2),4,1(x3)") == [16, 16, 4, 1, 1, 1]
