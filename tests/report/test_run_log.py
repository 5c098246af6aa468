import errno
import io
import json
import math
from pathlib import Path

import pytest

from ds_tp.errors import RunError, UserError
from ds_tp.report import RunLog, read_run
from tests.support.report_samples import make_config, make_row, write_run


class Tty(io.StringIO):
    def isatty(self):
        return True


def test_rows_are_strict_json_and_on_disk_at_once(tmp_path):
    config = make_config(tmp_path)
    with RunLog(config, run_id="r", first_step=1, stream=io.StringIO()) as log:
        log.log(make_row(1, loss=math.nan) | {"grad_norm": math.inf})
        row = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert row == make_row(1) | {"loss": None, "grad_norm": None}
    assert read_run(tmp_path).config == config.resolved().to_dict()
    assert not (tmp_path / "wandb").exists()


def test_a_resume_replaces_later_steps_and_a_torn_line(tmp_path):
    write_run(make_config(tmp_path), [make_row(step, loss=1.0) for step in (1, 2, 3)])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert len(read_run(tmp_path).rows) == 3

    write_run(make_config(tmp_path), [make_row(step, loss=2.0) for step in (3, 4)], first_step=3)
    assert [(row["step"], row["loss"]) for row in read_run(tmp_path).rows] == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_a_damaged_line_is_named_and_the_file_kept(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n[]\n')
    with pytest.raises(UserError, match="line 2"):
        write_run(make_config(tmp_path), [], first_step=3)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n[]\n'


def test_a_full_disk_is_a_run_error(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with RunLog(make_config(tmp_path), run_id="r", first_step=1, stream=io.StringIO()) as log:
        monkeypatch.setattr(Path, "open", full)
        with pytest.raises(RunError, match=r"metrics\.jsonl: No space left"):
            log.log(make_row(1))


def test_plain_progress_shows_the_first_step_the_last_and_evaluations(tmp_path):
    rows = [make_row(step) for step in range(1, 12)]
    rows[4] |= {"eval/loss": 2.0, "eval/perplexity": 7.389}
    assert write_run(make_config(tmp_path, steps=11), rows).splitlines() == [
        "step  1/11  loss 6.0000  1.28k tokens/s  0:00:02 left",
        "step  5/11  eval loss 2.0000  perplexity 7.389",
        "step 11/11  loss 0.5455  1.28k tokens/s  0:00:00 left",
    ]


def test_a_notice_clears_the_bar_and_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    stream = Tty()
    with RunLog(make_config(tmp_path), run_id="r", first_step=1, stream=stream) as log:
        log.log(make_row(1))
        log.say("saved [bold]x[/] :smile:")
    before, after = stream.getvalue().split("\x1b[2Ksaved [bold]x[/] :smile:\n")
    assert "step 1/4" in before
    assert "step 1/4" in after


def test_a_closed_pipe_does_not_stop_the_run(tmp_path):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with RunLog(make_config(tmp_path), run_id="r", first_step=1, stream=Closed()) as log:
        log.log(make_row(1))
        log.summarize()
    assert len(read_run(tmp_path).rows) == 1


def test_the_banner_and_the_summary(tmp_path):
    stream = io.StringIO()
    with RunLog(make_config(tmp_path, tp_mode="reduce_scatter"), run_id="r", first_step=1, stream=stream) as log:
        log.announce({"device": "cpu"})
        log.log(make_row(1, seconds=9.0))
        log.log(make_row(2))
        log.summarize()
    text = " ".join(stream.getvalue().split())
    for expected in (
        "tp 2 x cp 2 x dp 1 x pp 1 (4 ranks)",
        "tp_mode reduce_scatter, cp_mode ring",
        "fp32, gradients clipped at 1.0",
        "4 samples of 64 tokens (micro batch 2 x accumulation 2 x dp 1)",
        "device cpu",
        "| tp 2 | 4 MB | 8 | 100 ms | 50 ms | 25.0% |",
        "| backward | 100 ms | 50.0% |",
        "weights 1 MB, gradients 1 MB, optimizer state 2 MB, activations 8 MB",
        "6.0000 at step 1 -> 3.0000 at step 2",
        str(tmp_path / "metrics.jsonl"),
    ):
        assert expected in text


def test_the_summary_names_gradient_traffic_and_leaves_out_what_is_idle(tmp_path):
    stream, idle = io.StringIO(), {key: 0 for key in make_row(1) if key.startswith(("comm/tp/", "time/tp"))}
    with RunLog(make_config(tmp_path, tp=1), run_id="r", first_step=1, stream=stream) as log:
        log.announce({})
        log.log(make_row(1) | idle | {"comm/dp/bytes": 12.3e6})
        log.summarize()
    text = " ".join(stream.getvalue().split())
    assert "| gradients over dp x cp 2 | 12.3 MB |" in text
    assert [idle for idle in ("| tp", "| dp 1", "| pp", "| 0 B", "tp_mode", "bubble |") if idle in text] == []


def test_a_save_is_timed_in_the_next_row_and_the_last_one_in_the_summary(tmp_path):
    with RunLog(make_config(tmp_path), run_id="r", first_step=1, stream=(stream := io.StringIO())) as log:
        for step in (1, 2, 3):
            log.log(make_row(step))
            if step % 2:
                log.note_save(step)
        log.summarize()
    assert read_run(tmp_path).series("save_seconds") == {2: 1}
    assert "saving 2 x 2 s" in stream.getvalue()
