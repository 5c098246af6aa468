"""A run that is killed again and again ends where the unbroken one does."""

import random
import threading
import time

import pytest
import torch

from ds_tp.checkpoint import saving
from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from tests.support.ranks import Ranks
from tests.support.tiny import column, run_config, stored, train, train_on_ranks, world_of
from tests.support.waiting import steps_logged, wait_until


def newest_step(folder):
    return max(map(step_of, list_checkpoints(folder)), default=0)


def unfinished_step(folder):
    """The step that is being saved, or 0. A checkpoint that is being removed has a draft's name too."""
    newest = max((step_of(path.with_name(path.stem[1:])) for path in folder.glob("checkpoints/.*")), default=0)
    return newest * (newest > newest_step(folder))


def has_trained_past_a_save(folder):
    return 0 < unfinished_step(folder) < steps_logged(folder)


def _train_with_a_slow_disk(config):
    """A tiny model is saved in a moment, so each save in the background is made to outlast the next step."""
    write_file = saving._write_file

    def write_slowly(path, kind, tensors):
        if kind == "exp_avg" and threading.current_thread() is not threading.main_thread():
            step = step_of(path.with_name(path.parent.stem[1:]))
            wait_until(lambda: steps_logged(path.parents[2]) > step, "the next step")
            time.sleep(0.05)
        return write_file(path, kind, tensors)

    saving._write_file = write_slowly
    train(config)


def _while_training_wait_for(condition, ranks):
    wait_until(lambda: condition() or ranks.any_finished(), "a save", every=0.001)
    assert not ranks.any_finished(), ranks.results()


def survive(workspace, tmp_path, kills, layout):
    def config(name):
        changes = {"train.save_every": 1, "train.keep_last": 1}
        return run_config(workspace, tmp_path / name, layout, 1, 4 * kills + 8, **changes)

    draw, folder, inside_a_save, in_background = random.Random(0), tmp_path / "killed", 0, 0
    for kill in range(kills):
        before = newest_step(folder)
        with Ranks(
            world_of(layout), _train_with_a_slow_disk, config("killed")
        ) as ranks:  # leaving the block sends SIGKILL
            if kill % 5 == 4:
                time.sleep(draw.uniform(0, 0.6))  # while it starts and loads
            else:
                _while_training_wait_for(lambda before=before: newest_step(folder) > before, ranks)
                if kill % 2 == 0:
                    moment = unfinished_step if kill % 4 else has_trained_past_a_save
                    _while_training_wait_for(lambda moment=moment: moment(folder), ranks)
                time.sleep(draw.uniform(0, 0.15 if kill % 2 else 0.02))
        if kill % 5 != 4:  # or the draft is an earlier kill's
            inside_a_save += bool(unfinished_step(folder))
            in_background += has_trained_past_a_save(folder)
        assert newest_step(folder) >= before
    killed, unbroken = train_on_ranks(config("killed")), train_on_ranks(config("unbroken"))
    assert column(killed, "loss") == column(unbroken, "loss")
    torch.testing.assert_close(stored(folder), stored(tmp_path / "unbroken"), rtol=0, atol=0)
    assert len(list((folder / "checkpoints").iterdir())) == 1
    return inside_a_save, in_background


def test_a_few_kills(workspace, tmp_path):
    survive(workspace, tmp_path, 5, {"dp": 2})


@pytest.mark.slow
@pytest.mark.separate
def test_fifty_kills(workspace, tmp_path, capsys):
    inside_a_save, in_background = survive(workspace, tmp_path, 50, {"tp": 2, "dp": 2})
    with capsys.disabled():
        print(f"\n50 kills, {inside_a_save} of them inside a save, {in_background} of those after a further step.")
        print("The final weights are equal to the bit.")
    assert inside_a_save >= 10 and in_background >= 5
