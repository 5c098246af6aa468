"""Saves that are written while training goes on. Each is held back until later steps have changed the state."""

import signal
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ds_tp
from ds_tp.checkpoint import saving
from ds_tp.checkpoint.background import BackgroundWriter
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import checkpoint_path, list_checkpoints, step_of
from ds_tp.comm import host
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import read_metrics, reuse_groups, run_config, shared_context, stored, world_of

EVERY_2 = {"train.save_every": 2, "train.keep_last": 9}


class _AtStep3(ds_tp.Callback):
    """Lets the save of step 2 go on, and does what the case asks on rank 1."""

    def __init__(self, event):
        self.is_past, self._event = threading.Event(), event

    def on_step_end(self, trainer, metrics):
        if trainer.step != 3:
            return
        self.is_past.set()
        if self._event == "error":
            raise ds_tp.RunError("The callback failed.")
        if self._event == "stop" and trainer.parallel_context.rank == 1:
            trainer.stop()


class _OnSave(ds_tp.Callback):
    def on_save(self, trainer, directory):
        assert read_manifest(directory).step == trainer.step


def _train(config, event=None):
    """Return the steps that were saved in the background, and the error, if any."""
    reuse_groups()
    gate, in_background, write_file = _AtStep3(event), set(), saving._write_file
    trainer = ds_tp.Trainer(config, callbacks=[gate, _OnSave() if event == "on_save" else ds_tp.Callback()])
    is_rank_1 = trainer.parallel_context.rank == 1

    def write_late(path, *arguments):
        if threading.current_thread() is not threading.main_thread():
            in_background.add(int(path.parent.stem.removeprefix(".step-")))
            assert gate.is_past.wait(60)
            if event == "full disk" and is_rank_1:
                raise OSError("No space left on device")
        return write_file(path, *arguments)

    def signal_in_step_3(*_):
        if event == "signal" and is_rank_1 and trainer.step == 2:
            signal.raise_signal(signal.SIGUSR1)

    trainer.model.register_forward_hook(signal_in_step_3)
    transient = 10**15 * (event == "no memory" and is_rank_1)
    with (
        mock.patch.object(saving, "_write_file", write_late),
        mock.patch.object(host, "transient_host_bytes", return_value=transient),
        pytest.raises(ds_tp.RunError) if event in ("error", "full disk") else nullcontext() as caught,
    ):
        trainer.train()
    return sorted(in_background), caught and str(caught.value)


def saved_steps(folder):
    assert not list(folder.glob("checkpoints/.*"))
    return list(map(step_of, list_checkpoints(folder)))


@pytest.mark.parametrize(
    ("layout", "zero", "changes"),
    [
        ({"dp": 2}, 3, {"deepspeed.scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}),
        swept({}, 0, {"deepspeed.fp16.enabled": True, "deepspeed.fp16.initial_scale_power": 8}),
        swept({"tp": 2, "pp": 2}, 1, {"deepspeed.bf16.enabled": True}),
        swept({"cp": 2}, 2, {"deepspeed.zero_optimization.offload_optimizer.device": "cpu"}),
        swept({"tp": 2}, 0, {"model.lora.r": 4}),
    ],
    ids=["ZeRO-3", "fp16", "pp", "offload", "LoRA"],
)
def test_it_writes_the_same_bytes_as_a_blocking_save(workspace, tmp_path, layout, zero, changes):
    manifests = []
    for event, in_background in ((None, [2]), ("on_save", [])):
        config = run_config(workspace, tmp_path / str(event), layout, zero, 4, **EVERY_2, **changes)
        assert SHARED.run(world_of(layout), _train, config, event) == [(in_background, None)] * world_of(layout)
        assert saved_steps(tmp_path / str(event)) == [2, 4]
        assert ["save_seconds" in row for row in read_metrics(tmp_path / str(event))] == [False, False, True, False]
        manifests.append(vars(read_manifest(checkpoint_path(tmp_path / str(event), 2))) | {"metadata": None})
    assert manifests[0] == manifests[1]  # with the files' checksums
    torch.testing.assert_close(stored(tmp_path / "None"), stored(tmp_path / "on_save"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("event", "in_background", "saved"),
    [("signal", [2], [2, 3]), ("stop", [2], [2, 3]), ("error", [2], [2]), ("no memory", [], [2, 4])],
)
def test_the_checkpoints_after_each_event(workspace, tmp_path, event, in_background, saved):
    results = SHARED.run(2, _train, run_config(workspace, tmp_path, {"tp": 2}, steps=4, **EVERY_2), event)
    assert [steps for steps, _ in results] == [in_background] * 2
    assert saved_steps(tmp_path) == saved


def _has_room(available, planned):
    shared_context({"dp": 2})
    with mock.patch.multiple(host, available_host_bytes=lambda: available, transient_host_bytes=lambda: 100):
        return BackgroundWriter().has_room_for(SimpleNamespace(state_bytes=300), planned)


@pytest.mark.parametrize(("available", "planned", "fits"), [(1000, 0, True), (999, 0, False), (1000, 1, False)])
def test_the_copies_of_all_the_ranks_of_a_node_must_fit_beside_their_steps(available, planned, fits):
    assert SHARED.run(2, _has_room, available, planned) == [fits] * 2


def _planned_after_each_step(config):
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    return [trainer.train_step() and trainer._backend.stage().planned_host_bytes for _ in range(3)]


def test_memory_for_attention_s_outputs_is_announced_before_it_is_first_taken(workspace, tmp_path):
    config = run_config(workspace, tmp_path, {"activation_offload": True})
    assert [planned > 0 for planned in SHARED.run(1, _planned_after_each_step, config)[0]] == [False, True, False]


def test_a_failed_write_on_one_rank_stops_all_before_the_next_save_and_removes_nothing(workspace, tmp_path):
    config = run_config(workspace, tmp_path, {"tp": 2}, steps=1, **{"train.keep_last": 1})
    SHARED.run(2, _train, config)
    for _, error in SHARED.run(2, _train_with_one_save, config.updated({"train.steps": 500})):
        assert "failed on rank 1: No space left" in error and "earlier checkpoints are untouched" in error
    assert saved_steps(tmp_path) == [1]
    assert read_metrics(tmp_path)[-1]["step"] < 500


def _train_with_one_save(config):
    with mock.patch("ds_tp.training.checkpointer.SaveClock.is_due", side_effect=[True] + [False] * 500):
        return _train(config, "full disk")
