"""Whether a job runs on GPUs, and which GPU each rank uses. Importing this loads neither torch nor DeepSpeed."""

import os
import socket
import sys
from pathlib import Path

from ds_tp.environment import Launch
from ds_tp.errors import UserError

SHARE_GPUS_HELP = "allow more ranks than GPUs, to rehearse a layout on NCCL; the timings mean nothing"
_SHARE_GPUS = "DS_TP_SHARE_GPUS"
_NO_GPUS = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES; the last is SLURM's
_DEVICE_FILES = Path("/dev")


def prefer_cpu_without_gpu() -> None:
    """Choose the CPU if there is no GPU, and refuse if there is one that CUDA cannot start.

    Call it before DeepSpeed is imported, which would otherwise warn on every rank.
    """
    import torch

    if os.environ.get("DS_ACCELERATOR", "cuda") != "cuda" or torch.accelerator.is_available():
        return
    sign = _sign_of_a_gpu()
    if sign and (torch.version.cuda or "DS_ACCELERATOR" in os.environ):
        raise UserError(
            f"{sign}, but CUDA does not start on {socket.gethostname()}: {_why_cuda_fails()}. "
            "To run on the CPU, set DS_ACCELERATOR=cpu."
        )
    if sign:
        print(f"WARNING: {sign}, but torch {torch.__version__} has no CUDA. This runs on the CPU.", file=sys.stderr)
    os.environ["DS_ACCELERATOR"] = "cpu"


def share_gpus() -> None:
    """Let this process, and the ranks that it starts, share a GPU with other ranks."""
    if runs_on_cpu():
        raise UserError("--share-gpus needs a GPU, and this run is on the CPU, where any number of ranks fit.")
    os.environ[_SHARE_GPUS] = "1"


def count_gpus() -> int:
    """The GPUs that ranks on this node can use. It is 0 for a run on the CPU."""
    import torch

    return 0 if runs_on_cpu() else torch.accelerator.device_count()


def check_ranks_fit(ranks: int) -> None:
    """Refuse a layout that this node's GPUs cannot hold."""
    if not _may_share() and 0 < (gpus := count_gpus()) < ranks:
        raise _too_many(ranks, gpus)


def claim_gpu(launch: Launch, gpus: int, chosen: int | None = None) -> int:
    """Choose this rank's GPU among the `gpus` that it sees. Call it before DeepSpeed and NCCL read the choice."""
    if gpus and launch.local_size > gpus and _may_share():
        _pose_as_a_host(launch)
    elif chosen is None and launch.local_rank >= gpus and not (gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ):
        raise _too_many(launch.local_size, gpus)  # unless the launcher shows each rank a GPU of its own
    index = launch.local_rank % gpus if chosen is None else chosen
    # DeepSpeed takes LOCAL_RANK for the device's index, and asserts that Open MPI's variable agrees.
    for name in {"LOCAL_RANK"} | {"OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys():
        os.environ[name] = str(index)
    return index


def _pose_as_a_host(launch: Launch) -> None:
    """Give this rank its own host ID. NCCL refuses two ranks on one GPU of a host, but links hosts by sockets."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{launch.rank}"
    if launch.local_size == launch.world_size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _may_share() -> bool:
    return os.environ.get(_SHARE_GPUS) == "1"


def runs_on_cpu() -> bool:
    prefer_cpu_without_gpu()
    return os.environ.get("DS_ACCELERATOR") == "cpu"


def _too_many(ranks: int, gpus: int) -> UserError:
    return UserError(
        f"This node is to run {ranks} ranks, and has {gpus} GPU{'s' * (gpus != 1)}. See docs/clusters.md for several "
        f"nodes. To rehearse the layout, give --share-gpus (or set {_SHARE_GPUS}=1), or set DS_ACCELERATOR=cpu."
    )


def _sign_of_a_gpu() -> str | None:
    import torch

    env, visible = os.environ, os.environ.get("CUDA_VISIBLE_DEVICES")
    if "DS_ACCELERATOR" in env:
        return "DS_ACCELERATOR is cuda"
    if visible in _NO_GPUS:
        return None
    if visible and "CROSS_RANK" not in env:  # DeepSpeed's launcher sets it on machines with no GPU too
        return f"CUDA_VISIBLE_DEVICES is {visible}"
    if "SLURM_JOB_ID" in env:  # the node's other GPUs are not this job's
        return "SLURM gave this job a GPU" if env.get("SLURM_GPUS_ON_NODE", "0") != "0" else None
    # The count comes from NVML, which answers even when the driver is too old for this CUDA.
    return "This node has a GPU" if any(_DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.device_count() else None


def _why_cuda_fails() -> str:
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return " ".join(str(error).split()).rstrip(".")
    return "torch finds no device"
