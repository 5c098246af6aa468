"""The environment variables that describe this process's rank, as DeepSpeed's launcher, torchrun or srun sets them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int  # ranks on this node


def read_launch() -> Launch | None:
    """Read this process's place in its job. Return None if no launcher started it."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        # The deepspeed launcher sets only LOCAL_SIZE. On CPUs, Accelerate then sets the other to 1.
        local_size = int(env.get("LOCAL_SIZE") or env.get("LOCAL_WORLD_SIZE") or world_size)
        return Launch(rank, world_size, int(env.get("LOCAL_RANK", rank % local_size)), local_size)
    if "SLURM_STEP_NUM_TASKS" in env:  # set by srun, but not in the batch script around it
        local_size = per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
        return Launch(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), local_size)
    return None


def ranks_on_node() -> int:
    launch = read_launch()
    return launch.local_size if launch else 1


def export_launch(launch: Launch) -> None:
    """Set the variables that torch and DeepSpeed read, where the launcher has not."""
    env = os.environ
    env.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.world_size), LOCAL_RANK=str(launch.local_rank))
    env["LOCAL_WORLD_SIZE"] = str(launch.local_size)  # with RANK set, `read_launch` no longer asks SLURM
    if "SLURM_STEP_NODELIST" in env:
        is_one_node = launch.local_size == launch.world_size
        env.setdefault("MASTER_ADDR", LOOPBACK if is_one_node else first_host(env["SLURM_STEP_NODELIST"]))
        # Jobs and steps that share a node must not share a port.
        env.setdefault("MASTER_PORT", str(20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 10000))


def first_host(hosts: str) -> str:
    """Return the first host of a SLURM node list: `gpu03` for `gpu[03-05,9],login`.

    scontrol could expand the list, but a rank's container may not have it.
    """
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def per_node(counts: str) -> list[int]:
    """Expand SLURM's counts per node: `8(x2),4` gives `[8, 8, 4]`."""
    return [int(count) for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(nodes or 1))]


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the length of a block."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
