from itertools import combinations

import numpy as np
import pytest

from ds_tp.data.sampling.dealing import deal


def uneven_costs(count, seed=0):
    return (1000 * (1 + np.random.default_rng(seed).lognormal(0, 0.7, count).clip(max=6))).astype(np.int64)


def dealt(costs, ranks, size, in_lockstep=False):
    """Positions as `[ranks, micro-batches, samples]`."""
    shares = [deal(costs, rank, ranks, size, in_lockstep=in_lockstep) for rank in range(ranks)]
    return np.reshape(shares, (ranks, -1, size))


@pytest.mark.parametrize("in_lockstep", [False, True])
@pytest.mark.parametrize(("ranks", "accumulation", "size"), [(1, 4, 2), (2, 1, 1), (3, 2, 3), (5, 1, 4), (8, 3, 1)])
def test_every_sample_is_dealt_once_and_equal_ones_stay_in_order(ranks, accumulation, size, in_lockstep):
    everyone = list(range(ranks * accumulation * size))
    assert sorted(dealt(uneven_costs(len(everyone)), ranks, size, in_lockstep).flatten()) == everyone
    assert dealt(np.full(len(everyone), 7), ranks, size, in_lockstep).flatten().tolist() == everyone


def test_two_ranks_with_eight_samples_come_close_to_the_best_split():
    ours, best = [], []
    for costs in uneven_costs(8 * 100).reshape(-1, 8):
        ours.append(costs[dealt(costs, 2, 1)].sum((1, 2)).max() / (costs.sum() / 2))
        best.append(min(max(sum(half), costs.sum() - sum(half)) for half in combinations(costs, 4)) / (costs.sum() / 2))
    assert np.mean(ours) <= min(np.mean(best) + 0.002, 1.05)


def test_many_ranks_get_even_totals():
    costs = uneven_costs(64 * 8)
    assert costs.reshape(64, 8).sum(1).max() > 1.2 * costs.sum() / 64
    assert costs[dealt(costs, 64, 2)].sum((1, 2)).max() < 1.01 * costs.sum() / 64


def test_ranks_in_lockstep_meet_their_costly_samples_together():
    costs = np.array([9, 1, 5, 1, 1, 5, 1, 9])
    assert costs[dealt(costs, 2, 1, in_lockstep=True)].reshape(2, 4).tolist() == [[9, 5, 1, 1]] * 2


def test_a_pipeline_gets_even_micro_batches():
    costs = np.array([8, 7, 6, 5, 4, 3, 2, 1])
    assert costs[dealt(costs, 1, 2)].sum(2).tolist() == [[9] * 4]


@pytest.mark.parametrize("positions", [{}, {"position_ids": [0, 1, 0, 1, 2]}], ids=["rows", "positions in a row"])
def test_document_lengths_are_those_that_are_read(load, jsonl, positions):
    dataset = load(jsonl({"input_ids": [1, 2]}, {"input_ids": [3, 4, 5, 6, 7], **positions}, {"input_ids": [8, 9, 10]}))
    for index, row in enumerate(dataset.read(range(len(dataset)))["position_ids"]):
        assert dataset.document_lengths(index) == np.diff(np.flatnonzero(row == 0), append=len(row)).tolist()
