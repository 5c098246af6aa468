"""Where each rank stands in the pp x dp x cp x tp grid, and its process groups."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ds_tp.comm.control import all_equal
from ds_tp.conventions import AXES
from ds_tp.errors import UserError

_GRID_ORDER = ("pp", "dp", "cp", "tp")
# Their collectives get streams of high priority, so that they do not queue behind the matmuls that are to hide them.
_OVERLAPPED_AXES = ("tp", "cp", "ep")


class ExpertGroups(NamedTuple):
    ep_pg: ProcessGroup  # consecutive ranks of a stage, which together hold every expert
    data_pg: ProcessGroup  # the stage's ranks that hold the same experts


class Topology:
    """The rank grid, with tp fastest. Every rank of a started job must build it, with the same sizes."""

    def __init__(
        self, *, tp: int, pp: int, dp: int, cp: int, device: torch.device, timeout: timedelta, ep: int = 1
    ) -> None:
        self.world_size, self.rank = dist.get_world_size(), dist.get_rank()
        self._sizes = (pp, dp, cp, tp)
        if min(self._sizes) < 1 or math.prod(self._sizes) != self.world_size:
            raise UserError(
                f"tp {tp} x pp {pp} x dp {dp} x cp {cp} = {math.prod(self._sizes)} ranks, "
                f"but the world size is {self.world_size}."
            )
        self.device, self.timeout, self.expert_parallel_size = device, timeout, ep
        self.tensor_parallel_size, self.pipeline_parallel_size = tp, pp
        self.data_parallel_size, self.context_parallel_size = dp, cp
        self.pp_rank, self.dp_rank, self.cp_rank, self.tp_rank = map(int, np.unravel_index(self.rank, self._sizes))
        self._groups: dict[Any, ProcessGroup] = {}
        self.tp_pg, self.cp_pg, self.dp_pg, self.pp_pg = (self._along(axis) for axis in ("tp", "cp", "dp", "pp"))
        self.dp_cp_pg = self._along("dp", "cp")
        self.mp_pg = self._along("pp", "tp") if pp > 1 else self.tp_pg
        self._frozen = True

    def __setattr__(self, name: str, value: object) -> None:
        if getattr(self, "_frozen", False):
            raise AttributeError(f"A {type(self).__name__} cannot be changed; make another.")
        super().__setattr__(name, value)

    @property
    def sizes(self) -> dict[str, Any]:
        return dict(zip(_GRID_ORDER, self._sizes, strict=True))

    def expert_groups(self, ep: int) -> ExpertGroups:
        """The groups for experts. They are created on first use, so all ranks must call this in the same order."""
        if ("ep", ep) not in self._groups:
            grid = np.arange(self.world_size).reshape(self.pipeline_parallel_size, -1, ep)
            for kind, axis, members in (("ep", "ep", grid), ("edp", "dp", grid.swapaxes(1, 2))):
                size = members.shape[-1]
                self._groups[kind, ep] = (
                    _split_world(members.reshape(-1, size).tolist(), self.timeout, axis) if size > 1 else self._along()
                )
        return ExpertGroups(self._groups["ep", ep], self._groups["edp", ep])

    def all_equal(self, value: Any, *axes: str) -> bool:
        """Whether the ranks that differ from this one only on these axes hold the same value. All must call it."""
        here = zip(_GRID_ORDER, (self.pp_rank, self.dp_rank, self.cp_rank, self.tp_rank), strict=True)
        peers = np.arange(self.world_size).reshape(self._sizes)[*(slice(None) if a in axes else at for a, at in here)]
        return all_equal(value, peers.flatten().tolist(), self.timeout)

    def axis_of_group(self, group: ProcessGroup) -> str:
        """The axis that DeepSpeed's traffic on this group is metered under."""
        is_of_experts = any(key[0] in ("ep", "edp") and own is group for key, own in self._groups.items())
        return axis_of(group) if is_of_experts else self.axis_between(dist.get_process_group_ranks(group))

    def axis_between(self, ranks: Sequence[int]) -> str:
        """The axis under which DeepSpeed's traffic among these ranks is metered. cp counts as dp."""
        pp, dp, cp, _ = (len(set(coordinate)) > 1 for coordinate in np.unravel_index(ranks, self._sizes))
        return "dp" if dp or cp else "pp" if pp else "tp"

    def new_group(self, ranks: Sequence[int]) -> Any:
        """Like torch's `new_group`, which all ranks call alike, but all groups of one shape are made at once."""
        ranks = list(ranks)
        box = [sorted(set(coordinate.tolist())) for coordinate in np.unravel_index(ranks, self._sizes)]
        if math.prod(map(len, box)) != len(ranks):
            return dist.new_group(ranks, timeout=self.timeout)
        group = self._parallel_groups(self.axis_between(ranks), box)
        return group if self.rank in ranks else dist.GroupMember.NON_GROUP_MEMBER

    def _along(self, *axes: str) -> ProcessGroup:
        box = [range(size if axis in axes else 1) for axis, size in self.sizes.items()]
        return self._parallel_groups(axes[0] if axes else "alone", box)

    def _parallel_groups(self, axis: str, box: Sequence[Sequence[int]]) -> ProcessGroup:
        """This rank's group, of all that are shifted copies of a box in the grid. It is metered under `axis`."""
        spanned = {dim: tuple(coordinates) for dim, coordinates in enumerate(box) if len(coordinates) > 1}
        key = (axis, *spanned.items()) if spanned else "alone"
        if key not in self._groups:
            dims = list(spanned)
            grid = np.moveaxis(np.arange(self.world_size).reshape(self._sizes), dims, range(-len(dims), 0))
            planes = grid.reshape(-1, *(self._sizes[dim] for dim in dims))
            is_inside = np.zeros(planes.shape[1:], bool)
            is_inside[np.ix_(*spanned.values())] = True
            # Ranks outside the box form groups too, so that all ranks keep the same count of groups.
            members = [ranks for part in (is_inside, ~is_inside) for ranks in planes[:, part].tolist() if ranks]
            # The description names the axis to the meter, and in NCCL's own timeout messages.
            self._groups[key] = _split_world(members, self.timeout, axis if spanned else "alone")
        return self._groups[key]


def _split_world(members: list[list[int]], timeout: timedelta, description: str) -> Any:
    """Create these groups. With a bound device, `split_group` takes one communicator split, not one per group."""
    is_bound = dist.group.WORLD is not None and dist.group.WORLD.bound_device_id is not None
    options: dict[str, Any] = {"timeout": timeout, "group_desc": description}
    if description in _OVERLAPPED_AXES and dist.get_backend() == "nccl":
        options["pg_options"] = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options["pg_options"]._timeout = timeout  # or torch warns that the two differ
    # Before 2.14, torch names a split by how many groups this rank is in. Ranks may differ in that once a script has
    # made groups of its own, and only those raise the count.
    if is_bound and (torch.__version__ >= "2.14" or dist.get_pg_count() == 1):
        return dist.split_group(split_ranks=members, **options)
    if not is_bound and len(members) == dist.get_world_size():
        return dist.new_group([dist.get_rank()], use_local_synchronization=True, **options)
    return dist.new_subgroups_by_enumeration(members, **options)[0]


def axis_of(pg: ProcessGroup) -> str:
    """The axis that our traffic on this group is metered under. A group that we did not make counts as tp."""
    return pg.group_desc if pg.group_desc in AXES else "tp"
