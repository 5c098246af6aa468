"""The counts that must not grow. They need `--no-values`, so test_budgets.py runs them in a process of their own."""

from functools import cache

import pytest

import ds_tp
from tests.support.stub import counting
from tests.support.stub.jobs import JOBS
from tests.support.stub.library import counts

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
