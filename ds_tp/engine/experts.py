"""Telling DeepSpeed which weights are experts.

DeepSpeed then reduces and partitions them over the ranks that hold the same experts. It still divides their gradients
by the size of dp x cp, as the scale of the loss expects.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.comm.topology import Topology
from ds_tp.sharding.placement import placement_of


def ep_of(parameter: Tensor) -> int:
    """The number of ranks over which this expert weight is sharded, or 0 for any other weight."""
    return placement.ep if (placement := placement_of(parameter)) else 0


def data_group_of(parameter: Tensor, topology: Topology) -> ProcessGroup:
    """The ranks that hold the same part of the weight, and train it on different tokens."""
    return topology.expert_groups(ep).data_pg if (ep := ep_of(parameter)) else topology.dp_cp_pg


def mark_experts(parameters: Iterable[Tensor], topology: Topology, ep: int) -> None:
    """Mark experts as DeepSpeed marks its own. Otherwise the first dp rank's would overwrite the others."""
    name, (ep_pg, data_pg) = expert_group_name(ep), topology.expert_groups(ep)
    groups._EXPERT_PARALLEL_GROUP[name], groups._EXPERT_DATA_PARALLEL_GROUP[name] = ep_pg, data_pg
    for parameter in filter(ep_of, parameters):
        parameter.__dict__.update(
            allreduce=False,
            group_name=name,
            # ZeRO-3 knows only the experts of DeepSpeed's AutoEP.
            ds_zero_placement_family="autoep_expert",
            ds_zero_partition_group_name=name,
            ds_zero_partition_process_group=data_pg,
        )


def is_marked(parameter: Tensor) -> bool:
    return hasattr(parameter, "group_name")


@contextmanager
def announcing_experts(model: nn.Module) -> Iterator[None]:
    """Add a dummy MoE layer while the engine is built. Below ZeRO-3, it looks for experts only if it finds one."""
    model.add_module("ds_tp_marker", _Marker())
    try:
        yield
    finally:
        del model.ds_tp_marker


class _Marker(MoE):
    num_experts = 0

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """The groups exist already."""


def expert_group_name(ep: int) -> str:
    return f"ep_size_{ep}"
