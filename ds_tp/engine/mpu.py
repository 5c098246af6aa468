"""The parallel context: a started job, its groups, and the model-parallel unit that DeepSpeed takes."""

import os
from dataclasses import dataclass
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.distributed import ProcessGroup

from ds_tp.comm.meter import naming_failures
from ds_tp.comm.topology import Topology
from ds_tp.config import Config
from ds_tp.engine.devices import claim_gpu, prefer_cpu_without_gpu
from ds_tp.engine.loopback import listening_on_loopback
from ds_tp.engine.traffic import meter_deepspeed
from ds_tp.engine.workarounds import count_every_shard_in_norms, without_shared_memory_op
from ds_tp.engine.wrappers import guard_wrappers
from ds_tp.environment import Launch, export_launch, read_launch
from ds_tp.errors import UserError


class ParallelContext(Topology):
    """Joins the job, if this process has not yet, and creates every group. All ranks must pass the same sizes."""

    def __init__(
        self,
        tensor_parallel_size: int,
        pipeline_parallel_size: int,
        data_parallel_size: int,
        context_parallel_size: int = 1,
        *,
        expert_parallel_size: int = 1,
        timeout_seconds: float = 600,
    ) -> None:
        timeout = timedelta(seconds=timeout_seconds)
        with naming_failures("Connecting the ranks"):
            super().__init__(
                tp=tensor_parallel_size,
                pp=pipeline_parallel_size,
                dp=data_parallel_size,
                cp=context_parallel_size,
                ep=expert_parallel_size,
                device=_join_job(timeout),
                timeout=timeout,
            )
        meter_deepspeed(self)
        guard_wrappers()
        count_every_shard_in_norms()

    @property
    def mpu(self) -> "ModelParallelUnit":
        return ModelParallelUnit(self)


def context_of(config: Config) -> ParallelContext:
    """Build the context for a resolved config."""
    layout, timeout = config.parallelism, config.train.timeout_seconds
    sizes = layout.tp, layout.pp, layout.dp or 1, layout.cp
    return ParallelContext(*sizes, expert_parallel_size=layout.ep, timeout_seconds=timeout)


def join_job(config: Config) -> None:
    """Connect the ranks without creating groups. Ranks that disagree on the layout would hang in creating them."""
    with naming_failures("Connecting the ranks"):
        _join_job(timedelta(seconds=config.train.timeout_seconds))


def world_size() -> int:
    """The job's size, whether or not this process has joined it."""
    if dist.is_initialized():
        return dist.get_world_size()
    launch = read_launch()
    return launch.world_size if launch else 1


def _join_job(timeout: timedelta) -> torch.device:
    accelerator = get_accelerator()
    alone = Launch(dist.get_rank(), dist.get_world_size(), 0, 1) if dist.is_initialized() else Launch(0, 1, 0, 1)
    launch = read_launch() or alone
    if not dist.is_initialized() and launch.world_size > 1:
        export_launch(launch)
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise UserError(f"WORLD_SIZE is {launch.world_size}, but {' and '.join(missing)} must be set too.")
    if accelerator.device_name() == "cpu":
        prefer_cpu_without_gpu()  # DeepSpeed also falls back to the CPU when CUDA is broken
        os.environ.setdefault("LOCAL_RANK", str(launch.local_rank))
    else:
        accelerator.set_device(claim_gpu(launch, accelerator.device_count(), _users_gpu()))
    backend = accelerator.communication_backend_name()
    with listening_on_loopback(launch), without_shared_memory_op():
        if not dist.is_initialized() and launch.world_size == 1:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    return torch.device(accelerator.current_device_name())


def _users_gpu() -> int | None:
    """The GPU that the user chose before joining the job. GPU 0 is current by default, so it does not count."""
    if not dist.is_initialized():
        return None
    if dist.group.WORLD and (bound := dist.group.WORLD.bound_device_id):
        return bound.index
    return get_accelerator().current_device() or None


@dataclass(frozen=True)
class ModelParallelUnit:
    """Our groups as DeepSpeed asks for them: its data group is dp x cp, and its model group is tp x pp.

    It must have no `get_sequence_*` method: DeepSpeed would rescale the gradients, and partition ZeRO-3 wrongly.
    """

    topology: Topology

    def get_data_parallel_group(self) -> ProcessGroup:
        return self.topology.dp_cp_pg

    def get_data_parallel_rank(self) -> int:
        return self.topology.dp_cp_pg.rank()

    def get_data_parallel_world_size(self) -> int:
        return self.topology.dp_cp_pg.size()

    def get_model_parallel_group(self) -> ProcessGroup:
        return self.topology.mp_pg

    def get_model_parallel_rank(self) -> int:
        return self.topology.mp_pg.rank()

    def get_model_parallel_world_size(self) -> int:
        return self.topology.mp_pg.size()

    def get_tensor_model_parallel_group(self) -> ProcessGroup:
        return self.topology.tp_pg

    def get_tensor_model_parallel_rank(self) -> int:
        return self.topology.tp_rank

    def get_tensor_model_parallel_world_size(self) -> int:
        return self.topology.tensor_parallel_size
