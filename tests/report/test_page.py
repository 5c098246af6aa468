import argparse
import math
import re
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ds_tp.cli import report
from ds_tp.errors import UserError
from ds_tp.report import compare_runs, cost_svg, read_run, write_report
from ds_tp.report.analysis.tables import label_runs, run_costs
from ds_tp.report.plots.charts import bars_of
from ds_tp.report.plots.panels import STEP_PARTS
from tests.support.report_samples import PANELS, make_row, make_run

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def runs(tmp_path):
    rows = [make_row(step, tp_ops=("all_gather", "reduce_scatter")) for step in (1, 2, 3)]
    return [
        make_run(tmp_path / "a", [make_row(step) for step in (1, 2, 3)]),
        make_run(tmp_path / "b", rows, tp_mode="reduce_scatter"),
    ]


def test_the_command_writes_a_self_contained_page(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    assert report.run(parser.parse_args(["a", "b"])) == 0
    html = (tmp_path / "report.html").read_text()
    undrawn = {panel.title for panel in PANELS} - set(map(unescape, re.findall('aria-label="(.*?)"', html)))
    of_experts = {"Balancing loss", "Busiest expert's load over the mean"}
    not_timed = {"Time to save", "Time to evaluate"}
    assert undrawn == {"Evaluation loss", "Model FLOPs utilisation", "Pipeline bubble", *of_experts, *not_timed}
    assert "Pipeline bubble" not in html
    assert not re.search(r'<script|<link|src=|url\((?!#)|href="(?!#)|https?:(?!//www.w3.org/)', html)


def test_bars_add_up_the_phases(runs):
    (panel,) = (panel for panel in PANELS if panel.title == "Bytes sent by operation")
    assert list(bars_of(panel, runs).items()) == [
        ("tp all_gather", [0, 2e6]),
        ("tp all_reduce", [4e6, 0]),
        ("tp reduce_scatter", [0, 2e6]),
        ("cp send_recv", [1e6, 1e6]),
    ]


def _page(tmp_path, *runs):
    write_report(runs, tmp_path / "out.html")
    return " ".join((tmp_path / "out.html").read_text().split())


def test_unequal_work_is_named_and_compared_per_token(tmp_path):
    """The second run does a quarter of the work, at the same cost for a token."""
    rows = [make_row(step) for step in (1, 2, 3)]
    per_step = [key for key in rows[0] if key.endswith(("tokens", "seconds", "bytes")) or key.startswith("time/")]
    quarter = [{key: value / 4 if key in per_step else value for key, value in row.items()} for row in rows]
    long = make_run(tmp_path / "a", rows, {"data.seq_len": 256})
    short = make_run(tmp_path / "b", quarter, {"data.seq_len": 64}, tp_mode="reduce_scatter")
    header, first, second = run_costs([long, short])
    assert (first[0], second[0]) == ("all_reduce, seq_len=256", "reduce_scatter, seq_len=64")
    assert (header[1], first[1:]) == ("sent per 1k tokens", second[1:])
    assert [len(set(values)) for values in bars_of(STEP_PARTS, [long, short]).values()] == [1] * 5
    assert "differ in tokens per step" in _page(tmp_path, long, short)


def _resumed_at_cp_2(tmp_path):
    make_run(tmp_path / "run", [make_row(step) for step in range(1, 7)], cp=1)
    later = [make_row(step, seconds=9 if step == 5 else 0.4, activations=5e6, tp_ops=()) for step in (5, 6, 7)]
    return make_run(tmp_path / "run", [row | {"comm/tp/bytes": 0} for row in later], tp=1, first_step=5)


def test_each_segment_of_a_resumed_run_is_under_its_own_layout(tmp_path):
    run = _resumed_at_cp_2(tmp_path)
    assert [(label, calls, time) for label, _, calls, _, time, _ in run_costs(run.segments)[1:]] == [
        ("tp 2, all_reduce, steps 1 to 4", "16", "200 ms (200 ms to 200 ms)"),
        ("cp 2, ring, steps 5 to 7", "8", "400 ms (400 ms to 400 ms)"),
    ]
    html = _page(tmp_path, run)
    assert "Resumed as cp 2, ring, steps 5 to 7" in html
    assert 'id="change"' in html


def test_a_resume_that_changes_no_cost_is_one_segment_with_two_warm_up_steps(tmp_path):
    make_run(tmp_path, [make_row(1, seconds=9), make_row(2)])
    run = make_run(tmp_path, [make_row(3, seconds=9), make_row(4)], {"train.steps": 9}, first_step=3)
    assert [segment.steady("step").tolist() for segment in run.segments] == [[2, 4]]


def test_steps_of_an_unrecorded_layout_are_not_credited_to_the_last(tmp_path):
    (_resumed_at_cp_2(tmp_path).path / "starts.jsonl").unlink()
    labels = label_runs(read_run(tmp_path / "run").segments)
    assert labels == ["an unrecorded layout, steps 1 to 4", "cp 2, ring, steps 5 to 7"]


def test_a_resume_records_the_layout_of_a_run_that_had_no_record(tmp_path):
    (make_run(tmp_path, [make_row(1)], cp=1).path / "starts.jsonl").unlink()
    run = make_run(tmp_path, [make_row(2)], tp=1, first_step=2)
    assert label_runs(run.segments) == ["tp 2, all_reduce, steps 1 to 1", "cp 2, ring, steps 2 to 2"]


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in STORED.glob("**/metrics.jsonl")), ids=lambda path: path.name
)
def test_stored_runs_open(tmp_path, folder):
    assert "last loss" in _page(tmp_path, read_run(folder))


def test_the_stored_record_of_starts_is_read():
    segments = read_run(STORED / "run-with-starts").segments
    assert label_runs(segments) == ["tp 2, all_reduce, steps 1 to 2", "cp 2, ring, steps 3 to 4"]
    assert segments[0].facts.hosts == ["localhost"] * 2


def test_the_report_gives_the_advice(tmp_path):
    rows = [make_row(step) | {"real_tokens": 14} for step in range(1, 8)]
    assert "<code>data.pack=true</code>" in _page(tmp_path, make_run(tmp_path / "a", rows, {"data.pack": False}))


def test_the_users_text_is_escaped(tmp_path):
    runs = [make_run(tmp_path / name, [make_row(1)]) for name in ("<b>&$^$", "plain")]
    write_report(runs, tmp_path / "out.html", compare_runs(runs))
    html = (tmp_path / "out.html").read_text()
    assert "<b>&" not in html
    assert "to tell &lt;b&gt;&amp;$^$ and plain apart" in html
    assert "<b>&$^$" in ElementTree.fromstring(cost_svg(runs)).itertext()


def test_only_a_report_is_overwritten(runs, tmp_path):
    write_report(runs, tmp_path / "out.html")
    write_report(runs, tmp_path / "out.html", compare_runs(runs))
    assert "Largest difference in loss" in (tmp_path / "out.html").read_text()
    for other in (tmp_path / "a", tmp_path / "a" / "metrics.jsonl"):
        with pytest.raises(UserError, match="not an earlier report"):
            write_report(runs, other)


@pytest.mark.parametrize("losses", [[0.0], [math.nan, 1.0], [math.nan], [2.0] * 3000])
def test_odd_runs_still_draw(tmp_path, losses):
    run = make_run(tmp_path, [make_row(step, loss=loss) for step, loss in enumerate(losses, start=1)])
    write_report([run], tmp_path / "out.html")
    charts = re.findall("<svg.*?</svg>", (tmp_path / "out.html").read_text(), re.DOTALL)
    assert "nan" not in "".join(charts)
    assert 0 < max(map(len, charts)) < 40_000


def test_folders_without_a_run_are_refused(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        read_run(tmp_path)
    with pytest.raises(UserError, match="not finished a step"):
        make_run(tmp_path, [])
    (tmp_path / "metrics.jsonl").write_text('{"step": 5}\n')
    with pytest.raises(UserError, match="no loss for step 5"):
        read_run(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="not the config of a ds_tp run"):
        read_run(tmp_path)
