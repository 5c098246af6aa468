"""The mixin's steps, in the Trainer's log and in `ds-tp report`."""

import pytest

from ds_tp.report import read_run, write_report
from ds_tp.report.analysis.advice import advice_lines
from ds_tp.report.analysis.tables import MEMORY_PARTS, TIME_PARTS
from tests.support.mixin_runs import PARALLEL, RANKS, TP_CP, TP_DP, Script, build, run, texts
from tests.support.trl_scripts import script_for


def _train(script, output, layout, resume=None):
    trainer = build(script, output, layout)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history


def test_the_log_and_the_report_show_the_same_steps(llama, tmp_path):
    arguments = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    script = Script(llama, arguments=arguments | {"save_strategy": "steps", "save_steps": 2})
    entries = [entry for entry in PARALLEL.run(RANKS, _train, script, tmp_path, TP_DP)[0] if "loss" in entry]
    rows = list(read_run(tmp_path).rows)
    for entry, steps in zip(entries, (rows[:2], rows[2:]), strict=True):
        for key in ("loss", "step_seconds", "time/forward", "time/backward", "comm/tp/bytes", "comm/dp/bytes"):
            assert 0 < entry[key] == pytest.approx((steps[0][key] + steps[1][key]) / 2, rel=1e-5)
        assert min(entry[key] for key in (*MEMORY_PARTS, "memory/peak_bytes", "tokens_per_second")) > 0
        assert entry["rank/slowest"] in range(RANKS) and "time/rollout" not in entry
    for row in rows:
        assert sum(row.get(key, 0) for key in TIME_PARTS) == pytest.approx(row["step_seconds"], rel=0.03)
    # Two steps are an epoch.
    words = [len(text.split()) for text in texts(0)]
    assert [sum(row[key] for row in rows[:2]) for key in ("real_tokens", "trained_tokens")] == [
        sum(words),
        sum(words) - len(words),
    ]
    assert [("eval/loss" in row, "save_seconds" in row) for row in rows] == [(0, 0), (1, 0), (0, 1), (1, 0)]

    PARALLEL.run(RANKS, _train, script, tmp_path, TP_CP, str(tmp_path / "checkpoint-2"))
    resumed = read_run(tmp_path)
    assert [segment.steps.tolist() for segment in resumed.segments] == [[1, 2], [3, 4]]
    assert resumed.rows.column("loss") == pytest.approx([row["loss"] for row in rows], rel=1e-4)
    write_report([resumed], tmp_path / "report.html")
    assert "tp 2 x cp 2" in (tmp_path / "report.html").read_text()
    assert not any("data.pack" in " ".join(line) for line in advice_lines(resumed))

    PARALLEL.run(RANKS, _train, script.changed(max_steps=1, save_strategy="no"), tmp_path, TP_DP)
    assert len(read_run(tmp_path).rows) == 1
    assert len((tmp_path / "_ds_tp_metrics/metrics.jsonl.old-1").read_text().splitlines()) == 4


def test_rollouts_are_a_part_of_their_own(llama, tmp_path):
    script = script_for("GRPO", llama, {"max_steps": 2, "steps_per_generation": 4}, methods=None)
    first, second = read_run(run(script, tmp_path, TP_DP).folder).rows
    assert first["time/rollout"] > 0 and first["comm/tp/all_reduce/rollout/calls"] > 0
    assert sum(first.get(key, 0) for key in TIME_PARTS) == pytest.approx(first["step_seconds"], rel=0.03)
    assert "time/rollout" not in second


@pytest.mark.slow
def test_an_epoch_s_evaluation_is_recorded_and_unknown_targets_are_not(llama, tmp_path):
    script = Script(llama, arguments={"max_steps": 4, "eval_strategy": "epoch", "label_smoothing_factor": 0.1})
    PARALLEL.run(RANKS, _train, script, tmp_path, TP_DP)
    rows = read_run(tmp_path).rows
    assert rows.has("eval/loss").tolist() == [False, True, False, True]
    assert not rows.has("trained_tokens").any()
