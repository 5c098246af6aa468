"""Signals, dead ranks, stuck collectives and non-finite numbers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import ds_tp
from ds_tp.checkpoint.series import list_checkpoints, step_of
from ds_tp.engine.state import fragments
from ds_tp.processes.failures import Failure, first_cause
from tests.ranks import Ranks, run_ranks
from tests.tiny import (
    context_for,
    deepspeed_config,
    describe,
    random_samples,
    read_metrics,
    run_config,
    tiny_model,
    train,
)


def wait_for_a_step(folder, after=0):
    deadline = time.monotonic() + 200
    while not ((folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").read_text().count("\n") > after):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_saved_where_it_stopped(folder):
    assert step_of(list_checkpoints(folder)[-1]) == read_metrics(folder)[-1]["step"] < 10**6


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_one_rank_makes_all_save_and_stop(workspace, tmp_path, number):
    with Ranks(2, train, run_config(workspace, tmp_path, {"pp": 2}, steps=10**6)) as ranks:
        wait_for_a_step(tmp_path)
        os.kill(ranks.processes[1].pid, number)
        ranks.results()
    assert_saved_where_it_stopped(tmp_path)


def test_the_command_saves_on_ctrl_c_and_on_a_hang_up_and_names_a_dead_rank(workspace, tmp_path):
    folder, file = tmp_path / "run", tmp_path / "config.json"
    file.write_text(
        run_config(workspace, folder, {"tp": 2}, steps=10**6, **{"wandb.mode": "offline"}).model_dump_json()
    )

    def interrupt(act, after):
        command = [sys.executable, "-m", "ds_tp", "train", file]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        ) as job:
            try:
                wait_for_a_step(folder, after)
                family = psutil.Process(job.pid).children(recursive=True)
                act(job, family)
                job.wait(timeout=120)
                output = "\n" if job.stdout.closed else job.stdout.read()
            finally:
                job.kill()
        _, alive = psutil.wait_procs(family, timeout=30)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
        assert "Traceback" not in output
        return job.returncode, output.splitlines()[-1]

    def press_ctrl_c_behind_tee(job, _):
        job.stdout.close()
        os.killpg(job.pid, signal.SIGINT)

    assert interrupt(press_ctrl_c_behind_tee, 0)[0] == 0
    assert_saved_where_it_stopped(folder)

    assert interrupt(lambda job, _: job.send_signal(signal.SIGHUP), len(read_metrics(folder)))[0] == 0
    assert_saved_where_it_stopped(folder)

    def kill_rank_1(_, family):
        next(process for process in family if process.environ().get("RANK") == "1").kill()

    status, last_line = interrupt(kill_rank_1, len(read_metrics(folder)))
    assert (status, last_line[:26]) == (1, "ds-tp: error: rank 1 died ")


def test_the_first_real_error_outranks_its_echoes(tmp_path):
    Failure.of(ds_tp.CollectiveError("all_reduce on the tp axis lost a peer."), 0).record(tmp_path)
    Failure.of(KeyError("the cause"), 2).record(tmp_path)
    Failure.of(ValueError("a later one"), 1).record(tmp_path)
    assert str(first_cause(tmp_path, 3)) == "rank 2 failed:\nKeyError: 'the cause'"


def _step_alone(layout, zero):
    sizes = (layout.get(axis, 1) for axis in ("tp", "pp", "dp", "cp"))
    context_for(layout)  # lets both ranks arrive before the short timeout applies
    context = ds_tp.ParallelContext(*sizes, timeout_seconds=2)
    engine = ds_tp.initialize(ds_tp.parallelize(tiny_model(), context), context, deepspeed_config(zero))
    if context.rank == 1:
        with pytest.raises(ds_tp.CollectiveError) as caught, ds_tp.Meter(context.device):
            ds_tp.train_step(engine, random_samples(4, 8))
        return str(caught.value)
    return None


@pytest.mark.parametrize(
    ("layout", "zero", "named"),
    [
        ({"tp": 2}, 0, "all_reduce on the tp axis"),
        ({"cp": 2}, 0, "send_recv on the cp axis"),
        ({"cp": 2}, 3, "broadcast on the dp axis"),
    ],
    ids=describe,
)
def test_a_stuck_collective_names_its_axis_and_operation(layout, zero, named):
    assert run_ranks(2, _step_alone, layout, zero)[1].startswith(f"{named} timed out")


def _poisoned_step(config):
    steps = []

    def loss_fn(logprobs, _):
        return -logprobs.mean() * (torch.nan if len(steps) else 1)

    trainer = ds_tp.Trainer(config, loss_fn=loss_fn)
    steps.append(trainer.train_step())
    before = [fragment.holder.detach().clone() for fragment in fragments(trainer.engine)]
    with pytest.raises(ds_tp.RunError, match="Step 2 gave a non-finite result"):
        trainer.train()
    assert all(map(torch.equal, before, (fragment.holder for fragment in fragments(trainer.engine))))
    assert not list_checkpoints(Path(config.train.output_dir))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("layout", "zero"), [({"tp": 2}, 0), ({"pp": 2}, 0), ({"dp": 2}, 1), ({"cp": 2}, 3)], ids=describe
)
def test_a_non_finite_loss_reaches_neither_weights_nor_checkpoint(workspace, tmp_path, layout, zero, bf16):
    changes = {"train.save_every": 1, "deepspeed.bf16.enabled": bf16, "deepspeed.gradient_clipping": 0}
    run_ranks(2, _poisoned_step, run_config(workspace, tmp_path, layout, zero, **changes))
