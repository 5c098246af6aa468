"""Gathering what each rank measured in a step, to find where the time went and which rank was slowest."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist

from ds_tp.comm import collectives
from ds_tp.comm.meter import ROLLOUT, TRAINING_PHASES, naming_failures
from ds_tp.config import ParallelismConfig
from ds_tp.conventions import WORK_KINDS

WIRE_AXES = ("tp", "cp", "dp", "ep")  # what a rank waits for on pp is the bubble
_WAIT_BINS = 32

Ranks = Mapping[str, np.ndarray]
"""For each measurement, an array whose first index is the rank."""


def binned(waits: Sequence[float]) -> np.ndarray:
    """Fold an axis's waits into a fixed number of sums. A group's ranks make the same calls, so their bins match."""
    return np.bincount(np.arange(len(waits)) % _WAIT_BINS, waits, _WAIT_BINS)


def gather(local: Mapping[str, float | np.ndarray], device: torch.device) -> Ranks:
    """Gather every rank's values in one collective. All ranks must call it, with the same names and sizes."""
    values = [np.atleast_1d(value) for value in local.values()]
    flat = torch.from_numpy(np.concatenate(values, dtype=np.float64)).to(device)
    table = flat.repeat(dist.get_world_size())
    if dist.get_world_size() > 1:
        with naming_failures("all_gather of the step's metrics, over all axes,"):
            collectives.all_gather_single(table, flat)
    columns = np.hsplit(table.cpu().numpy().reshape(-1, len(flat)), np.cumsum([len(value) for value in values[:-1]]))
    return {name: column if column.shape[1] > 1 else column[:, 0] for name, column in zip(local, columns, strict=True)}


def time_parts(ranks: Ranks, layout: ParallelismConfig) -> dict[str, float]:
    """Split the step time of the average rank into the `time/` metrics."""
    parts = {name: ranks[name].mean() for name in ("data", *TRAINING_PHASES)}
    if ranks[ROLLOUT].any():
        parts[ROLLOUT] = ranks[ROLLOUT].mean()
    # A rank that ends its step early waits for the others, when they collect these figures.
    late = ranks["seconds"].max() - ranks["seconds"].mean()
    for axis in WIRE_AXES:
        parts[axis] = _transfer_seconds(ranks[f"waits/{axis}"], axis, layout)
        late += ranks[f"waits/{axis}"].sum(1).mean() - parts[axis]
    parts |= {"late_peers": late, "bubble": ranks["bubble"].mean()}
    return {f"time/{name}": max(0.0, float(seconds)) for name, seconds in parts.items()}


def _transfer_seconds(waits: np.ndarray, axis: str, layout: ParallelismConfig) -> float:
    """Estimate transfer time as a group's shortest wait, since the last rank to arrive waits only for the transfer."""
    data_ranks = (layout.dp or 1) * layout.cp
    size, stride = {"tp": (layout.tp, 1), "cp": (layout.cp, layout.tp), "dp": (data_ranks, layout.tp)}.get(
        axis, (layout.ep, 1)
    )
    return waits.reshape(-1, size, stride, _WAIT_BINS).min(1).sum(-1).mean()


def slowest_rank(ranks: Ranks) -> dict[str, float]:
    """Find the slowest rank by compute time alone, so that the ranks that waited for it are not blamed."""
    unqueued = np.maximum(ranks["own_compute"], 1e-9)
    # The time that ranks spent queueing for a shared core is charged to all of them equally.
    compute = unqueued * max(1, sum(ranks[name].sum() for name in TRAINING_PHASES) / unqueued.sum())
    order = compute.argsort(kind="stable")
    slowest, median = order[-1], order[(len(order) - 1) // 2]
    usual_work = sum(ranks[f"work/{kind}"][median] for kind in WORK_KINDS) or 1
    metrics = {
        "rank/slowest": int(slowest),
        "rank/spread": float(compute[slowest] / compute[median]),
        "rank/compute_seconds": float(compute[slowest]),
        "rank/data_seconds": float(ranks["data"].max()),
    }
    for kind in WORK_KINDS:
        work = ranks[f"work/{kind}"]
        metrics[f"rank/extra_work/{kind}"] = float((work[slowest] - work[median]) / usual_work)
    return metrics
