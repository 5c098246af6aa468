import io
from types import SimpleNamespace

import psutil
import pytest
import wandb

from ds_tp.errors import UserError
from ds_tp.report import RunLog, read_run
from ds_tp.report.logging import wandb_mirror
from tests.support import wandb_file
from tests.support.report_samples import make_config, make_row, write_run
from tests.support.waiting import wait_until


def test_with_no_account_a_resumed_run_holds_each_step_once(tmp_path, capfd):
    options = {"project": "p", "group": "g", "tags": ["t"]}
    printed = write_run(make_config(tmp_path, wandb=options), [make_row(step, loss=1.0) for step in (1, 2, 3)])
    assert "W&B" not in printed
    assert [row["step"] for row in wandb_file.read_run(tmp_path)[1]] == [1, 2, 3]

    resumed = make_config(tmp_path, steps=40, wandb=options | {"mode": "online"}, tp_mode="reduce_scatter")
    rows = [make_row(step, loss=2.0) for step in range(3, 41)]
    assert write_run(resumed, rows, first_step=3).count("not logged in") == 1

    config, history, (run,) = wandb_file.read_run(tmp_path)
    assert (run.run_id, run.project, run.run_group, run.tags) == ("abc123", "p", "g", ["t"])
    assert config.items() >= resumed.resolved().to_dict().items()
    assert (config["layout"], config["tp_mode"]) == ("tp 2 x cp 2 x dp 1 x pp 1", "reduce_scatter")
    assert [row["_step"] for row in history] == list(range(1, 41))
    assert [{k: v for k, v in row.items() if not k.startswith("_")} for row in history] == read_run(tmp_path).rows
    assert not {"stats", "environment", "output_raw"} & {
        record.WhichOneof("record_type") for record in wandb_file.read_records(tmp_path)
    }
    assert capfd.readouterr() == ("", "")


def test_wandb_mode_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    write_run(make_config(tmp_path, wandb={}), [make_row(1)])
    assert not (tmp_path / "wandb").exists()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_stuck_service_costs_one_notice_and_does_not_hold_up_a_stop(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(wandb_mirror, "PATIENCE_SECONDS", 10**6)  # so that only the hurry can end the wait
    monkeypatch.setattr(wandb_mirror, "HURRIED_SECONDS", 0.5)
    stream = io.StringIO()
    with RunLog(make_config(tmp_path, wandb={"mode": "offline"}), run_id="r", first_step=1, stream=stream) as log:
        wait_until(lambda: any(tmp_path.glob("wandb/offline-run-*/*.wandb")), "the run's file", 60)
        worker = psutil.Process(log._wandb._worker.pid)
        (service,) = worker.children()
        getattr(service, fault)()
        log.hurry()
        for step in range(1, 5):
            log.log(make_row(step))
    assert stream.getvalue().count("W&B logging stopped") == 1
    assert len(read_run(tmp_path).rows) == 4
    wait_until(lambda: not _alive(worker) and not _alive(service), "the processes to end", 60)


def test_the_worker_gives_up_on_a_slow_client_by_itself(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(wandb_mirror, "PATIENCE_SECONDS", 1)
    stream = io.StringIO()
    with RunLog(make_config(tmp_path / "run", wandb={}), run_id="r", first_step=1, stream=stream):
        wait_until(lambda: "W&B logging stopped" in stream.getvalue(), "the notice", 60)


def test_a_login_is_found_in_the_environment_or_netrc(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=wandb.Settings(base_url="https://wb.invalid")))
    assert not wandb_mirror.logged_in()
    (tmp_path / "netrc").write_text(f"machine wb.invalid login user password {'a' * 40}")
    assert wandb_mirror.logged_in()
    monkeypatch.setenv("WANDB_API_KEY", "malformed")
    assert not wandb_mirror.logged_in()


def test_shared_mode_is_refused_unless_the_config_has_a_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "shared")
    with pytest.raises(UserError, match="WANDB_MODE = 'shared': a shared run has no step counter"):
        make_config(tmp_path, wandb={})
    assert make_config(tmp_path, wandb={"mode": "offline"}).wandb.mode == "offline"
