"""Runs whose samples are dealt by cost."""

import json

import pytest

import ds_tp
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.stock import WITH_ADAM, Stock
from tests.support.tiny import describe, make_workspace, read_metrics, reuse_groups, run_config, world_of

LONG, SHORT = list(range(24)), [0, 1, 2] * 8


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """In each step, four samples of one document come before four of eight documents."""
    folder = make_workspace(tmp_path_factory.mktemp("lopsided"))
    rows = map(json.loads, (folder / "data.jsonl").read_text().splitlines())
    lines = [json.dumps(row | {"position_ids": LONG if n % 8 < 4 else SHORT}) for n, row in enumerate(rows)]
    (folder / "data.jsonl").write_text("\n".join(lines))
    return folder


def _long_samples_by_micro_batch(config, loss_fn=None):
    reuse_groups()
    trainer, counts = ds_tp.Trainer(config, loss_fn=loss_fn), []
    train_step = trainer._backend.train_step

    def counting(samples, *arguments):
        is_long = samples["position_ids"][:, -1] == LONG[-1]
        counts.append(is_long.reshape(-1, config.micro_batch_size).sum(1).tolist())
        return train_step(samples, *arguments)

    trainer._backend.train_step = counting
    trainer.train()
    return counts


@pytest.mark.parametrize(
    ("layout", "zero", "size", "expected"),
    [
        ({"dp": 2}, 1, 2, [1, 1]),
        ({"dp": 2}, 3, 1, [1, 1, 0, 0]),
        ({"pp": 2}, 0, 2, [1, 1, 1, 1]),
        swept({"dp": 2, "tp": 2}, 2, 2, [1, 1]),
        swept({"dp": 2, "cp": 2}, 0, 4, [2]),
        swept({"dp": 2, "pp": 2}, 1, 2, [1, 1]),
        swept({"dp": 2, "cp": 3}, 0, 2, [1, 1]),  # the last ranks have no cost to look up
    ],
    ids=describe,
)
def test_all_ranks_get_the_same_work_and_equal_one_process(lopsided, tmp_path, layout, zero, size, expected):
    changes = WITH_ADAM | {"deepspeed.train_micro_batch_size_per_gpu": size}
    config = run_config(lopsided, tmp_path, layout, zero, 4, **changes)
    assert SHARED.run(world_of(layout), _long_samples_by_micro_batch, config) == [[expected] * 4] * world_of(layout)
    Stock(lopsided).train(4).assert_matches(read_metrics(tmp_path), tmp_path)


def _mean_loss(logprobs, samples):
    return -logprobs.mean()


def test_a_loss_fn_gets_its_samples_in_order(lopsided, tmp_path):
    config = run_config(lopsided, tmp_path, {"dp": 2}, steps=1, **{"data.shuffle": False})
    assert SHARED.run(2, _long_samples_by_micro_batch, config, _mean_loss) == [[[2, 2]], [[0, 0]]]
