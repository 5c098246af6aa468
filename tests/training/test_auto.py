"""Runs whose layout the planner chooses."""

import io
import json
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import ds_tp
from ds_tp.cli import main
from ds_tp.planner.auto import Device, cluster_of
from ds_tp.planner.cluster import PRESETS
from ds_tp.planner.job import Layout, Workload, describe
from ds_tp.planner.layouts import layout_series
from ds_tp.planner.memory import memory
from ds_tp.planner.request import without_layout
from ds_tp.report.files import read_config, read_starts
from tests.support.ranks import SHARED
from tests.support.tiny import column, make_workspace, read_metrics, reuse_groups, run_config, train, train_on_ranks

MICRO, STAGE = "deepspeed.train_micro_batch_size_per_gpu", "deepspeed.zero_optimization.stage"
AUTO = {"parallelism": "auto", MICRO: None, STAGE: None}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("auto"))


def _train(config, host_bytes):
    reuse_groups()
    short_of_memory = mock.patch("ds_tp.planner.auto.available_host_bytes", return_value=host_bytes)
    with short_of_memory, redirect_stdout(output := io.StringIO()):
        train(config)
    return output.getvalue()


def train_auto(config, ranks=2, host_bytes=10**10):
    """The layout that the run stored, and what it printed."""
    output = SHARED.run(ranks, _train, config, host_bytes)[0]
    return Layout.of(ds_tp.Config(**read_config(Path(config.train.output_dir)))), output


def test_the_choice_fits_is_kept_by_a_resume_and_trains_as_one_process_does(workspace, tmp_path):
    config = run_config(workspace, tmp_path / "run", steps=1, **AUTO)
    job = replace(Workload.of(without_layout(config)), compiles=False)
    least = min(memory(job, series[0]).total for series in layout_series(job, 2, {"recompute": True}))
    layout, output = train_auto(config, host_bytes=2 * 1.2 * least)
    assert memory(job, layout).total < 1.2 * least
    assert f"{describe(layout)}; expected to need" in output

    again, output = train_auto(config.updated({"train.steps": 2}))
    assert (again, "as chosen before the resume" in output) == (layout, True)
    train_on_ranks(config.updated({"train.steps": 3, "parallelism.cp": 2}))
    roomy, _ = train_auto(config.updated({"train.steps": 4}))
    assert roomy != layout
    train_auto(config.updated({"train.steps": 5}), ranks=1)

    assert [start.config["parallelism"]["cp"] for start in read_starts(tmp_path / "run")][2] == 2
    expected = train_on_ranks(run_config(workspace, tmp_path / "alone", steps=5))
    for key in ("loss", "grad_norm"):
        assert column(read_metrics(tmp_path / "run"), key) == pytest.approx(column(expected, key), rel=1e-4)


@pytest.mark.slow
def test_what_the_config_pins_stays_even_at_a_resume(workspace, tmp_path):
    config = run_config(workspace, tmp_path, steps=1, **AUTO | {STAGE: 2, MICRO: 1})
    layout, _ = train_auto(config)
    assert (layout.zero, layout.micro) == (2, 1)
    offloaded = {"train.steps": 2, "deepspeed.zero_optimization.offload_optimizer.device": "cpu"}
    layout, _ = train_auto(config.updated(offloaded))
    assert (layout.zero, layout.micro, layout.optimizer_offload) == (2, 1, True)


@pytest.mark.slow
def test_the_command_starts_as_many_ranks_as_asked(workspace, tmp_path, capfd):
    config = run_config(workspace, tmp_path / "run", **AUTO | {"train.steps": None, "train.epochs": 0.25})
    (file := tmp_path / "run.json").write_text(json.dumps(config.to_dict()))
    assert main(["train", str(file), "--gpus", "2"]) == 0
    assert "(2 ranks)" in capfd.readouterr().out
    assert len(read_metrics(tmp_path / "run")) == 2
    assert main(["train", str(file), "--gpus", "2", "--tp", "2"]) == 2


def test_ranks_share_the_memory_of_their_device_and_the_smallest_counts():
    nodes = [
        Device(host, "NVIDIA A100-SXM4-40GB", gpu, 40e9, host_memory)
        for host, gpus, host_memory in (("a", "01", 5e11), ("b", "22", 4e11))
        for gpu in gpus
    ]
    cluster = cluster_of(nodes)
    assert (cluster.gpus_per_node, cluster.memory, cluster.host_memory) == (2, 20e9, 4e11)
    assert cluster.flops == PRESETS["a100"].flops
