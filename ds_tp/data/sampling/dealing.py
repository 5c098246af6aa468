"""Dealing a step's samples to dp ranks and micro-batches by their cost, so that no rank waits for another.

Costs are integers and all sorts are stable, so every rank finds the same deal on any machine.
"""

import numpy as np

_TOLERANCE = 1e-3  # how far above the mean the costliest part may stay
_MAX_SWAP_ROUNDS = 16


def deal(costs: np.ndarray, rank: int, ranks: int, micro_batch_size: int, *, in_lockstep: bool) -> np.ndarray:
    """Return the positions in `costs` of the samples that dp rank `rank` takes, one micro-batch after another.

    Ranks that meet once in a step get even totals. Ranks `in_lockstep` wait for each other in every micro-batch, so
    they get micro-batches of similar cost at the same time. Either way, a rank's micro-batches are as even as its
    samples allow, which keeps a pipeline full.
    """
    if costs.min() == costs.max():
        return np.arange(len(costs)).reshape(ranks, -1)[rank]
    if in_lockstep:
        micro_batches = _partition(costs, len(costs) // micro_batch_size)
        return micro_batches[_deal_in_rounds(costs[micro_batches].sum(1), ranks)[rank]].flatten()
    local = _partition(costs, ranks)[rank]
    return local[_partition(costs[local], len(local) // micro_batch_size)].flatten()


def _deal_in_rounds(costs: np.ndarray, count: int) -> np.ndarray:
    """Deal items into `count` parts, the costliest first. Within a round, the lightest part gets the costliest item.

    Returns the items' positions as `[parts, rounds]`.
    """
    rounds = np.argsort(-costs, kind="stable").reshape(-1, count)
    parts, totals = np.empty_like(rounds.T), np.zeros(count, costs.dtype)
    for number, items in enumerate(rounds):
        lightest_first = totals.argsort(kind="stable")
        parts[lightest_first, number] = items
        totals[lightest_first] += costs[items]
    return parts


def _partition(costs: np.ndarray, count: int) -> np.ndarray:
    """Divide items into `count` parts of one size and of nearly one cost. Returns their positions as `[parts, size]`.

    After a first deal, heavy parts pair up with light ones, and each pair makes the swap that narrows its gap most.
    """
    parts = _deal_in_rounds(costs, count)
    for _ in range(_MAX_SWAP_ROUNDS):
        totals = costs[parts].sum(1)
        if totals.max() <= (1 + _TOLERANCE) * (totals.sum() // count):
            break
        lightest_first = totals.argsort(kind="stable")
        light, heavy = lightest_first[: count // 2], lightest_first[::-1][: count // 2]
        gaps = totals[heavy] - totals[light]
        moved = costs[parts[heavy]][:, :, None] - costs[parts[light]][:, None, :]
        new_gaps = np.abs(gaps[:, None] - 2 * moved.reshape(len(gaps), -1))
        if not (helps := new_gaps.min(1) < gaps).any():
            break
        from_heavy, from_light = np.divmod(new_gaps[helps].argmin(1), parts.shape[1])
        given, taken = (heavy[helps], from_heavy), (light[helps], from_light)
        parts[given], parts[taken] = parts[taken], parts[given]
    return parts
