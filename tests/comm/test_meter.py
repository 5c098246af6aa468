"""What each mode sends, and that each setting shows in the meter."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ds_tp
from ds_tp.comm import collectives, timing
from tests.support.ranks import SHARED
from tests.support.tiny import make_workspace, reuse_groups, run_config, shared_context

STREAM_BYTES = 8 * 24 * 32 * 4  # a step's tokens x hidden x fp32
RS = {"tp_mode": "reduce_scatter"}


def _settled_steps(configs):
    reuse_groups()
    rows = []
    for config in configs:
        trainer = ds_tp.Trainer(config)
        # ZeRO-3 traces its first two steps, and stages tell each other shapes in their first.
        steps = 3 if config.zero_stage == 3 else min(2, config.parallelism.pp)
        rows.append([trainer.train_step() for _ in range(steps)][-1])
    return rows


def measure(workspaces, folder, layouts, zero=0):
    """One row for each layout and workspace, all from one set of ranks. A step is one micro-batch."""
    pairs = [(layout, workspace) for layout in layouts for workspace in workspaces]
    configs = [
        run_config(workspace, folder / str(number), layout, zero, **{"deepspeed.train_micro_batch_size_per_gpu": None})
        for number, (layout, workspace) in enumerate(pairs)
    ]
    return SHARED.run(configs[0].parallelism.world_size, _settled_steps, configs)[0]


@pytest.fixture(scope="module")
def depths(tmp_path_factory):
    return [make_workspace(tmp_path_factory.mktemp("depth"), num_hidden_layers=layers) for layers in (2, 3)]


def cost_of_a_layer(shallow, deep, axis, field):
    keys = [
        key for key in deep if key.startswith(f"comm/{axis}/") and key.endswith(f"/{field}") and key.count("/") == 4
    ]
    differences = {"/".join(key.split("/")[2:4]): deep[key] - shallow.get(key, 0) for key in keys}
    return {key: difference for key, difference in differences.items() if difference}


@pytest.mark.parametrize("overlap", [True, False])
def test_a_layer_s_collectives_in_each_tp_mode(depths, tmp_path, overlap):
    common = {"tp": 2, "tp_linear_async_communication": overlap}
    rows = measure(depths, tmp_path, [common, common | RS | {"tp_recompute_allgather": False}, common | RS])
    calls, sent = (
        [cost_of_a_layer(*rows[at : at + 2], "tp", field) for at in (0, 2, 4)] for field in ("calls", "bytes")
    )
    pairs = {f"{op}/{phase}": 2 for op in ("all_gather", "reduce_scatter") for phase in ("forward", "backward")}
    assert calls[0] == {"all_reduce/forward": 2, "all_reduce/backward": 2}
    assert calls[1] == pairs
    assert rows[3]["comm/tp/all_reduce/backward/calls"] == 1  # all norm weights, in one bucket
    assert calls[2] == calls[1] | {"all_gather/backward": 4}
    norm_bytes = 2 * 32 * 4
    totals = [sum(layer.values()) for layer in sent]
    assert totals == [4 * STREAM_BYTES, 4 * STREAM_BYTES + norm_bytes, 5 * STREAM_BYTES + norm_bytes]
    held = [row["memory/activation_bytes"] for row in rows[1::2]]
    assert held[2] < held[0] < held[1]


def test_the_ring_sends_kv_heads_unexpanded_and_ulysses_trades_heads(depths, tmp_path):
    rows = measure(depths, tmp_path, [{"cp": 2}, {"cp": 2, "cp_mode": "ulysses"}])
    own_head = 8 * 12 * 8 * 4  # rows x a rank's tokens x head_dim x fp32
    assert cost_of_a_layer(*rows[:2], "cp", "bytes") == {
        "send_recv/forward": 4 * own_head,
        "send_recv/backward": 8 * own_head,
    }
    assert cost_of_a_layer(*rows[2:], "cp", "bytes") == {
        "all_to_all/forward": 6 * own_head,
        "all_to_all/backward": 6 * own_head,
    }


def test_recomputation_holds_less_and_sends_more(depths, tmp_path):
    kept, recomputed = measure(depths[1:], tmp_path, [{"tp": 2}, {"tp": 2, "recompute_layer": True}])
    assert recomputed["memory/activation_bytes"] < 0.6 * kept["memory/activation_bytes"]
    assert recomputed["comm/tp/bytes"] > kept["comm/tp/bytes"]


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (0, {"all_reduce/backward": 1}),
        (1, {"all_reduce/backward": 1, "all_gather/optimizer": 0.5}),
        (2, {"all_reduce/backward": 1, "all_gather/optimizer": 0.5}),
        (3, {"all_gather/forward": 0.5, "all_gather/backward": 0.5, "reduce_scatter/backward": 0.5}),
    ],
)
def test_zero_s_traffic_is_booked_to_dp(depths, tmp_path, zero, expected):
    layer_bytes = 4 * (32 * (2 * 32 + 2 * 16 + 3 * 44) + 2 * 32)
    sent = cost_of_a_layer(*measure(depths, tmp_path, [{"dp": 2}], zero), "dp", "bytes")
    assert sent == {key: share * layer_bytes for key, share in expected.items()}


def test_only_the_stream_crosses_the_pipeline(depths, tmp_path):
    (row,) = measure(depths[:1], tmp_path, [{"pp": 2}])
    assert row["comm/pp/send_recv/forward/bytes"] == row["comm/pp/send_recv/backward/bytes"] == STREAM_BYTES / 2
    assert row["comm/tp/bytes"] == row["comm/cp/bytes"] == row["comm/dp/bytes"] == 0


def _cost_on_a_fake_clock(context, overlap):
    """The transfer takes 1 s. If it is overlapped, 4 s of compute run beside it."""
    now, arrived = [0.0], threading.Event()

    def arrival(works):
        timing.wait_for(works)
        arrived.set()
        return 1.0

    with (
        mock.patch.object(timing, "time", SimpleNamespace(perf_counter=lambda: now[0])),
        mock.patch.object(timing.HostClock, "_arrival", staticmethod(arrival)),
        ds_tp.Meter(context.device) as meter,
    ):
        pending = collectives.all_gather(torch.ones(4), context.tp_pg, overlap=overlap)
        if overlap:
            assert arrived.wait(60)  # the meter sees the arrival although nobody waits for it yet
            now[0] = 4.0
        pending()
    (cost,) = meter.costs.values()
    return cost


def _hidden_and_exposed():
    context = shared_context({"tp": 2})
    costs = [_cost_on_a_fake_clock(context, overlap) for overlap in (True, False)]
    with pytest.raises(ValueError, match="contiguous"):
        collectives.all_reduce(torch.ones(2, 2)[:, 0], context.tp_pg)
    return costs


def test_a_blocking_call_is_exposed_for_all_of_its_time_and_one_behind_other_work_for_none():
    overlapped, blocking = SHARED.run(2, _hidden_and_exposed)[0]
    assert (blocking.seconds, blocking.exposed_seconds) == (1, 1)
    assert (overlapped.calls, overlapped.bytes) == (blocking.calls, blocking.bytes) == (1, 16)
    assert (overlapped.seconds, overlapped.exposed_seconds) == (1, 0)
