"""The `comm/` metrics: each rank's meter, averaged over the ranks."""

from collections.abc import Mapping
from dataclasses import fields
from itertools import product

import numpy as np
import torch
import torch.distributed as dist

from ds_tp.comm.meter import OPERATIONS, PHASES, Cost, Key, naming_failures
from ds_tp.conventions import AXES

_KEYS = {Key(*key): row for row, key in enumerate(product(AXES, OPERATIONS, PHASES))}
_FIELDS = [field.name for field in fields(Cost)]


def communication(costs: Mapping[Key, Cost], device: torch.device) -> dict[str, float]:
    """Average the ranks' costs, by axis and by operation. All ranks must call it."""
    table = np.zeros((len(_KEYS), len(_FIELDS)))
    for key, cost in costs.items():
        table[_KEYS[key]] = tuple(vars(cost).values())
    sums = torch.from_numpy(table).to(device)
    if dist.get_world_size() > 1:
        with naming_failures("all_reduce of the step's metrics, over all axes,"):
            dist.all_reduce(sums)
    return _named(sums.cpu().numpy() / dist.get_world_size())


def _named(table: np.ndarray) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for key, values in zip(_KEYS, table.tolist(), strict=True):
        if any(values):
            metrics.update((f"comm/{'/'.join(key)}/{name}", value) for name, value in zip(_FIELDS, values, strict=True))
    for axis, values in zip(AXES, table.reshape(len(AXES), -1, len(_FIELDS)).sum(1).tolist(), strict=True):
        cost = Cost(*values)
        metrics.update((f"comm/{axis}/{name}", value) for name, value in zip(_FIELDS, values, strict=True))
        metrics[f"comm/{axis}/bytes_per_second"] = cost.bytes / cost.seconds if cost.seconds else 0.0
    return metrics
