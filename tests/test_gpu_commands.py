"""`make test-gpu` and `make bench-gpu`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.__main__ import main as bench_gpu
from tests.gpu.__main__ import main as check_gpu
from tests.gpu.runner import Runner, parser_of

ONE_OF_EACH_KIND = "connect|chosen, cp 2|parity tp reduce_scatter$|bf16 cp ring|generation llama|resume"


@pytest.mark.parametrize(("only", "count"), [(ONE_OF_EACH_KIND, 6), pytest.param("", 45, marks=pytest.mark.slow)])
def test_the_gpu_cases_pass_in_a_rehearsal(tmp_path, only, count):
    status = check_gpu(["--rehearse", f"--only={only}", f"--out={tmp_path}", "--seconds=3000"])
    summary = (tmp_path / "summary.txt").read_text()
    assert (status, summary.count("\npassed ")) == (0, count), summary


def test_the_gpu_benchmark_gives_every_figure_in_a_rehearsal(tmp_path):
    assert bench_gpu(["--rehearse", "--only=ours|stock|tp 8|transfers", f"--out={tmp_path}"]) == 0
    summary, results = (tmp_path / "summary.txt").read_text(), json.loads((tmp_path / "results.json").read_text())
    assert all(
        f"| {row}" in summary
        for row in ("tokens/s over", "activation", "MFU, tp 8", "the meter", "transfers", "experts: tok")
    )
    assert results["ours"]["losses"] == pytest.approx(results["stock"]["losses"], rel=1e-2)
    assert "aten::mm" in (tmp_path / "ours/profile.txt").read_text()
    assert (tmp_path / "tp-8/trace.json.gz").stat().st_size > 0


@pytest.mark.slow
@pytest.mark.parametrize(("target", "only"), [("test-gpu", "connect"), ("bench-gpu", "")])
def test_the_make_targets_rehearse_from_a_cold_start(tmp_path, target, only):
    command = ["make", target, f"GPU_PYTHON={sys.executable}", f"ARGS=--rehearse --only={only} --out={tmp_path}"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=600)


@pytest.mark.parametrize("command", [check_gpu, bench_gpu])
def test_without_a_gpu_they_say_so_and_fail(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"FAILED: torch .* sees no GPU"):
        command([])


def _speak_then(_folder, ending):
    os.write(2, b"last words")
    return ending() if ending else "fine"


def _raise():
    raise KeyError("the cause")


def test_the_runner_goes_on_past_a_failure_and_keeps_the_logs(tmp_path):
    runner = Runner(parser_of("", "").parse_args(["--rehearse", f"--out={tmp_path}"]))
    endings = {"raises": _raise, "dies": os.abort, "works": None}
    assert [runner.run(name, 1, _speak_then, ending) for name, ending in endings.items()] == [None, None, "fine"]
    assert runner.finish() == 1
    summary = (tmp_path / "summary.txt").read_text()
    assert all(line in summary for line in ("raises: KeyError: 'the cause'", "dies: a rank died", "1 passed, 2 failed"))
    assert all((tmp_path / name / "rank-0.log").read_text().startswith("last words") for name in endings)


@pytest.mark.parametrize("option", ["--seconds=0", "--only=nothing"])
def test_cases_that_did_not_run_are_no_pass(tmp_path, option):
    assert check_gpu(["--rehearse", option, f"--out={tmp_path}"]) == 1
