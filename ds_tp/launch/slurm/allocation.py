"""How a layout's ranks are spread over nodes: in a job to be asked for, or in the one that is running."""

import os
from typing import NamedTuple

from ds_tp.config import ParallelismConfig
from ds_tp.environment import per_node


class Allocation(NamedTuple):
    ranks: int
    gpus_per_node: int  # one rank each; with 0, SLURM spreads the ranks over whatever CPUs are free
    cpus_per_rank: int

    @property
    def task_options(self) -> list[str]:
        """What both sbatch and srun are told. Some releases of srun do not inherit --cpus-per-task."""
        options = [f"--ntasks={self.ranks}", f"--cpus-per-task={self.cpus_per_rank}"]
        if self.gpus_per_node:
            options += [f"--nodes={self.ranks // self.gpus_per_node}", f"--ntasks-per-node={self.gpus_per_node}"]
        return options

    @property
    def job_options(self) -> list[str]:
        # Not --gpus-per-task, which would hide a node's other GPUs from a rank, and so from NCCL.
        return self.task_options + ([f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else [])


def ranks_per_node(ranks: int, tp: int, gpus: int) -> int:
    """The most that fill all nodes alike and, if a node can hold one, split no tp group. 0 without GPUs."""
    even = [count for count in range(1, gpus + 1) if ranks % count == 0]
    return max([count for count in even if count % tp == 0] or even, default=0)


def in_this_job(layout: ParallelismConfig, wants_gpus: bool) -> Allocation | None:
    """The layout within the running batch job's allocation, or None if that is too small."""
    env, ranks = os.environ, layout.world_size
    nodes, gpus = int(env["SLURM_JOB_NUM_NODES"]), int(env.get("SLURM_GPUS_ON_NODE", 0))
    if not wants_gpus:
        tasks = sum(per_node(env["SLURM_TASKS_PER_NODE"]))
        if layout.dp is None and "SLURM_NTASKS" in env:
            ranks *= max(1, tasks // ranks)
        return Allocation(ranks, 0, int(env.get("SLURM_CPUS_PER_TASK", 1))) if ranks <= tasks else None
    if layout.dp is None:
        ranks *= max(1, nodes * gpus // ranks)
    each, cpus = ranks_per_node(ranks, layout.tp, gpus), min(per_node(env["SLURM_JOB_CPUS_PER_NODE"]))
    return Allocation(ranks, each, cpus // each) if ranks <= nodes * each and each <= cpus else None
