"""What real runs measure of themselves. Planted delays are sleeps, far longer than a tiny model's own work."""

import json
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import ds_tp
import ds_tp.train
from ds_tp.comm import timing
from ds_tp.data import Dataset
from ds_tp.launch.failures import Failure
from ds_tp.models.measure import shape_of
from ds_tp.models.objective import Objective
from ds_tp.report import read_run
from ds_tp.report.analysis.advice import advise
from ds_tp.report.analysis.tables import MEMORY_PARTS, TIME_PARTS
from ds_tp.sharding.ring import attended_pairs, zigzag_chunks
from ds_tp.sharding.shape import ModelShape
from ds_tp.training.metrics import ranks
from ds_tp.training.metrics.step import dense_weights
from ds_tp.training.metrics.tokens import tokens_of_samples
from ds_tp.training.metrics.traces import traced_ranks
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import column, describe, make_workspace, reuse_groups, run_config, train_on_ranks

GRID = {"tp": 2, "cp": 2}
ONE_MICRO_BATCH = {"deepspeed.train_micro_batch_size_per_gpu": 8}
PACE = 0.3


def _delayed(function, seconds):
    def delayed(*arguments, **options):
        time.sleep(seconds(*arguments))
        return function(*arguments, **options)

    return delayed


def _train_with(fault, config):
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    rank, clock = trainer.parallel_context.rank, timing.HostClock
    pace = PACE * (2 if fault == "device" and rank == 2 else 1)
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda *_: time.sleep(pace))

    def time_slowly(self, axis, launch, overlap, time=clock.time):
        return time(self, axis, _delayed(launch, lambda: PACE / 3 * (axis == "cp")), overlap)

    with ExitStack() as stack:
        if fault == "data" and rank == 3:
            stack.enter_context(mock.patch.object(Dataset, "read", _delayed(Dataset.read, lambda *_: 3 * PACE)))
        if fault == "link":
            stack.enter_context(mock.patch.object(clock, "time", time_slowly))
        trainer.train(save=False)


@pytest.mark.parametrize(
    ("fault", "part"), [(None, "forward"), ("device", "late_peers"), ("data", "late_peers"), ("link", "cp")]
)
def test_the_true_cause_is_named_and_no_other(workspace, tmp_path, fault, part):
    SHARED.run(4, _train_with, fault, run_config(workspace, tmp_path, GRID, steps=6, **ONE_MICRO_BATCH))
    run = read_run(tmp_path)
    assert [advice.kind for advice in advise(run)] == [fault] * bool(fault)
    assert run.median(f"time/{part}") > PACE / 2
    if fault == "device":
        assert set(run.steady("rank/slowest")) == {2}
        assert "Rank 2 on " in advise(run)[0].text


@pytest.mark.parametrize(
    ("layout", "zero"),
    [({}, 0), ({"tp": 2, "dp": 2}, 3), ({"pp": 2, "cp": 2}, 1), ({"pp": 2, "pp_engine": "dualpipev"}, 0)],
    ids=describe,
)
def test_the_parts_add_up_and_the_keys_do_not_grow_with_the_ranks(tmp_path, layout, zero):
    workspace = make_workspace(tmp_path, num_hidden_layers=4)
    changes = {"deepspeed.train_micro_batch_size_per_gpu": 1, "data.eval_path": workspace / "data.jsonl"}
    changes |= {"train.eval_samples": 8, "parallelism": layout}
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {}, zero, 2, **changes))
    for row in rows:
        assert sum(row.get(key, 0) for key in TIME_PARTS) == pytest.approx(row["step_seconds"], rel=0.03)
        assert min(row[f"time/{name}"] for name in ("forward", "backward", "optimizer")) > 0
        assert (row["time/bubble"] > 0) == ("pp" in layout)
        assert len([key for key in row if key.startswith(("rank/", "time/"))]) == 17
    assert ["eval_seconds" in row for row in rows] == [False, True]


@pytest.mark.parametrize(
    ("zero", "bf16", "expected"),
    [(0, False, (4, 4, 8)), (1, True, (2, 4, 6)), (2, True, (2, 2, 6)), (3, True, (1, 2, 6))],
)
def test_memory_is_divided_as_zero_divides_it(workspace, tmp_path, zero, bf16, expected):
    """In bytes for each parameter, on two ranks. Gradients are summed in fp32."""
    (row,) = train_on_ranks(run_config(workspace, tmp_path, {"dp": 2}, zero, 1, **{"deepspeed.bf16.enabled": bf16}))
    parameters = shape_of(AutoConfig.from_pretrained(workspace / "model")).parameters
    assert [row[key] / parameters for key in MEMORY_PARTS][:3] == pytest.approx(expected, rel=0.02)


def _extra_work(config):
    """As if rank 0 had been the slowest."""
    reuse_groups()
    trainer, slowest_rank = ds_tp.Trainer(config), ranks.slowest_rank
    with mock.patch.object(
        ranks, "slowest_rank", lambda seen: slowest_rank({**seen, "own_compute": np.array([99, 0])})
    ):
        row = trainer.train_step()
    return [np.sign(row[f"rank/extra_work/{kind}"]) for kind in ("weights", "attention", "experts")]


@pytest.mark.parametrize(
    ("layout", "fields", "signs"),
    [
        (
            {"tp": 2},
            {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48, "vocab_size": 100},
            [1, 1, 0],
        ),
        ({"tp": 2}, {"vocab_size": 96, "intermediate_size": 48}, [0, 0, 0]),
        ({"pp": 2}, {"num_hidden_layers": 3}, [1, 1, 0]),
    ],
    ids=describe,
)
def test_a_rank_with_more_heads_or_layers_has_more_work(tmp_path, layout, fields, signs):
    config = run_config(make_workspace(tmp_path, **fields), tmp_path / "run", layout)
    assert SHARED.run(2, _extra_work, config)[0] == signs


def _weights_on_each_rank(config):
    reuse_groups()
    return dense_weights(ds_tp.Trainer(config).model)


def test_experts_are_not_counted_among_the_weights_that_every_token_meets(tmp_path):
    def weights(experts):
        workspace = make_workspace(tmp_path / str(experts), model_type="mixtral", num_local_experts=experts)
        return SHARED.run(2, _weights_on_each_rank, run_config(workspace, workspace / "run", {"dp": 2, "ep": 2}))[0]

    assert weights(8) - weights(4) == 4 * 2 * 32  # the routers' rows


def test_documents_and_routing_make_work_uneven(tmp_path):
    workspace = make_workspace(tmp_path, model_type="mixtral", num_local_experts=4, num_experts_per_tok=1)
    signs = SHARED.run(2, _extra_work, run_config(workspace, tmp_path / "run", {"dp": 2, "ep": 2}))[0]
    assert np.abs(signs).tolist() == [0, 1, 1]


@pytest.mark.parametrize("window", [None, 3])
def test_attention_s_work_is_counted_pair_by_pair(window):
    edges, chunks = [[0, 5, 6, 16], [0, 16]], zigzag_chunks(16, 2, 1)
    starts = (
        (query, max(edge for edge in row if edge <= query)) for row in edges for chunk in chunks for query in chunk
    )
    assert attended_pairs(edges, chunks, window) == sum(min(query - start + 1, window or 99) for query, start in starts)


def test_flops_follow_the_documents_and_the_windows_and_leave_out_padding():
    sizes = {"hidden": 8, "layers": 2, "heads": 2, "kv_heads": 2, "head_dim": 4, "mlp": 8, "vocab": 9}
    shape = ModelShape(**sizes, parameters=1080, active_weights=896, windows=(None, 4))
    samples = {
        "input_ids": np.array([[1] * 16, [1] * 6 + [0] * 10]),
        "labels": np.array([[1] * 16, [-100] * 2 + [1] * 4 + [-100] * 10]),
        "position_ids": np.array([[*range(10), *range(6)], [*range(6), *range(10)]]),
    }
    pairs = (10**2 + 2 * 6**2) / 2 + (10 + 2 * 6) * 4 - 3 * 4**2 / 2
    flops = 22 * shape.training_flops(0) + 3 * 4 * 2 * 4 * pairs
    assert tokens_of_samples(samples, shape.training_flops) == pytest.approx((32, 22, 9 + 5 + 4, flops))


def test_padding_is_shown_advised_on_and_left_out_of_mfu(workspace, tmp_path):
    (tmp_path / "short.jsonl").write_text((json.dumps({"input_ids": [5] * 14}) + "\n") * 200)
    changes = {
        "data.path": tmp_path / "short.jsonl",
        "data.seq_len": 256,
        "train.peak_tflops": 1e-9,
        "data.pack": False,
    }
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {"cp": 2}, steps=6, **changes))
    assert [set(column(rows, f"{kind}tokens")) for kind in ("", "real_", "trained_")] == [{8 * 256}, {8 * 14}, {8 * 13}]
    assert advise(read_run(tmp_path / "run"))[0].overrides == ["data.pack=true"]
    shape = shape_of(AutoConfig.from_pretrained(workspace / "model"))
    assert rows[0]["mfu"] * rows[0]["step_seconds"] * 2e3 == pytest.approx(8 * 14 * shape.training_flops(14))


def _collectives_around_a_step(config):
    reuse_groups()
    trainer, calls = ds_tp.Trainer(config), Counter()
    trainer.train_step()
    with torch.profiler.profile() as bare:
        ds_tp.train_step(trainer.engine, {"input_ids": torch.ones(8, 24, dtype=torch.long)})
    with torch.profiler.profile() as measured:
        trainer.train_step()
    calls.update(event.name for event in measured.events() if event.name.startswith("c10d::"))
    calls.subtract(event.name for event in bare.events() if event.name.startswith("c10d::"))
    return sum(calls.values())


def test_measuring_a_step_takes_two_collectives(workspace, tmp_path):
    assert SHARED.run(2, _collectives_around_a_step, run_config(workspace, tmp_path, {"tp": 2})) == [2, 2]


def test_traces_name_each_collective_and_only_their_steps_are_traced(workspace, tmp_path):
    rows = train_on_ranks(run_config(workspace, tmp_path, GRID, 1, **{"train.profile_steps": [2]}))
    assert sorted(path.name for path in (tmp_path / "profile").iterdir()) == [f"step-2-rank-{n}.json" for n in range(4)]
    events = json.loads((tmp_path / "profile/step-2-rank-1.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event["name"].startswith("comm/") and " " not in event["name"]}
    assert names == {key.removesuffix("/calls") for key in rows[1] if key.count("/") == 4 and key.endswith("/calls")}
    assert read_run(tmp_path).steady("step").tolist() == [3]


def test_a_large_job_traces_a_few_ranks_and_the_slowest():
    assert traced_ranks(1024, 77) == {0, 77, 341, 682, 1023}


def test_a_step_beyond_the_run_cannot_be_profiled(workspace, tmp_path):
    with pytest.raises(ds_tp.UserError, match="ends with step 3"):
        run_config(workspace, tmp_path, **{"train.profile_steps": 4})


def _run_out_of_memory(file):
    def allocate(*_):
        torch.empty(2**60, dtype=torch.uint8)

    sys.argv = ["train", "--config-file", str(file)]
    with mock.patch.object(Objective, "term", allocate), pytest.raises(RuntimeError, match="allocate") as caught:
        ds_tp.train.main()
    return Failure.of_error(caught.value, 0).last_line


def test_running_out_of_memory_shows_what_was_held_and_a_layout_that_needs_less(workspace, tmp_path):
    (file := tmp_path / "run.json").write_text(run_config(workspace, tmp_path / "run").model_dump_json())
    (message,) = run_ranks(1, _run_out_of_memory, file)
    held = re.search(r"weights (\S+) kB, gradients (\S+) kB, optimizer state (\S+) kB, activations \d+ kB", message)
    weights = 4e-3 * shape_of(AutoConfig.from_pretrained(workspace / "model")).parameters
    assert [float(size) for size in held.groups()] == pytest.approx([weights, weights, 2 * weights], rel=0.01)

    def measured_bytes(name, overrides):
        config = ds_tp.Config.from_file(file, overrides)
        (row,) = train_on_ranks(config.updated({"train.output_dir": tmp_path / name, "train.steps": 1}))
        return sum(row[key] for key in MEMORY_PARTS)

    assert measured_bytes("advised", message.rpartition(": ")[2].split()) < measured_bytes("failed", [])
