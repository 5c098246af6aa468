"""Checkpoints across layouts, their safety, and export."""

import contextlib
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.manifest import file_checksum, read_manifest
from ds_tp.cli import main
from ds_tp.training.folder import RunFolder
from tests.support.ranks import Ranks, run_ranks
from tests.support.tiny import (
    column,
    context_for,
    deepspeed_config,
    make_workspace,
    random_samples,
    read_metrics,
    relative_error,
    run_config,
    stored,
    tiny_model,
    train,
    train_on_ranks,
    train_untouched,
)
from tests.support.wandb_file import read_run

FORMAT_1 = Path(__file__).parents[1] / "stored" / "checkpoint-format-1"
KINDS = ("weights", "exp_avg", "exp_avg_sq")


def assert_same_state(first, second):
    for kind in KINDS:
        torch.testing.assert_close(stored(first, kind), stored(second, kind), rtol=0, atol=0)


def _in_turn(function, configs):
    return {name: function(config) for name, config in configs.items()}


def run_in_turn(function, configs):
    """Rank 0's `function(config)` for each of a dict of configs. One set of ranks runs them all."""
    (world_size,) = {config.parallelism.world_size for config in configs.values()}
    return run_ranks(world_size, _in_turn, function, configs)[0]


def test_a_run_resumed_in_three_layouts_equals_one_process(workspace, tmp_path):
    legs = [({"tp": 2, "pp": 2}, 1), ({"cp": 2, "dp": 2}, 3), ({"tp": 2, "tp_mode": "reduce_scatter"}, 0)]
    for number, (layout, zero) in enumerate(legs, 1):
        rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, 3 * number, **{"data.shuffle": False}))
    losses, norms, weights = train_untouched(workspace, 9, partial(torch.optim.AdamW, lr=1e-2, weight_decay=0))
    assert column(rows, "step") == list(range(1, 10))
    assert column(rows, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(rows, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert all(relative_error(weight, weights[name]) < 1e-4 for name, weight in stored(tmp_path).items())


RESUMES = {
    "tp": ({"tp": 2}, 0, False),
    "pp-zero1": ({"pp": 2}, 1, False),
    "tp-bf16": ({"tp": 2}, 0, True),
    "pp-bf16": ({"pp": 2}, 0, True),
    "dp-zero2-bf16": ({"dp": 2}, 2, True),
    "dp-zero3-bf16": ({"dp": 2}, 3, True),
}


@pytest.fixture(scope="module")
def resumes(workspace, tmp_path_factory):
    """For each case, a run of ten steps, and its last five again in other processes."""
    folder = tmp_path_factory.mktemp("resumes")
    scheduler = {"type": "WarmupCosineLR", "params": {"total_num_steps": 10, "warmup_num_steps": 3}}
    unbroken, resumed = {}, {}
    for name, (layout, zero, bf16) in RESUMES.items():
        changes = {"deepspeed.scheduler": scheduler, "deepspeed.bf16.enabled": bf16, "train.save_every": 5}
        changes["deepspeed.train_batch_size"] = 4 * layout.get("dp", 1)
        unbroken[name] = run_config(workspace, folder / name / "unbroken", layout, zero, 10, **changes)
        halfway = rotation.checkpoint_path(folder / name / "unbroken", 5)
        resumed[name] = unbroken[name].updated({"train.output_dir": folder / name / "resumed", "train.resume": halfway})
    run_in_turn(train, unbroken)
    run_in_turn(train, resumed)
    return folder


@pytest.mark.parametrize("name", RESUMES)
def test_five_and_five_steps_equal_ten(resumes, name):
    unbroken, resumed = (read_metrics(resumes / name / run) for run in ("unbroken", "resumed"))
    assert len(set(column(unbroken, "lr"))) > 7
    for key in ("step", "lr", "loss", "grad_norm"):
        assert column(resumed, key) == column(unbroken, key)[5:]
    assert_same_state(resumes / name / "resumed", resumes / name / "unbroken")


def _resave(config, target):
    trainer = ds_tp.Trainer(config)
    ds_tp.save_checkpoint(trainer.engine, target, read_manifest(Path(config.train.resume)).metadata)


def _resave_in_turn(workspace, first, folder):
    source = rotation.list_checkpoints(first)[-1]
    for number, (layout, zero) in enumerate([({"tp": 2}, 1), ({"cp": 3}, 3), ({"tp": 2}, 0)]):
        config = run_config(workspace, folder / f"run-{number}", layout, zero, **{"train.resume": source})
        source = folder / f"saved-{number}"
        run_ranks(config.parallelism.world_size, _resave, config, source)


@pytest.fixture(scope="module")
def at_tp_4(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("at_tp_4")
    train_on_ranks(run_config(workspace, folder, {"tp": 4}, steps=1))
    return folder


def test_changing_layout_changes_no_bit(workspace, at_tp_4, tmp_path):
    _resave_in_turn(workspace, at_tp_4, tmp_path)
    assert_same_state(tmp_path / "saved-2", at_tp_4)


@pytest.mark.slow
def test_changing_layout_changes_no_bit_under_another_hash_seed(workspace, at_tp_4, tmp_path):
    """It takes a fresh interpreter, since forked ranks share their server's seed."""
    script = f"import sys, pathlib, {__name__} as t; t._resave_in_turn(*map(pathlib.Path, sys.argv[1:]))"
    command = [sys.executable, "-c", script, workspace, at_tp_4, tmp_path]
    subprocess.run(
        command, env=os.environ | {"PYTHONHASHSEED": "1"}, cwd=Path(__file__).parents[2], check=True, timeout=300
    )
    assert_same_state(tmp_path / "saved-2", at_tp_4)


@pytest.fixture(scope="module")
def finished(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    changes = {"train.save_every": 1, "train.keep_last": 2, "wandb.mode": "offline"}
    train_on_ranks(run_config(workspace, folder, {"tp": 2, "dp": 2}, 3, **changes))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run", symlinks=True))


def _refusal(config, kind=ds_tp.UserError):
    with pytest.raises(kind) as caught:
        ds_tp.Trainer(config).train()
    return str(caught.value)


def _output(config):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        ds_tp.Trainer(config).train()
    return output.getvalue()


SHARD = "exp_avg-00001-0.safetensors"
DAMAGES = {
    "truncated": (SHARD, lambda data: data[:-4]),
    "altered": (SHARD, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "missing": (SHARD, None),
    "manifest": ("manifest.json", lambda data: data.replace(b'"step": 3', b'"step": 4')),
}


@pytest.fixture(scope="module")
def damaged(workspace, finished, tmp_path_factory):
    """A copy of the finished run for each damage to its newest checkpoint, and what resuming it printed."""
    folder, configs = tmp_path_factory.mktemp("damaged"), {}
    for name, (file_name, damage) in DAMAGES.items():
        run = shutil.copytree(finished, folder / name, symlinks=True)
        file = rotation.checkpoint_path(run, 3) / file_name
        if damage:
            file.write_bytes(damage(file.read_bytes()))
        else:
            file.unlink()
        configs[name] = run_config(workspace, run, {"dp": 2}, 3, **{"wandb.mode": "disabled" if damage else "offline"})
    return folder, run_in_turn(_output, configs)


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_checkpoint_is_named_and_passed_over(finished, damaged, name):
    folder, outputs = damaged
    run, newest = folder / name, rotation.checkpoint_path(folder / name, 3)
    assert [rotation.step_of(checkpoint) for checkpoint in rotation.list_checkpoints(finished)] == [2, 3]
    assert f"WARNING: {newest / DAMAGES[name][0]}" in outputs[name]
    assert column(read_metrics(run), "loss") == pytest.approx(column(read_metrics(finished), "loss"), rel=1e-5)
    assert newest.with_name(f"{newest.name}.damaged-1").is_dir()
    _, history, records = read_run(run)
    assert column(history, "step") == [1, 2, 3]
    assert {record.run_id for record in records} == {read_manifest(newest).metadata["run_id"]}


def test_a_run_with_no_whole_checkpoint_is_not_started_afresh(workspace, run):
    for checkpoint in rotation.list_checkpoints(run):
        (checkpoint / "manifest.json").write_text("{")
    assert "no complete checkpoint" in run_ranks(1, _refusal, run_config(workspace, run))[0]
    assert len(read_metrics(run)) == 3


def test_a_missing_tensor_is_an_error(workspace, run):
    newest = rotation.list_checkpoints(run)[-1]
    manifest, file = read_manifest(newest), newest / SHARD
    save_file({key: value for key, value in load_file(file).items() if "layers.1.mlp.up_proj" not in key}, file)
    manifest.files[file.name].update(bytes=file.stat().st_size, sha256=file_checksum(file))
    (newest / "manifest.json").write_text(manifest.to_json())
    assert (
        "lacks part of the tensor model.layers.1.mlp.up_proj" in run_ranks(1, _refusal, run_config(workspace, run))[0]
    )


MISFITS = {
    "order": ({"data.seq_len": 48, "train.seed": 1}, ["data.seq_len was 24, and is now 48", "train.seed was 0"]),
    "model": ({"model.overrides": {"rms_norm_eps": 0.1}}, ["model.rms_norm_eps"]),
    "optimizer": ({"deepspeed.optimizer": {"type": "SGD", "params": {"lr": 1.0}}}, ["optimizer.type was 'AdamW'"]),
    "steps": ({"train.steps": 2}, ["the checkpoint is at step 3"]),
    "never": ({"train.resume": "never"}, ["holds a run"]),
}


@pytest.fixture(scope="module")
def refusals(workspace, finished, tmp_path_factory):
    run = shutil.copytree(finished, tmp_path_factory.mktemp("layout_errors") / "run", symlinks=True)
    return run_in_turn(_refusal, {name: run_config(workspace, run, **MISFITS[name][0]) for name in MISFITS})


@pytest.mark.parametrize("name", MISFITS)
def test_a_config_that_does_not_fit_is_refused(refusals, name):
    assert all(part in refusals[name] for part in MISFITS[name][1]), refusals[name]


def _fork(config, same_folder_with_other_data):
    assert "not those it was trained on" in _refusal(same_folder_with_other_data)
    train(config)
    assert "has gone on to step-00000004" in _refusal(config)


def test_other_data_is_refused_and_another_folder_forks_the_run(workspace, finished, run, tmp_path):
    fork = run_config(workspace, tmp_path / "fork", steps=4, **{"train.resume": finished})
    other_data = {"data.path": make_workspace(tmp_path, rows=9) / "data.jsonl"}
    run_ranks(1, _fork, fork, run_config(workspace, run, steps=4, **other_data))
    assert column(read_metrics(tmp_path / "fork"), "step") == [4]


def test_a_checkpoint_that_was_moved_and_linked_back_loses_only_its_link(workspace, finished, run, tmp_path):
    for checkpoint in rotation.list_checkpoints(run):
        checkpoint.symlink_to(checkpoint.rename(tmp_path / checkpoint.name))
    (run / "checkpoints/.step-00000001.partial").symlink_to(tmp_path / "step-00000002")  # of a removal that failed
    train_on_ranks(run_config(workspace, run, steps=5, **{"train.save_every": 1, "train.keep_last": 1}))
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000005"]
    assert_same_state(tmp_path / "step-00000002", rotation.checkpoint_path(finished, 2))
    assert_same_state(tmp_path / "step-00000003", finished)


def test_an_old_checkpoint_that_cannot_be_removed_costs_only_a_notice(workspace, run):
    folder = RunFolder(run_config(workspace, run, **{"train.keep_last": 1}))
    with mock.patch("shutil.rmtree", side_effect=PermissionError("read-only")):
        assert folder.prune() == ["WARNING: an old checkpoint was not removed: read-only"]
    assert (folder.prune(), [path.name for path in (run / "checkpoints").iterdir()]) == ([], ["step-00000003"])


def _hold(config):
    global _held
    _held = ds_tp.Trainer(config)


def _refusal_at_once(config):
    with mock.patch("ds_tp.training.folder._LOCK_WAIT_SECONDS", 0):
        return _refusal(config)


def test_two_runs_cannot_share_a_folder(workspace, tmp_path):
    configs = {"in use": run_config(workspace, tmp_path), "a model's": run_config(workspace, workspace / "model")}
    with Ranks(1, _hold, configs["in use"]) as first:
        first.results()
        messages = run_in_turn(_refusal_at_once, configs)
    assert "another run is using" in messages["in use"]
    assert "not a run's" in messages["a model's"]


def _with_a_full_disk(config):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    return _refusal(config, ds_tp.RunError)


def test_a_failed_write_leaves_the_last_checkpoint_good(workspace, finished, run):
    messages = run_ranks(2, _with_a_full_disk, run_config(workspace, run, {"tp": 2}, steps=4, **{"train.keep_last": 1}))
    assert all("failed on rank 1" in message and "earlier checkpoints are untouched" in message for message in messages)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000002", "step-00000003"]
    assert_same_state(run, finished)


def _saving_alone(folder):
    context = ds_tp.ParallelContext(2, 1, 1, timeout_seconds=3)
    engine = ds_tp.initialize(ds_tp.parallelize(tiny_model(), context), context, deepspeed_config())
    if context.rank == 0:
        with pytest.raises(ds_tp.CollectiveError, match="all ranks must call, timed out"):
            ds_tp.save_checkpoint(engine, folder / "alone")


def test_saving_on_one_rank_times_out_and_says_why(tmp_path):
    run_ranks(2, _saving_alone, tmp_path)


def _losses_with_dropout(folder, resume, trains_gate=False):
    context = context_for({"tp": 2})
    torch.manual_seed(int(resume))
    pg, mode = context.tp_pg, "reduce_scatter"
    model = torch.nn.Sequential(ds_tp.TensorParallelDropout(0.5, pg, mode), ds_tp.TensorParallelMLP(8, 8, pg, mode))
    model[1].gate_proj.weight.requires_grad = trains_gate
    engine = ds_tp.initialize(model, context, deepspeed_config(3, accumulation=1))
    losses = []
    for step in range(2 * resume, 4):
        if step == 2 and resume:
            assert ds_tp.load_checkpoint(engine, folder) == {"own": 1}
        elif step == 2:
            ds_tp.save_checkpoint(engine, folder, {"own": 1})
        loss = engine(torch.ones(4, 8)).square().sum()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses[-2:]


def test_dropout_and_frozen_weights_of_an_own_model_survive_a_resume(tmp_path):
    unbroken, resumed = (run_ranks(2, _losses_with_dropout, tmp_path / "saved", resume) for resume in (False, True))
    assert resumed == unbroken
    run_ranks(2, _resume_with_the_gate_unfrozen, tmp_path / "saved")


def _resume_with_the_gate_unfrozen(folder):
    with pytest.raises(ds_tp.UserError, match=r"gate_proj.weight was frozen when .* was saved.*Freeze it again"):
        _losses_with_dropout(folder, resume=True, trains_gate=True)


def _one_step_from(checkpoint):
    context = context_for({"tp": 2})
    model, weights = ds_tp.open_model(ds_tp.ModelConfig(**read_manifest(checkpoint).metadata["config"]["model"]))
    optimizer = {"type": "AdamW", "params": {"lr": 1e-2}}
    engine = ds_tp.initialize(
        ds_tp.parallelize(model, context), context, deepspeed_config(optimizer=optimizer), weights=weights
    )
    ds_tp.load_checkpoint(engine, checkpoint)
    return [float(ds_tp.train_step(engine, random_samples(4, 8, vocab=11)).loss) for _ in range(2)], engine.global_steps


def test_the_stored_checkpoint_of_format_1_opens(tmp_path):
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    losses, step = run_ranks(2, _one_step_from, FORMAT_1)[0]
    assert (losses, step) == (pytest.approx(expected["next_losses"], rel=1e-5), 4)
    assert main(["export", str(FORMAT_1), str(tmp_path / "out")]) == 0
    ids = random_samples(4, 8, vocab=11)["input_ids"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids, labels=ids).loss.item() == pytest.approx(
        losses[0]
    )
