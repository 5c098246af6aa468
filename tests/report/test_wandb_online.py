"""The real client in online mode, against a server on the loopback."""

import io
import os
import re
import shlex
import subprocess
import sys

import pytest
import wandb

from ds_tp.report import RunLog, read_run
from tests.support import wandb_file
from tests.support.report_samples import make_config, make_row, write_run
from tests.support.waiting import wait_until
from tests.support.wandb_server import KEY, StoredRun, serving

RUN = "abc123"  # as `write_run` names it


@pytest.fixture
def server(monkeypatch, no_account):
    with serving() as server:
        variables = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
        # The machine monitor would ask a cloud's metadata address.
        variables |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
        variables |= {"WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url}
        # A request for any other host would come here too, and fail the test.
        proxies = {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}
        for name, value in (variables | proxies | {name.upper(): value for name, value in proxies.items()}).items():
            monkeypatch.setenv(name, value)
        (settings := wandb.Settings()).update_from_env_vars(os.environ)
        assert settings.base_url == server.url and settings.x_disable_stats is settings.x_disable_machine_info is True
        yield server
    assert not server.elsewhere


def losses(server):
    return {row["_step"]: row["loss"] for row in server.runs[RUN].history}


def test_a_run_and_its_resume_arrive_with_each_step_once(server, tmp_path):
    config = make_config(tmp_path, wandb={"project": "p"})
    printed = write_run(config, [make_row(step, loss=1.0) for step in (1, 2, 3)])
    assert f"W&B run: {server.url}/lab/p/runs/{RUN}" in printed and printed.count("W&B") == 1
    assert server.runs[RUN].config["layout"] == "tp 2 x cp 2 x dp 1 x pp 1" and server.runs[RUN].exit_code == 0

    del server.runs[RUN].history[2:]  # as if the job had been killed before the upload
    assert write_run(config, [make_row(4, loss=2.0)], first_step=4).count("W&B") == 1
    rows = [{key: value for key, value in row.items() if key[0] != "_"} for row in server.runs[RUN].history]
    assert rows == read_run(tmp_path).rows and losses(server) == {1: 1, 2: 1, 3: 1, 4: 2}


@pytest.mark.parametrize("can_rewind", [True, False], ids=["rewind", "a server without it"])
def test_steps_that_are_run_again(server, tmp_path, can_rewind):
    earlier = [make_row(step, loss=1.0) for step in (1, 2, 3)]
    write_run(make_config(tmp_path), earlier)
    server.runs[RUN] = StoredRun("ds-tp", history=[row | {"_step": row["step"]} for row in earlier])
    server.can_rewind = can_rewind
    printed = write_run(make_config(tmp_path, wandb={}), [make_row(step, loss=2.0) for step in (2, 3, 4)], first_step=2)
    assert [row["_step"] for row in server.runs[RUN].history] == [1, 2, 3, 4]
    assert losses(server) == ({1: 1, 2: 2, 3: 2, 4: 2} if can_rewind else {1: 1, 2: 1, 3: 1, 4: 2})
    assert ("keeps the earlier values of steps 2 to 3" in printed) != can_rewind


def test_after_an_outage_the_notice_s_command_uploads_the_rest(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    stream = io.StringIO()
    with RunLog(make_config(tmp_path / "a run", wandb={}), run_id=RUN, first_step=1, stream=stream) as log:
        wait_until(lambda: "W&B run:" in stream.getvalue(), "the run to open", seconds=60)
        server.is_down = True
        for step in (1, 2):
            log.log(make_row(step, loss=1.0))
    assert not losses(server) and "stopped" not in stream.getvalue()
    server.is_down = False
    monkeypatch.delenv("WANDB_FINISH_TIMEOUT")
    command = shlex.split(re.search("`(wandb sync .*)`", stream.getvalue())[1])
    subprocess.run([sys.executable, "-m", *command], check=True, cwd=tmp_path, timeout=100)
    assert losses(server) == {1: 1, 2: 1}


@pytest.mark.parametrize("fault", ["a refused key", "an outage at the start"])
def test_a_run_that_cannot_go_online_is_logged_offline(server, tmp_path, monkeypatch, fault):
    if fault == "a refused key":
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
    else:
        server.is_down = True
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    printed = write_run(make_config(tmp_path, wandb={}), [make_row(step) for step in (1, 2)])
    assert "so it logs offline" in printed and "stopped" not in printed
    assert [row["step"] for row in wandb_file.read_run(tmp_path)[1]] == [1, 2] and not server.runs
