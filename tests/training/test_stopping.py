"""A warning of the time limit that comes between two steps: during a save or an evaluation."""

import signal
from unittest import mock

import pytest

import ds_tp
from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from ds_tp.checkpoint.saving import Draft
from ds_tp.engine.backend import Backend
from ds_tp.report import RunLog
from tests.support.ranks import run_ranks
from tests.support.tiny import column, read_metrics, run_config

# Where rank 1 is signalled, and at which call. An evaluation has three batches.
MOMENTS = {
    "save": (Draft, "move_state_to", 1),
    "first batch": (Backend, "token_logprobs", 1),
    "last batch": (Backend, "token_logprobs", 3),
}


def _train_until_signalled(config, module, name, call):
    """How often the function was called, and whether the log was told to hurry."""
    run, function = ds_tp.Trainer(config), getattr(module, name)

    def signalling(*args):
        if spy.call_count == call and run.parallel_context.rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        return function(*args)

    with (
        mock.patch.object(module, name, autospec=True, side_effect=signalling) as spy,
        mock.patch.object(RunLog, "hurry") as hurry,
    ):
        run.train()
    return spy.call_count, hurry.called


def _at_each_moment(configs):
    return {moment: _train_until_signalled(configs[moment], *MOMENTS[moment]) for moment in MOMENTS}


@pytest.fixture(scope="module")
def stopped(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    held_out = {"data.eval_path": workspace / "data.jsonl", "train.eval_every": 2, "train.eval_samples": 24}
    changes = {moment: {"train.save_every": 2} if moment == "save" else held_out for moment in MOMENTS}
    configs = {moment: run_config(workspace, folder / moment, {"dp": 2}, 0, 9, **changes[moment]) for moment in MOMENTS}
    return folder, run_ranks(2, _at_each_moment, configs)


@pytest.mark.parametrize(("moment", "evaluated"), [("save", False), ("first batch", False), ("last batch", True)])
def test_all_ranks_stop_with_that_step_logged_and_saved_once(stopped, moment, evaluated):
    folder, ranks = stopped
    calls = MOMENTS[moment][2]
    assert [rank[moment] for rank in ranks] == [(calls, True), (calls, False)]
    rows = read_metrics(folder / moment)
    assert column(rows, "step") == [1, 2]
    assert ("eval/loss" in rows[-1]) == evaluated
    assert [step_of(checkpoint) for checkpoint in list_checkpoints(folder / moment)] == [2]
