"""`ds-tp slurm` and launch/run_train.sh, against stand-ins for SLURM's commands."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ds_tp.cli import main
from ds_tp.launch.slurm import SAVE_SECONDS, signal_option

RUN_TRAIN = Path(__file__).parents[2] / "launch" / "run_train.sh"
NODES = """big* 800000 gpu:a100:8(S:0-1)
big* 900000 gpu:a100:8(S:0-1),shard:64
big* 100000 gpu:7
small 1 gpu:2080:4
cpu 64000 (null)"""


@pytest.fixture(autouse=True)
def login_node(tmp_path, monkeypatch, stub):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "ds_tp.training.preflight", SimpleNamespace(preflight=lambda config: None))
    stub("sinfo", f"echo '{NODES}'")
    Path("run.yaml").write_text(
        "{model: {name_or_path: m}, data: {path: d.txt, seq_len: 8}, train: {steps: 3}, parallelism: {tp: 4, dp: 4}}"
    )


@pytest.mark.parametrize(
    ("arguments", "directives"),
    [
        ([], ["--nodes=2", "--ntasks-per-node=8", "--gpus-per-node=8", "--signal=B:USR1@120"]),
        (["--partition=small"], ["--nodes=4", "--partition=small"]),
        (["--gpus-per-node=6", "--cpus-per-task=9"], ["--nodes=4", "--gpus-per-node=4", "--cpus-per-task=9"]),
        (["--sbatch-option", "mem=9G", "--sbatch-option=--exclusive"], ["--mem=9G", "--exclusive"]),
        (["parallelism=auto", "deepspeed.train_batch_size=8"], ["--ntasks=8", "--nodes=1"]),
        (["parallelism=auto", "deepspeed.train_batch_size=8", "--gpus=24"], ["--ntasks=24", "--nodes=3"]),
        (["--job-name", r"a $b\c"], [r"--job-name='a $b\\c'"]),
        (["train.output_dir=/runs/50% %j"], ["--output='/runs/50%% %%j/slurm/%j.out'"]),
    ],
)
def test_a_dry_run_prints_the_script_and_writes_nothing(arguments, directives, capsys):
    assert main(["slurm", "run.yaml", "--dry-run", *arguments]) == 0
    assert {f"#SBATCH {directive}" for directive in directives} <= set(capsys.readouterr().out.splitlines())
    assert list(Path().iterdir()) == [Path("run.yaml")]


@pytest.mark.parametrize(
    ("arguments", "variables", "requests"),
    [
        ([], {}, ["--mem=720000M"]),
        (["--gpus-per-node=4"], {}, ["--mem=360000M"]),
        (["--sbatch-option=mem-per-cpu=9G"], {}, ["--mem-per-cpu=9G"]),  # sbatch refuses two kinds at once
        ([], {"SBATCH_MEM_PER_NODE": "9G"}, []),
        (["--default-memory"], {}, []),
        (["--partition=small"], {}, []),  # 1 MB is what SLURM reports where memory is not configured
        (["--partition=cpu"], {}, []),
        (["--partition=of-another-cluster", "--gpus-per-node=4"], {}, []),
    ],
)
def test_a_gpu_job_asks_for_its_share_of_the_memory(arguments, variables, requests, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["slurm", "run.yaml", "--dry-run", *arguments]) == 0
    assert re.findall(r"^#SBATCH (--mem.*)", capsys.readouterr().out, re.MULTILINE) == requests


def test_only_a_dry_run_goes_on_without_slurm(stub, capsys):
    stub("sinfo", "echo no controller >&2; exit 1")
    assert main(["slurm", "run.yaml", "--dry-run"]) == 0
    assert main(["slurm", "run.yaml"]) == 2
    assert "sinfo failed:\nno controller" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--job-name=a\nb"], "line break"),
        (["train.output_dir=a\nb"], "line break"),
        (["train.output_dir=a\\b"], "backslash"),
        (["--time=2h"], "--time is '2h'"),
        (["--time=5", "--save-seconds=300"], "--save-seconds is 300"),
        (["--sbatch-option=-C fast"], "NAME=VALUE"),
        (["--partition=huge"], "big*, cpu, small"),
        (["--gpus-per-node=-1"], "at least 0"),
        (["--tp=0"], "parallelism.tp"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(arguments, message, capsys):
    assert main(["slurm", "run.yaml", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("run.yaml")]


@pytest.mark.parametrize(
    ("time", "seconds"), [("4", 60), ("2:00", 30), ("0:06:00", 90), ("0-0:2", 30), ("1-0", 120), ("UNLIMITED", 120)]
)
def test_a_short_job_is_warned_late(time, seconds):
    assert signal_option(time, None) == f"--signal=B:USR1@{seconds}"


def test_too_small_a_job_hands_over_its_settings_but_not_its_variables(stub, monkeypatch, capsys):
    job = {"JOB_ID": "7", "JOB_NUM_NODES": "1", "TASKS_PER_NODE": "1", "JOB_PARTITION": "cpu", "JOB_ACCOUNT": "lab"}
    for name, value in (job | {"JOB_NAME": "mine"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    stub("squeue", "echo 1-00:00:00")
    sbatch = stub("sbatch", 'echo "8$SLURM_JOB_ID;cluster"')
    assert main(["slurm", "run.yaml", "--use-allocation"]) == 0
    assert "Submitted batch job 8\n" in capsys.readouterr().out
    assert {"--ntasks=16", "--partition=cpu", "--account=lab", "--time=1-00:00:00"} <= set(sbatch())
    assert "--job-name=mine" in sbatch()
    assert "gpus" not in Path(sbatch()[-1]).read_text()


def test_run_train_starts_the_ranks_in_a_job_that_holds_them_and_refuses_to_change_that_job(stub):
    job = {"JOB_ID": "7", "JOB_NAME": "mine", "JOB_NUM_NODES": "1", "TASKS_PER_NODE": "16", "JOB_PARTITION": "cpu"}
    env = os.environ | {f"SLURM_{name}": value for name, value in job.items()} | {"DS_TP_PYTHON": sys.executable}
    stub("squeue", "echo 1-00:00:00")
    srun = stub("srun")
    command = [RUN_TRAIN, "--config-file", "run.yaml"]
    refused = subprocess.run([*command, "--time=5"], env=env, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, srun()) == (2, None)
    assert "--time cannot change a job that is running" in refused.stderr
    subprocess.run(command, env=env, check=True, timeout=60)
    assert "--ntasks=16" in srun()


def test_a_copy_of_run_train_finds_the_python_of_its_checkout(stub, tmp_path):
    checkout = tmp_path / "my checkout"
    (checkout / "launch").mkdir(parents=True)
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/python").write_text('#!/bin/bash\n[[ $1 == -c ]] || printf "%s|" "$@"')
    (checkout / ".venv/bin/python").chmod(0o755)
    stub("python", "exit 1")
    stub("python3", "exit 1")
    stub("squeue", f"echo '{checkout}/launch/run_train.sh'")
    env = os.environ | {"SLURM_JOB_ID": "7", "DS_TP_PYTHON": ""}
    command = [RUN_TRAIN, "--tp", "2", "--config-file", "a $b.yaml"]
    called = subprocess.check_output(command, env=env, text=True)
    assert called == "-m|ds_tp|slurm|a $b.yaml|--use-allocation|--tp|2|"


def test_run_train_asks_for_the_same_warning():
    assert f"#SBATCH --signal=B:USR1@{SAVE_SECONDS}\n" in RUN_TRAIN.read_text()
