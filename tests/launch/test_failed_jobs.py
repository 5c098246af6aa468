"""When one rank fails, the whole job ends, and its last line gives the rank and the cause."""

import os
import platform
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import ds_tp
from ds_tp.launch.failures import Failure
from ds_tp.launch.monitor import ExitStatus
from tests.support.jobs import Job, deepspeed_launchers
from tests.support.ranks import free_port
from tests.support.tiny import run_config

PLUGIN = "tests.support.planted_fault"  # importing it would plant the fault in this process
SCRIPT = Path(__file__).parents[1] / "support" / "planted_fault.py"
OUT_OF_MEMORY = "failed: OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. See documentation"
NCCL_WARNING = "  NCCL WARN NET/IB : Got completion with error 12"

# How the job starts, the rank and its fault, and what the last line says after the rank.
CASES = {
    ("train", "1:error"): OUT_OF_MEMORY,
    ("train", "0:SIGKILL"): "was killed by SIGKILL.",
    ("train", "1:sys.exit"): "failed: SystemExit: 3",
    ("train on gloo", "1:exit"): "exited with code 3, without a message.",
    ("verify", "1:SIGABRT"): "was killed by SIGABRT from NCCL's watchdog: Watchdog caught collective operation timeout",
    ("generate", "1:SIGSEGV"): "was killed by SIGSEGV.",
    ("deepspeed", "0:error"): OUT_OF_MEMORY,
    ("deepspeed", "1:SIGABRT"): "was killed by SIGABRT.",
    ("deepspeed on gloo", "1:SIGKILL"): "was killed by SIGKILL.",
    ("deepspeed on two nodes", "2:exit"): "exited with code 3, without a message.",
    ("torchrun", "1:error"): OUT_OF_MEMORY,
    ("a script under deepspeed", "1:error"): OUT_OF_MEMORY,
}


def commands(start, workspace, folder):
    """The Python arguments for each node."""
    nodes, file = 1 + start.endswith("two nodes"), folder / "config.json"
    plugins = [] if "script" in start else [PLUGIN]
    config = run_config(workspace, folder / "run", {"tp": 2, "dp": nodes}, **{"model.plugins": plugins})
    file.write_text(config.model_dump_json())
    if "deepspeed" in start:
        target = [SCRIPT] if "script" in start else ["--module", "ds_tp.train", "--config-file"]
        return [[*launcher, *target, file] for launcher in deepspeed_launchers(nodes, 2)]
    if start == "torchrun":
        flags = ["--nproc_per_node=2", f"--master_port={free_port()}", "--module", "ds_tp.train"]
        return [["-m", "torch.distributed.run", *flags, "--config-file", file]]
    if start == "generate":
        flags = ["--tp=2", "--tokenizer=bytes", "--prompt=ABC", f"--plugin={PLUGIN}"]
        return [["-m", "ds_tp", "generate", workspace / "model", *flags]]
    return [["-m", "ds_tp", start.split()[0], file]]


@pytest.fixture(scope="module")
def jobs(workspace, tmp_path_factory):
    """Each case's launchers. They mostly wait, so all start at once."""
    with ExitStack() as stack:
        started = {}
        for start, fault in CASES:
            folder = tmp_path_factory.mktemp("job")
            variables = {"PLANTED_FAULT": fault} | ({"PEERS_NOTICE": "1"} if "gloo" in start else {})
            started[start, fault] = [
                stack.enter_context(Job(folder / f"node-{node}.out", *command, **variables))
                for node, command in enumerate(commands(start, workspace, folder))
            ]
        yield started


@pytest.mark.parametrize(("start", "fault"), CASES)
def test_the_job_ends_and_its_last_line_names_the_rank_and_the_cause(jobs, start, fault):
    for job in jobs[start, fault]:
        status, lines = job.finish()
        assert lines[-1].startswith(f"ds-tp: error: rank {fault[0]} {CASES[start, fault]}"), "\n".join(lines)
        assert status != 0 if "deepspeed" in start and "error" not in fault else status == 1
        assert not any("lost a peer" in line for line in lines)


@pytest.mark.parametrize(("start", "fault"), [case for case in CASES if "script" not in case[0]])
def test_the_end_of_the_failed_ranks_log_is_shown_and_the_log_is_kept(jobs, start, fault):
    _, lines = jobs[start, fault][-1].finish()
    (log,) = re.findall(r"^The end of (.*):$", "\n".join(lines), re.MULTILINE)
    assert Path(log).name == f"rank-{fault[0]}.log"
    assert NCCL_WARNING in lines
    assert NCCL_WARNING.strip() in Path(log).read_text()


@pytest.mark.parametrize("case", [("train", "1:error"), ("deepspeed", "0:error"), ("generate", "1:SIGSEGV")])
def test_the_failed_ranks_stack_is_shown(jobs, case):
    assert any("in _fail_or_wait" in line for line in jobs[case][0].finish()[1])


def test_ranks_that_srun_started_end_each_other(workspace, tmp_path):
    ((*_, file),) = commands("train", workspace, tmp_path)
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
    # srun gives the node's name, whose address is not 127.0.0.1.
    shared |= {"MASTER_ADDR": "127.0.0.2", "MASTER_PORT": str(free_port()), "PLANTED_FAULT": "1:error"}

    def task(rank):
        own = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        return Job(tmp_path / f"task-{rank}.out", "-m", "ds_tp.train", "--config-file", file, **shared, **own)

    with task("0") as waiting, task("1") as failing:
        status, lines = failing.finish()
        assert (status, waiting.finish()[0]) == (1, -9)
    assert lines[-1].startswith(f"ds-tp: error: rank 1 {OUT_OF_MEMORY}")


def test_a_mistake_under_deepspeed_s_launcher_is_its_last_line_and_its_status(workspace, tmp_path):
    (command,) = commands("deepspeed", workspace, tmp_path)
    with Job(tmp_path / "output", *command, "--tp=3") as job:
        status, lines = job.finish()
    assert status == 2
    assert "but the world size is 2" in lines[-1]


@pytest.mark.parametrize(("end", "returncode"), [("exit 3", 3), ("kill -KILL $$", -9), ("exit 0", 0)])
def test_the_exit_status_is_read_without_being_the_parent(end, returncode):
    with subprocess.Popen(["sh", "-c", f"read line; {end}"], stdin=subprocess.PIPE) as process:
        status = ExitStatus(process.pid)
        process.stdin.close()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert status.read() == returncode
    is_kept = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 15) and hasattr(os, "pidfd_open")
    assert status.read() == (returncode if is_kept else None)


def test_a_silent_death_comes_before_any_error_and_then_the_earliest():
    errors = [Failure.of_error(KeyError("the cause"), 2), Failure.of_error(ValueError("a later one"), 1)]
    assert min(errors).summary == "rank 2 failed: KeyError: 'the cause'"
    assert min(*errors, Failure.of_exit(-9, 3)).summary == "rank 3 was killed by SIGKILL."


def test_known_errors_have_no_traceback_and_a_shared_mistake_names_no_rank():
    def shown(error, rank):
        failure = Failure.of_error(error, rank)
        return failure.status, str(failure)

    assert shown(ds_tp.UserError("Two mistakes:\n  a\n  b"), 0) == (2, "ds-tp: error: Two mistakes:\n  a\n  b")
    assert shown(ds_tp.UserError("No such file."), 8) == (2, "ds-tp: error: rank 8: No such file.")
    assert shown(ds_tp.RunError("The disk\nis full."), 0) == (1, "ds-tp: error: rank 0: The disk is full.")
    lost = ds_tp.CollectiveError("Connecting lost a peer.")
    lost.__cause__ = RuntimeError("Duplicate GPU detected")
    assert shown(lost, 1) == (1, "Duplicate GPU detected\nds-tp: error: rank 1: Connecting lost a peer.")


def test_an_earlier_runs_lines_are_not_shown_as_this_ones(tmp_path):
    log, failure = tmp_path / "rank-0.log", Failure.of_exit(1, 0)
    log.write_text("old\nnew\n")
    assert failure.with_log(str(log), 4).details == f"The end of {log}:\n  new"
    assert failure.with_log(str(log), 8) == failure
