"""The presets against runs that others have published."""

from itertools import permutations
from pathlib import Path

from ds_tp.planner.cluster import UNCALIBRATED_RANGE
from tests.support.published_runs import RUNS, estimated, table


def test_runs_of_clearly_different_speeds_are_estimated_in_their_published_order():
    pairs = [(slow, fast) for slow, fast in permutations(RUNS, 2) if fast.published > 1.5 * slow.published]
    assert len(pairs) > 100
    assert [(slow, fast) for slow, fast in pairs if estimated(slow) >= estimated(fast)] == []


def test_the_stated_range_is_up_to_date():
    """The range was taken from these runs, so this shows only that it must change when the estimates do."""
    ratios = [estimated(run) / run.published for run in RUNS]
    low, high = UNCALIBRATED_RANGE
    assert low <= min(ratios) < low + 0.1
    assert high - 0.1 < max(ratios) <= high


def test_the_manual_has_the_present_errors():
    assert table() in (Path(__file__).parents[2] / "docs/performance.md").read_text()
