"""`parallelism: auto` in a config, before the planner has chosen."""

import pickle

import pytest

from ds_tp.config import Config, ParallelismConfig
from tests.support.configs import MINIMAL_YAML, make, refusal


@pytest.fixture
def load(tmp_path):
    (file := tmp_path / "run.yaml").write_text(MINIMAL_YAML + "parallelism: auto\ndeepspeed: {train_batch_size: 8}\n")
    return lambda *overrides: Config.from_file(file, overrides)


@pytest.mark.parametrize("zero", [{}, {"stage": 0}, {"offload_optimizer": {"device": "none"}}, {"sub_group_size": 9}])
def test_it_reaches_the_ranks_with_only_the_choices_that_were_given(zero):
    config = make(parallelism="Auto", deepspeed={"train_batch_size": 8, "zero_optimization": zero})
    for copy in (Config(**config.to_dict()), pickle.loads(pickle.dumps(config)), config.updated({"train.seed": 0})):
        assert (copy, copy.parallelism.is_auto, copy.deepspeed["zero_optimization"]) == (config, True, zero)


def test_a_size_names_a_layout_in_its_place(load):
    config = load("parallelism.tp_mode=reduce_scatter", "parallelism.tp=2").resolved()
    assert (config.parallelism, config.zero_stage) == (ParallelismConfig(tp=2, dp=1, tp_mode="reduce_scatter"), 0)


def test_what_would_not_take_effect_is_refused(load):
    assert "also give --tp or --dp" in refusal(load, "parallelism.recompute_layer=true")
    assert "should be auto, or a block" in refusal(load, "parallelism=automatic")
    assert "would choose parallelism.tp too" in refusal(load, "parallelism.tp=2", "parallelism=auto")
    assert "deepspeed.train_batch_size is missing" in refusal(load, "deepspeed.train_batch_size=null")
    assert "decided only when training starts" in refusal(load().resolved)
