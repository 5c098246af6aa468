"""The presets against runs that others have published."""

from pathlib import Path

from ds_tp.planner.cluster import UNCALIBRATED_RANGE
from tests.support.published_runs import RUNS, estimated, table


def test_the_range_spans_every_published_run_and_little_more():
    ratios = [estimated(run) / run.published for run in RUNS]
    low, high = UNCALIBRATED_RANGE
    assert low <= min(ratios) < low + 0.1
    assert high - 0.1 < max(ratios) <= high


def test_the_manual_has_the_present_errors():
    assert table() in (Path(__file__).parents[2] / "docs/performance.md").read_text()
