"""What is suggested after a run has run out of memory."""

import json

import pytest

from ds_tp import Config
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.memory import memory
from ds_tp.planner.nearest import CLEARLY_LESS, nearest_fitting
from ds_tp.sharding.shape import check_fit
from tests.support.plans import LLAMA_8B, config_for

MICRO, ACCUMULATION = "deepspeed.train_micro_batch_size_per_gpu", "deepspeed.gradient_accumulation_steps"
STAGE = "deepspeed.zero_optimization.stage"
OFFLOADED = {"deepspeed.zero_optimization.offload_optimizer.device": "cpu"}


def failed(seq_len, batch, micro, stage, changes=(), **parallelism):
    config = config_for(LLAMA_8B, seq_len, batch, **parallelism)
    return config.updated({MICRO: micro, STAGE: stage, **dict(changes)}).resolved()


@pytest.fixture
def suggested(tmp_path):
    """The overrides, after they have been checked as a user would apply them."""

    def suggest(config, usable, host=None):
        overrides, need = nearest_fitting(config, usable, is_cpu=False, host_bytes=host)
        (file := tmp_path / "run.json").write_text(json.dumps(config.to_dict()))
        changed, job = Config.from_file(file, overrides).resolved(config.parallelism.world_size), Workload.of(config)
        check_fit(job.shape, changed.parallelism)
        assert changed.batch_size == config.batch_size
        assert need == memory(job, Layout.of(changed))
        assert need.total <= min(usable, CLEARLY_LESS * memory(job, Layout.of(config)).total)
        for override in overrides:
            key, value = override.split("=")
            section, *_, leaf = key.split(".")
            block = config.to_dict()[section]
            assert json.dumps(block.get("zero_optimization", {}).get(leaf, block.get(leaf))).strip('"') != value
        return overrides

    return suggest


@pytest.mark.parametrize(
    ("config", "usable", "overrides"),
    [
        (failed(4096, 64, 8, 3, dp=8), 72e9, [f"{MICRO}=2", f"{ACCUMULATION}=4"]),
        (failed(1024, 8, 1, 0, dp=8), 72e9, [f"{STAGE}=1"]),
        (failed(32768, 8, 1, 3, dp=8), 72e9, ["parallelism.recompute_layer=true"]),
        (failed(32768, 8, 1, 0, dp=8), 72e9, ["parallelism.recompute_layer=true", f"{STAGE}=1"]),
        (failed(65536, 1, 1, 2, tp=8, cp_mode="ulysses"), 72e9, ["parallelism.tp_mode=reduce_scatter"]),
    ],
)
def test_the_fewest_and_mildest_changes_are_chosen(suggested, config, usable, overrides):
    assert suggested(config, usable) == overrides


def test_a_layout_that_the_planner_thought_would_fit_is_not_offered_again(suggested):
    assert suggested(failed(4096, 64, 8, 3, dp=8), 1e15) == [f"{MICRO}=4", f"{ACCUMULATION}=2"]


def test_the_grid_changes_where_nothing_else_is_left_and_takes_the_settings_that_depend_on_it(suggested):
    config = failed(262144, 4, 1, 1, pp=2, pp_engine="dualpipev", cp=2, cp_mode="hybrid", ulysses_size=2)
    assert {"parallelism.pp=1", "parallelism.pp_engine=null"} <= set(suggested(config, 110e9))


def test_there_is_none_where_nothing_fits_and_on_the_cpu_offloading_frees_nothing():
    config = failed(4096, 8, 8, 1, OFFLOADED)
    assert nearest_fitting(config, 72e9, is_cpu=False) is not None
    assert nearest_fitting(config, 72e9, is_cpu=True) is None


def test_offloading_is_the_last_resort_and_only_as_far_as_the_host_holds_it(suggested):
    assert suggested(failed(32768, 8, 1, 3, dp=8), 72e9, 2e11) == ["parallelism.recompute_layer=true"]
    config = failed(400_000, 1, 1, 3, recompute_layer=True)
    offloads = ["parallelism.activation_offload=true", *(f"{key}=cpu" for key in OFFLOADED)]
    assert suggested(config, 72e9, 2e12) == offloads
    assert nearest_fitting(config, 72e9, is_cpu=False, host_bytes=1e11) is None


def test_after_auto_the_overrides_name_the_entire_layout(tmp_path):
    config = failed(4096, 64, 8, 3, dp=8)
    overrides, need = nearest_fitting(config, 72e9, is_cpu=False, names_all=True)
    auto = config_for(LLAMA_8B, 4096, 64).updated({STAGE: None, "parallelism": "auto"})
    (file := tmp_path / "run.json").write_text(json.dumps(auto.to_dict()))
    assert memory(Workload.of(config), Layout.of(Config.from_file(file, overrides))) == need
