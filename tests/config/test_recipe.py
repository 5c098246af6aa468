"""Epochs, schedules and sources, as settings."""

import pytest

from ds_tp.config import Config
from tests.support.configs import make, refusal

AUTO = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
}
FIXED = {"type": "WarmupLR", "params": {"warmup_num_steps": 3}}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {}}, "train.steps is missing"),
        ({"train": {"steps": 5, "epochs": 1}}, "keep one of them"),
        ({"train": {"epochs": 0}}, "train.epochs = 0: should be greater than 0"),
        ({"train": {"steps": 5, "warmup_steps": 2, "warmup_ratio": 0.1}}, "keep one of them"),
        ({"train": {"steps": 5, "warmup_steps": 2.5}}, "a whole number of steps, or a fraction"),
        ({"train": {"steps": 5, "warmup_ratio": 2}}, "less than or equal to 1"),
        ({"train": {"steps": 5, "lr_scheduler_kwargs": {"min_lr": 0}}}, "they need train.lr_scheduler_type"),
        ({"train": {"steps": 5, "no_decay": ["norms"]}}, "each item should be 'norm', 'bias' or 'embedding'"),
        ({"train": {"steps": 5, "lr_scheduler_type": "cosine"}, "deepspeed": {"scheduler": FIXED}}, "a schedule too"),
        ({"train": {"steps": 5, "warmup_steps": 2}, "deepspeed": {"scheduler": FIXED}}, "a warm-up of 2 steps"),
        ({"train": {"steps": 5, "warmup_steps": 2, "lr_scheduler_type": "constant"}}, "use constant_with_warmup"),
        ({"data": {"seq_len": 8}}, "data.path is missing"),
        ({"data": {"seq_len": 8, "path": "a", "sources": [{"path": "b"}]}}, "keep one of them"),
        ({"data": {"seq_len": 8, "sources": []}}, "at least 1 item"),
        ({"data": {"seq_len": 8, "sources": ["a"]}}, "a list of blocks with a path and a weight"),
        (
            {"data": {"seq_len": 8, "sources": [{"path": "a", "wieght": 2}]}},
            "a list of blocks with a path and a weight",
        ),
        ({"data": {"seq_len": 8, "sources": [{"path": "a", "weight": 0}]}}, "each weight should be greater than 0"),
    ],
)
def test_refusals(sections, message):
    error = refusal(make, **sections)
    assert message in error and "mistakes" not in error


def test_a_change_replaces_the_other_way_to_say_it():
    config = make(train={"epochs": 2, "warmup_ratio": 0.1}, data={"seq_len": 8, "sources": [{"path": "a"}]})
    assert Config(**config.to_dict()) == config
    changed = config.updated({"train.steps": 5, "train.warmup_steps": 0, "data.path": "d.txt"})
    assert changed == make()
    assert "keep one of them" in refusal(config.updated, {"train.steps": 5, "train.epochs": 1})


@pytest.mark.parametrize("warmup", [{"warmup_steps": 3}, {"warmup_ratio": 0.11}, {"warmup_steps": 0.11}])
def test_an_auto_scheduler_is_filled_once_the_epochs_are_counted(warmup):
    sent = make(train={"epochs": 2, **warmup}, deepspeed={"scheduler": AUTO}).resolved().to_dict()
    config = Config(**sent).with_steps(20)
    assert config.deepspeed["scheduler"]["params"] == {
        "warmup_num_steps": 3,
        "total_num_steps": 20,
        "warmup_max_lr": 1e-4,
    }
    assert Config(**config.to_dict()) == config


def test_transformers_schedule_replaces_an_auto_scheduler():
    config = make(train={"steps": 5, "lr_scheduler_type": "Cosine"}, deepspeed={"scheduler": AUTO})
    assert "scheduler" not in config.deepspeed and config.train.lr_scheduler_type == "cosine"
    assert config.notices == ('deepspeed.scheduler has only "auto" values, so train.lr_scheduler_type replaces it.',)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"warmup_steps": 2}, "constant after the warm-up"),
        ({"warmup_steps": 9, "lr_scheduler_type": "linear"}, "never reaches its peak"),
    ],
)
def test_a_warm_up_that_may_surprise_gets_one_notice(train, message):
    for config in make(train={"steps": 5, **train}), make(train={"epochs": 1, **train}).with_steps(5):
        assert [message in notice for notice in config.notices] == [True]


def test_weight_decay_on_everything_gets_a_notice():
    config = make(deepspeed={"optimizer": {"params": {"lr": 1e-3, "weight_decay": 0.1}}})
    assert ["train.no_decay" in notice for notice in config.notices] == [True]
    assert not config.updated({"train.no_decay": "Norm"}).notices
