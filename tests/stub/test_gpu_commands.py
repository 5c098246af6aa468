"""The runner of `make test-gpu` and `make bench-gpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.__main__ import main as check_gpu
from tests.support.gpu_runner import GpuRanks, Runner, parser_of
from tests.support.ranks import FORKS, run_as_main


@pytest.fixture(autouse=True)
def _quick_ranks(monkeypatch):
    monkeypatch.setattr(GpuRanks, "start_method", FORKS)


@pytest.mark.slow
def test_the_gpu_benchmark_gives_every_figure(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [])  # to have it put back
    with pytest.raises(SystemExit) as ending:
        run_as_main("benchmarks.gpu", ["--tiny", "--only=ours|stock|tp 8|transfers", f"--out={tmp_path}"])
    assert ending.value.code == 0
    summary, results = (tmp_path / "summary.txt").read_text(), json.loads((tmp_path / "results.json").read_text())
    rows = ("tokens/s over", "activation", "MFU, tp 8", "the meter", "transfers", "experts: tok")
    assert all(f"| {row}" in summary for row in rows)
    assert results["ours"]["losses"] == pytest.approx(results["stock"]["losses"], rel=1e-2)
    assert "aten::mm" in (tmp_path / "ours/profile.txt").read_text()
    assert (tmp_path / "tp-8/trace.json.gz").stat().st_size > 0


@pytest.mark.slow
@pytest.mark.parametrize(("target", "only"), [("test-gpu", "connect"), ("bench-gpu", "")])
def test_the_make_targets_run_from_a_cold_start(tmp_path, target, only):
    command = ["make", target, f"GPU_PYTHON={sys.executable}", f"ARGS=--tiny --only={only} --out={tmp_path}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)


def _speak_then(_folder, ending):
    os.write(2, b"last words")
    return ending() if ending else "fine"


def _raise():
    raise KeyError("the cause")


def test_the_runner_goes_on_past_a_failure_and_keeps_the_logs(tmp_path):
    runner = Runner(parser_of("", "").parse_args([f"--out={tmp_path}"]))
    endings = {"raises": _raise, "dies": os.abort, "works": None}
    assert [runner.run(name, 1, _speak_then, ending) for name, ending in endings.items()] == [None, None, "fine"]
    assert runner.finish() == 1
    summary = (tmp_path / "summary.txt").read_text()
    assert all(line in summary for line in ("raises: KeyError: 'the cause'", "dies: a rank died", "1 passed, 2 failed"))
    assert all((tmp_path / name / "rank-0.log").read_text().startswith("last words") for name in endings)


@pytest.mark.parametrize("option", ["--seconds=0", "--only=nothing"])
def test_cases_that_did_not_run_are_no_pass(tmp_path, option):
    assert check_gpu([option, f"--out={tmp_path}"]) == 1
