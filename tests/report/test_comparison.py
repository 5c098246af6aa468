import math

import numpy as np
import pytest

from ds_tp.errors import UserError
from ds_tp.report import compare_runs
from ds_tp.report.analysis.comparison import Ratio
from ds_tp.report.analysis.tables import label_runs
from tests.support.report_samples import make_row, make_run


@pytest.fixture
def compare(tmp_path):
    """Compares the two modes, given the times of their steps after a slow warm-up step."""

    def rows(times, **kwargs):
        return [make_row(step, seconds=seconds, **kwargs) for step, seconds in enumerate([9.0, *times], start=1)]

    def compare(all_reduce, reduce_scatter, *, activations=6e6, loss=2.0):
        first = make_run(tmp_path / "a", rows(all_reduce, loss=2.0))
        second_rows = rows(reduce_scatter, activations=activations, loss=loss)
        return compare_runs([first, make_run(tmp_path / "b", second_rows, tp_mode="reduce_scatter")])

    return compare


def test_the_table_leaves_out_the_warm_up(compare):
    assert compare([0.2, 0.19, 0.22] * 2, [0.3] * 6, loss=2.00025).table().splitlines() == [
        "| run            | sent | calls | exposed |         step time (range) | activations | ratio (95% interval) |",
        "| -------------- | ---: | ----: | ------: | ------------------------: | ----------: | -------------------: |",
        "| all_reduce     | 5 MB |    16 |   60 ms | 200 ms (190 ms to 220 ms) |        8 MB |                    1 |",
        "| reduce_scatter | 5 MB |    16 |   60 ms | 300 ms (300 ms to 300 ms) |        6 MB |  1.50 (1.36 to 1.58) |",
        "",
        "Largest difference in loss between the runs: 0.00025",
    ]


@pytest.mark.parametrize(
    ("all_reduce", "reduce_scatter", "best", "reason"),
    [
        ([0.2] * 6, [0.25] * 6, "a", "Pick all_reduce: over 6 rounds, a step of reduce_scatter takes 1.25 (1.25 to"),
        ([0.2] * 10 + [5.0], [0.25] * 11, "a", "reduce_scatter needs 25% less for activations"),
        ([0.2] * 9, [0.21] * 9, "b", "apart in speed. Pick reduce_scatter: it needs 25% less activation memory"),
        ([0.2] * 8, [0.3] * 6 + [0.19] * 2, "b", "8 rounds do not tell all_reduce and reduce_scatter apart"),
        ([0.2] * 5, [0.4] * 5, "b", "Too few rounds"),
    ],
)
def test_advice(compare, all_reduce, reduce_scatter, best, reason):
    comparison = compare(all_reduce, reduce_scatter)
    assert comparison.best.path.name == best
    assert reason in comparison.advice


def test_drift_makes_no_winner_and_hides_no_slowdown(tmp_path):
    runs, random = [make_run(tmp_path / name, [make_row(1)]) for name in "ab"], np.random.default_rng(0)

    def winners(slowdown):
        drift = np.exp(np.cumsum(random.normal(0, 0.1, (100, 1, 20)), -1))
        seconds = drift * random.lognormal(0, 0.06, (100, 2, 20)) * [[1], [slowdown]]
        return [compare_runs(runs, rounds).winner for rounds in seconds]

    assert winners(1).count(None) >= 95
    assert winners(1.15).count(runs[0]) >= 90


@pytest.mark.parametrize(("rounds", "outside"), [(6, 0), (9, 1), (20, 5), (100, 39)])
def test_the_interval_is_that_of_the_sign_test(rounds, outside):
    assert Ratio.of(np.arange(1.0, rounds + 1))[1:] == (outside + 1, rounds - outside)


def test_equal_runs_get_no_winner(compare):
    assert "any will do" in compare([0.2] * 3, [0.2] * 3, activations=8e6).advice


def test_a_diverged_run_does_not_pass_for_agreement(compare):
    assert math.isnan(compare([0.2], [0.2], loss=math.inf).loss_difference)


def test_runs_agree_only_if_they_skipped_the_same_steps(tmp_path):
    rows = [make_row(step) for step in (1, 2, 3)]
    skipping = [*rows[:2], make_row(3, loss=math.nan, seconds=9) | {"skipped": 1}]
    first, second, other = (make_run(tmp_path / str(n), own) for n, own in enumerate([skipping, skipping, rows]))
    assert (compare_runs([first, second]).loss_difference, first.mean("step_seconds")) == (0, 0.2)
    assert math.isnan(compare_runs([first, other]).loss_difference)


def test_one_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="two runs"):
        compare_runs([make_run(tmp_path, [make_row(1)])])


@pytest.mark.parametrize(
    ("change", "labels"),
    [
        ({"cp_mode": "ulysses"}, ["ring", "ulysses"]),
        ({"tp": 4, "cp": 1}, ["tp 2 x cp 2, ring", "tp 4"]),
        ({"recompute_layer": True}, ["recompute_layer=False", "recompute_layer=True"]),
        ({}, ["a", "b"]),
    ],
)
def test_labels_say_what_differs(tmp_path, change, labels):
    runs = [make_run(tmp_path / "a", [make_row(1)]), make_run(tmp_path / "b", [make_row(1)], **change)]
    assert label_runs(runs) == labels


def test_three_tied_runs_are_listed_by_their_zero_stage(tmp_path):
    rows = [make_row(step) for step in range(1, 6)]
    runs = [make_run(tmp_path / str(n), rows, {"deepspeed.zero_optimization.stage": n}) for n in range(3)]
    assert "3 runs (zero=0; zero=1; zero=2)" in compare_runs(runs).advice
