"""Signals and stuck collectives."""

import os
import signal
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch

import ds_tp
from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from ds_tp.engine.backend import Backend
from tests.support.jobs import Job, deepspeed_launchers
from tests.support.ranks import Ranks, run_ranks
from tests.support.tiny import (
    context_for,
    deepspeed_config,
    describe,
    random_samples,
    read_metrics,
    run_config,
    tiny_model,
    train,
)
from tests.support.waiting import steps_logged, wait_until


def wait_for_a_step(folder):
    wait_until(lambda: steps_logged(folder), "the first step")


def assert_saved_where_it_stopped(folder):
    assert step_of(list_checkpoints(folder)[-1]) == read_metrics(folder)[-1]["step"] < 10**6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_one_rank_makes_all_save_and_stop(workspace, tmp_path, number):
    with Ranks(2, train, run_config(workspace, tmp_path, {"pp": 2}, steps=10**6)) as ranks:
        wait_for_a_step(tmp_path)
        os.kill(ranks.processes[1].pid, number)
        ranks.results()
    assert_saved_where_it_stopped(tmp_path)


@pytest.fixture
def endless(workspace, tmp_path):
    """The config file of a run into `tmp_path / "run"` that only a signal ends."""
    file = tmp_path / "config.json"
    file.write_text(run_config(workspace, tmp_path / "run", {"tp": 2}, steps=10**6).model_dump_json())
    return file


def test_the_command_saves_on_ctrl_c_behind_tee_and_leaves_no_process(endless, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    tee = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with Job(pipe, "-m", "ds_tp", "train", endless, "wandb.mode=offline") as job:
        wait_for_a_step(tmp_path / "run")
        family = psutil.Process(job.launcher.pid).children(recursive=True)
        os.close(tee)  # Ctrl-C ends it too
        os.killpg(job.launcher.pid, signal.SIGINT)
        job.launcher.join(120)
    assert job.launcher.exitcode == 0
    assert_saved_where_it_stopped(tmp_path / "run")
    _, alive = psutil.wait_procs(family, timeout=30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_the_command_saves_on_a_hang_up_and_needs_no_wandb(endless, tmp_path):
    with Job(tmp_path / "output", "-m", "ds_tp", "train", endless, absent=["wandb"]) as job:
        wait_for_a_step(tmp_path / "run")
        os.kill(job.launcher.pid, signal.SIGHUP)
        status, lines = job.finish()
    assert (status, lines[-1][:30]) == (0, "Stopped by a signal, and saved")
    assert_saved_where_it_stopped(tmp_path / "run")


def test_the_command_waits_for_a_slow_rank_until_a_second_ctrl_c(endless, tmp_path):
    with Job(tmp_path / "output", "-m", "ds_tp", "train", endless) as job:
        wait_for_a_step(tmp_path / "run")
        ranks = psutil.Process(job.launcher.pid).children()
        ranks[1].suspend()
        os.kill(job.launcher.pid, signal.SIGINT)
        wait_until(lambda: "Ctrl-C again" in job.output.read_text(), "the notice")
        job.launcher.join(0.5)
        assert all(rank.is_running() for rank in ranks)
        os.kill(job.launcher.pid, signal.SIGINT)
        status, lines = job.finish()
    assert (status, lines[-1]) == (1, "ds-tp: error: stopped by a signal before it could finish.")


def test_no_rank_outlives_a_killed_command(endless, tmp_path):
    with Job(tmp_path / "output", "-m", "ds_tp", "train", endless) as job:
        wait_for_a_step(tmp_path / "run")
        job.launcher.kill()
        assert job.finish()[0] == -signal.SIGKILL


@pytest.mark.parametrize("target", ["rank", "launcher"])
def test_a_stop_under_deepspeed_s_launcher_is_not_taken_for_a_failure(endless, tmp_path, target):
    (launcher,) = deepspeed_launchers(1, 2)
    with Job(tmp_path / "output", *launcher, "--module", "ds_tp.train", "--config-file", endless) as job:
        wait_for_a_step(tmp_path / "run")
        process = psutil.Process(job.launcher.pid)
        (process if target == "launcher" else process.children()[1]).terminate()
        status, lines = job.finish()
    assert status == (1 if target == "launcher" else 0)  # DeepSpeed's launcher exits with 1 after any signal
    assert not [line for line in lines if "ds-tp: error" in line]
    assert_saved_where_it_stopped(tmp_path / "run")


def _step_alone(layout, zero, checks_samples):
    sizes = (layout.get(axis, 1) for axis in ("tp", "pp", "dp", "cp"))
    context_for(layout)  # lets both ranks arrive before the short timeout applies
    context = ds_tp.ParallelContext(*sizes, timeout_seconds=2)
    engine = ds_tp.initialize(ds_tp.parallelize(tiny_model(), context), context, deepspeed_config(zero))
    torch.distributed.group.WORLD.set_timeout(timedelta(seconds=2))  # ZeRO-3 uses it, and it had the long one
    if context.rank == 1:
        with pytest.raises(ds_tp.CollectiveError) as caught, ds_tp.Meter(context.device):
            (partial(ds_tp.train_step, engine) if checks_samples else Backend(engine).train_step)(random_samples(4, 8))
        return str(caught.value)
    return None


@pytest.mark.parametrize(
    ("layout", "zero", "named"),
    [
        ({"tp": 2}, 0, "all_reduce on the tp axis"),
        ({"cp": 2}, 0, "send_recv on the cp axis"),
        ({"cp": 2}, 3, "broadcast on the dp axis"),
        ({"tp": 2}, 0, "Comparing the ranks' inputs"),
    ],
    ids=describe,
)
def test_a_stuck_collective_names_its_axis_and_operation(layout, zero, named):
    assert run_ranks(2, _step_alone, layout, zero, "inputs" in named)[1].startswith(f"{named} timed out")
