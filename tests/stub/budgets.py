"""The counts that must not grow. They need `--no-values`, so test_budgets.py runs them in a process of their own."""

from functools import cache

import pytest

import ds_tp
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.memory import memory
from tests.support.plans import LLAMA_8B, QWEN3_5_35B_A3B, config_for
from tests.support.stub import counting, peaks
from tests.support.stub.jobs import JOBS
from tests.support.stub.library import counts
from tests.support.tiny import describe

GB = 1e9
counting.prepare()


@cache
def figures(job):
    return counting.by_part(counting.count_ours, JOBS[job])


@pytest.mark.parametrize(
    ("layout", "splits"),
    [({"tp": 8, "dp": 16}, 3), ({"tp": 2, "cp": 2, "dp": 8, "pp": 4}, 6), ({"tp": 2, "cp": 2, "dp": 4, "ep": 8}, 7)],
    ids=str,
)
def test_start_up_splits_the_communicator_once_per_axis(layout, splits):
    before = counts().splits
    with counting.rank_0_of(ds_tp.ParallelismConfig(**layout)) as topology:
        topology.expert_groups(layout["ep"]) if "ep" in layout else None
    assert counts().splits - before == splits


@pytest.mark.parametrize(
    ("job", "part", "budgets"),
    [
        ("Llama-3-8B", "layer", {"launches": 57, "transfers": 15}),
        ("Llama-3-8B", "four layers", {"waits": 0}),
        ("Qwen3-30B-A3B", "layer", {"launches": 130, "waits": 1, "exposed_all_to_alls": 0}),
        ("gpt-oss-20b", "layer", {"unfused_bytes": 8 * GB, "waits": 1, "exposed_all_to_alls": 0}),
        ("Gemma 3 12B", "layer", {"unfused_bytes": 3 * GB, "waits": 0}),
        ("Gemma 3 12B", "ends", {"unfused_bytes": 20 * GB, "waits": 0}),
        ("Gemma 2 9B", "two layers", {"launches": 400, "fp32_flops": 0, "waits": 0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_micro_batch_is_within_its_budget(job, part, budgets):
    counted = figures(job)[part]
    assert counted.launches > 0
    assert all(getattr(counted, name) <= most for name, most in budgets.items()), counted


def test_lora_launches_little_more_than_full_training():
    lora = counting.count_ours(JOBS["Llama-3-8B, LoRA with dropout"], 4)
    assert lora.launches <= 1.3 * figures("Llama-3-8B")["four layers"].launches
    assert lora.waits == 0


@pytest.mark.slow
def test_recurrences_are_split_and_take_one_call_for_all_documents():
    counted = counting.count_ours(JOBS["Qwen3.5 9B, 32k"], 4)
    assert 0 < counted.launches <= 1200
    assert counted.peak_bytes <= 6 * 2**30


def assert_planned(config, measured):
    assert 0.97 < memory(Workload.of(config), Layout.of(config)).total / measured.allocated < 1.1


@pytest.mark.slow
def test_qwen3_5_35b_at_256k_tokens_fits_16_h100s():
    config = config_for(QWEN3_5_35B_A3B, 262144, 4, tp=2, cp=4, dp=2, tp_mode="reduce_scatter", recompute_layer=True)
    changes = {"deepspeed.zero_optimization.stage": 3, "deepspeed.train_micro_batch_size_per_gpu": 1}
    measured = peaks.measure(config := config.updated(changes))
    assert_planned(config, measured)
    state = 34.6e9 * (2 + 12 + 4) / 16  # the weights, Adam's fp32 state and the summed gradients
    assert state < measured.between_steps < measured.allocated <= measured.reserved <= 72 * GB


def test_offloaded_state_is_counted_on_the_host():
    """Of 8B parameters, a rank of two holds half. Its fp32 state is more than a small machine could really allocate."""
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    config = config_for(LLAMA_8B, 128, 2, dp=2).updated({"deepspeed.zero_optimization": zero, "train.compile": False})
    measured, elements = peaks.measure(config), 8.03e9 / 2
    assert 2 * elements < measured.between_steps < 3 * elements
    assert measured.pinned > 4 * elements
    assert_planned(config, measured)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 8, "tp_mode": "reduce_scatter", "recompute_layer": True},
        {"tp": 2, "cp": 4, "tp_mode": "reduce_scatter", "activation_offload": True},
        {"cp": 8, "cp_mode": "ulysses", "recompute_layer": True},
    ],
    ids=describe,
)
def test_the_planner_knows_the_peak_of_a_long_row(layout):
    config = config_for(LLAMA_8B | {"num_hidden_layers": 4}, 2**20, 1, **layout)
    assert_planned(config, peaks.measure(config))
