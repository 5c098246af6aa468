"""Saving by the clock."""

from types import SimpleNamespace

import pytest

import ds_tp
from ds_tp.checkpoint import rotation
from ds_tp.training import checkpointer
from tests.support.ranks import SHARED
from tests.support.tiny import make_workspace, reuse_groups, run_config


@pytest.mark.parametrize(
    ("minutes", "save_seconds", "due_after"), [(None, 5, 1800), (None, 100, 5000), (2, 100, 120), (0, 5, None)]
)
def test_only_the_default_wait_grows_with_the_cost_of_a_save(monkeypatch, minutes, save_seconds, due_after):
    now = [0]
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: now[0]))
    clock = checkpointer.SaveClock(minutes)
    clock.restart(save_seconds)
    while now[0] < 10_000 and not clock.is_due():
        now[0] += 1
    assert now[0] == (due_after or 10_000)


def _train_with_one_clock_running(config):
    """A step takes 20 minutes on rank 1, and no time on rank 0."""
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    clock = SimpleNamespace(monotonic=lambda: 1200 * trainer.step * trainer.parallel_context.rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointer, "time", clock)
        trainer.train()


def test_by_default_all_ranks_save_when_half_an_hour_has_passed_on_any(tmp_path):
    config = run_config(make_workspace(tmp_path), tmp_path / "run", {"dp": 2}, steps=5, **{"train.keep_last": 9})
    SHARED.run(2, _train_with_one_clock_running, config)
    assert [rotation.step_of(path) for path in rotation.list_checkpoints(tmp_path / "run")] == [2, 4, 5]
