"""The job script, run against stand-ins for srun and scontrol."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ds_tp.config import Config
from ds_tp.launch.slurm import Allocation, JobScript
from ds_tp.outputs import replace_file

AWKWARD = """a b 'c' "d" $HOME $(touch run-as-code) `touch run-as-code` * #%j"""
# Signals the batch script as SLURM would, then waits for the script to pass SIGUSR1 on.
OUT_OF_TIME = "trap '{then}' USR1; sleep 0.05; kill -USR1 $PPID; for _ in $(seq 500); do sleep 0.01; done; exit 9"
SAVE = "mkdir -p run/checkpoints/step-00000005"


@pytest.fixture(autouse=True)
def work_dir(tmp_path, monkeypatch):
    (tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(tmp_path / AWKWARD)


def run_job(resume="auto", restarts=0):
    train = {"steps": 12, "output_dir": "run", "resume": resume}
    config = Config(model={"name_or_path": "model"}, data={"path": "data.txt", "seq_len": 8}, train=train)
    script = JobScript(config, Allocation(2, 0, 1))
    for path, text in script.files.items():
        replace_file(path, [text])
    assert Config.from_file(script.path.with_suffix(".json")) == config
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts), "RANK": "0"}
    return subprocess.run(["bash", script.path], env=env, cwd="..", timeout=60).returncode


def test_paths_stay_text(stub, tmp_path):
    srun = stub("srun", 'touch "started$RANK"')
    assert run_job(resume=f"{AWKWARD}\n\\") == 0
    (frozen,) = Path.cwd().glob("run/slurm/*.json")
    assert srun()[-5:] == [sys.executable, "-m", "ds_tp.train", "--config-file", str(frozen)]
    assert Path("started").exists() and not list(tmp_path.rglob("run-as-code"))


@pytest.mark.parametrize(
    ("ranks", "status", "requeues"),
    [
        pytest.param(OUT_OF_TIME.format(then="sleep 0.1; exit 0"), 0, True, id="saved in time"),
        pytest.param(
            OUT_OF_TIME.format(then="mkdir -p run/checkpoints/step-00000012; exit 0"), 0, False, id="just done"
        ),
        pytest.param(OUT_OF_TIME.format(then="exit 138"), 138, False, id="still starting"),
        pytest.param(OUT_OF_TIME.format(then="kill $PPID; sleep 0.1; exit 0"), 0, False, id="cancelled while saving"),
        pytest.param("kill $PPID; sleep 0.1", 0, False, id="cancelled"),
        pytest.param(OUT_OF_TIME.format(then=f"{SAVE}; exit 1"), 1, True, id="failed after saving"),
        pytest.param(f"{SAVE}; kill $PPID; sleep 0.1", 0, False, id="cancelled after saving"),
        pytest.param("exit 2", 2, False, id="failed"),
        pytest.param("exit 0", 0, False, id="done"),
    ],
)
def test_only_a_saved_and_unfinished_run_is_requeued(stub, ranks, status, requeues):
    stub("srun", ranks)
    stub("squeue", "echo None")
    scontrol = stub("scontrol")
    assert run_job() == status
    assert scontrol() == (["requeue", "7"] if requeues else None)


@pytest.mark.parametrize(
    ("before", "after", "requeues"),
    [
        pytest.param(
            SAVE, "until [[ -e requeues ]]; do sleep 0.01; done; exit 143", 1, id="without awaiting the ranks"
        ),
        pytest.param(":", f"sleep 0.1; {SAVE}; exit 143", 1, id="saved at the last moment"),
        pytest.param(":", "sleep 0.1; exit 143", 0, id="got no further"),
        pytest.param("mkdir run/checkpoints/step-00000012", "sleep 0.1; exit 143", 0, id="finished"),
    ],
)
def test_the_limit_itself_requeues_once_a_job_that_got_further(stub, before, after, requeues):
    Path("run/checkpoints/step-00000003").mkdir(parents=True)
    stub("srun", f"sleep 0.05; {before}; kill $PPID; {after}")
    stub("squeue", "echo TimeLimit")
    stub("scontrol", 'echo "$@" >>requeues')
    assert run_job() == 143
    assert [line for file in Path().glob("requeues") for line in file.read_text().splitlines()] == [
        "requeue 7"
    ] * requeues


@pytest.mark.parametrize(
    ("resume", "restarts", "saved", "is_auto"),
    [("never", 0, True, False), ("never", 1, False, True), ("base", 1, True, True), ("base", 1, False, False)],
)
def test_a_requeued_job_resumes_from_its_own_checkpoint(stub, resume, restarts, saved, is_auto):
    srun = stub("srun")
    if saved:
        Path("run/checkpoints/step-00000003").mkdir(parents=True)
    run_job(resume, restarts)
    assert ("train.resume=auto" in srun()) == is_auto
