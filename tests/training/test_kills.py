"""A run that is killed again and again ends where the unbroken one does."""

import random
import time

import pytest
import torch

from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from tests.support.ranks import Ranks
from tests.support.tiny import column, run_config, stored, train, train_on_ranks, world_of
from tests.support.waiting import wait_until


def newest_step(folder):
    return max(map(step_of, list_checkpoints(folder)), default=0)


def is_saving(folder):
    return any(step_of(path.with_name(path.stem[1:])) > newest_step(folder) for path in folder.glob("checkpoints/.*"))


def _while_training_wait_for(condition, ranks):
    wait_until(lambda: condition() or ranks.any_finished(), "a save", every=0.001)
    assert not ranks.any_finished(), ranks.results()


def survive(workspace, tmp_path, kills, layout):
    def config(name):
        changes = {"train.save_every": 1, "train.keep_last": 1}
        return run_config(workspace, tmp_path / name, layout, 1, 4 * kills + 8, **changes)

    draw, folder, inside_a_save = random.Random(0), tmp_path / "killed", 0
    for kill in range(kills):
        before = newest_step(folder)
        with Ranks(world_of(layout), train, config("killed")) as ranks:  # leaving the block sends SIGKILL
            if kill % 5 == 4:
                time.sleep(draw.uniform(0, 0.6))  # while it starts and loads
            else:
                _while_training_wait_for(lambda before=before: newest_step(folder) > before, ranks)
                if kill % 2 == 0:
                    _while_training_wait_for(lambda: is_saving(folder), ranks)
                time.sleep(draw.uniform(0, 0.15 if kill % 2 else 0.02))
        inside_a_save += is_saving(folder)
        assert newest_step(folder) >= before
    killed, unbroken = train_on_ranks(config("killed")), train_on_ranks(config("unbroken"))
    assert column(killed, "loss") == column(unbroken, "loss")
    torch.testing.assert_close(stored(folder), stored(tmp_path / "unbroken"), rtol=0, atol=0)
    assert len(list((folder / "checkpoints").iterdir())) == 1
    return inside_a_save


def test_a_few_kills(workspace, tmp_path):
    survive(workspace, tmp_path, 5, {"dp": 2})


@pytest.mark.slow
@pytest.mark.separate
def test_fifty_kills(workspace, tmp_path, capsys):
    inside_a_save = survive(workspace, tmp_path, 50, {"tp": 2, "dp": 2})
    with capsys.disabled():
        print(f"\n50 kills, {inside_a_save} of them inside a save; the final weights are equal to the bit")
    assert inside_a_save >= 10
