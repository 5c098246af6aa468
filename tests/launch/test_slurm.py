"""Jobs on a real SLURM of one node."""

import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from ds_tp.config import Config
from ds_tp.launch.slurm import Allocation, JobScript, signal_option
from ds_tp.outputs import replace_file
from tests.support.local_slurm import local_slurm
from tests.support.tiny import read_metrics
from tests.support.waiting import steps_logged, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.separate, pytest.mark.timeout(900)]

RUN_TRAIN = Path(__file__).parents[2] / "launch" / "run_train.sh"
AWKWARD = """a b 'c' "d" $HOME `id` #%j 100%"""


@pytest.fixture
def slurm():
    with local_slurm() as cluster:
        yield cluster


def test_the_time_limit_saves_requeues_and_resumes_but_scancel_ends_it(slurm, config_file, tmp_path):
    run_dir = tmp_path / AWKWARD
    settings = ["--tp=2", f"train.output_dir={run_dir}", "train.steps=1000000", "train.resume=never"]
    options = ["--time=60", "--save-seconds=1200", f"--job-name={AWKWARD}"]
    job = re.search(r"job (\d+)", slurm.run(sys.executable, "-m", "ds_tp", "slurm", config_file, *settings, *options))[
        1
    ]
    assert slurm.show(job, "Name") == AWKWARD
    wait_until(lambda: steps_logged(run_dir), "the first step")

    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=15")  # SLURM's warning is now due
    wait_until(lambda: slurm.show(job, "RestartCnt") == "1", "the requeue", every=0.5)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    (saved,) = map(step_of, list_checkpoints(run_dir))
    wait_until(lambda: steps_logged(run_dir) > saved + 1, "the resumed steps")

    slurm.run("scancel", job)
    slurm.drain()
    log = (run_dir / "slurm" / f"{job}.out").read_text()
    assert f"saved at step {saved}." in log and f"Resuming after step {saved}," in log
    assert (slurm.show(job, "State"), slurm.show(job, "RestartCnt")) == ("CANCELLED", "1")
    assert [row["step"] for row in read_metrics(run_dir)] == list(range(1, steps_logged(run_dir) + 1))


def test_ranks_that_outlast_the_limit_are_requeued_from_their_last_checkpoint(slurm, tmp_path, stub):
    # In Python's place: a rank that has saved once, and answers neither the warning nor SIGTERM in time.
    stub("stuck", "trap '' USR1 TERM; mkdir -p run/checkpoints/step-00000005; ((SLURM_RESTART_COUNT)) || sleep 600")
    config = Config(model={"name_or_path": "m"}, data={"path": "d.txt", "seq_len": 8}, train={"steps": 9})
    with chdir(tmp_path), mock.patch("sys.executable", shutil.which("stuck")):
        script = JobScript(config.updated({"train.output_dir": "run"}), Allocation(1, 0, 1), [signal_option("1", 20)])
    replace_file(script.path, [script.text])
    job = slurm.run("sbatch", "--parsable", "--time=1", script.path)
    slurm.drain()
    assert (slurm.show(job, "State"), slurm.show(job, "RestartCnt")) == ("COMPLETED", "1")


def test_run_train_hands_16_ranks_to_a_job_that_can_hold_them(slurm, config_file, tmp_path):
    layout = ["--tp", "4", "--pp", "2", "--dp", "1", "--cp", "2", "--tp-mode", "reduce_scatter"]
    slurm.run("sbatch", RUN_TRAIN, "--config-file", config_file, *layout, cwd=tmp_path)
    slurm.drain()
    assert "Submitted batch job 2" in (tmp_path / "slurm-1.out").read_text()
    assert [slurm.show("2", field) for field in ("State", "NumTasks", "RestartCnt")] == ["COMPLETED", "16", "0"]
    assert steps_logged(config_file.with_name("run")) == 3


def test_a_gpu_job_gets_its_share_of_the_memory(config_file, tmp_path):
    with local_slurm(gpus=4) as slurm:
        arguments = [config_file, "--tp=2", f"train.output_dir={tmp_path}", "--sbatch-option=hold"]
        slurm.run(sys.executable, "-m", "ds_tp", "slurm", *arguments)
        assert slurm.show("1", "MinMemory") == "450M"


def test_run_train_fills_the_gpus_that_it_was_given(config_file, tmp_path):
    with local_slurm(gpus=4) as slurm:
        sbatch = ["sbatch", "--gpus-per-node=2", "--cpus-per-task=4", RUN_TRAIN]
        slurm.run(
            *sbatch, f"--config-file={config_file}", "train.output_dir=run", cwd=tmp_path, DS_TP_PYTHON=sys.executable
        )
        slurm.drain()
        assert slurm.run("squeue", "-h", "--states=all", "-o", "%i %T") == "1 COMPLETED"
    assert steps_logged(tmp_path / "run") == 3
    assert len(list((tmp_path / "run" / "logs").glob("rank-*"))) == 2
