import re
from dataclasses import replace

import pytest

from ds_tp import UserError
from ds_tp.planner.calibrate import calibrate
from ds_tp.planner.cluster import PRESETS, Link, read_cluster
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.search import TIE, plan
from ds_tp.planner.timing import GroupLink
from ds_tp.sharding.shape import check_fit
from tests.support.plans import LLAMA_8B, LLAMA_70B, QWEN3_5_35B_A3B, config_for
from tests.support.ranks import run_ranks

H100 = PRESETS["h100"]
CONFIG = config_for(LLAMA_70B, 4096, 128)
JOB = Workload.of(CONFIG)


def test_listed_layouts_are_valid_configs_that_fit_in_order():
    estimates = plan(JOB, H100, 48)
    assert [estimate.seconds for estimate in estimates[1:]] == sorted(estimate.seconds for estimate in estimates[1:])
    for layout, need, *_ in estimates[:: len(estimates) // 20]:
        config = layout.applied_to(CONFIG).resolved(48)
        check_fit(JOB.shape, config.parallelism)
        assert (Layout.of(config), config.batch_size) == (layout, 128)
        assert need.total < H100.memory


def test_no_layout_beats_the_matmul_rate():
    floor = 128 * 4096 * JOB.shape.training_flops(4096) / (64 * H100.flops["bf16"].matmul)
    assert floor < plan(JOB, H100, 64)[0].seconds < 2 * floor


def test_a_slow_network_keeps_tp_in_the_node_and_stages_across_it():
    best = plan(JOB, H100.model_copy(update={"between": Link(bandwidth=1e9, latency=1e-4)}), 64)[0].layout
    assert best.tp <= 8 <= best.pp


def test_layers_are_recomputed_only_where_memory_is_short():
    pins = {"tp": 8, "pp": 1, "cp": 1, "zero": 3, "tp_mode": "reduce_scatter"}
    by_micro = {estimate.layout.micro: estimate.layout.recompute for estimate in plan(JOB, H100, 64, pins)}
    assert (by_micro[1], by_micro[8]) == (False, True)


def test_a_recurrent_model_of_35b_fits_16_gpus_at_256k_tokens():
    pins = {"tp": 2, "cp": 4, "pp": 1, "tp_mode": "reduce_scatter"}
    assert plan(Workload.of(config_for(QWEN3_5_35B_A3B, 262144, 4)), H100, 16, pins)[0].memory.total <= 72e9


def test_of_the_layouts_that_tie_with_the_fastest_the_choice_has_headroom():
    choice, *others = plan(JOB, H100, 64)
    assert others[0].seconds < choice.seconds <= TIE * others[0].seconds
    faster = [other.memory.total for other in others if other.seconds < choice.seconds]
    assert choice.memory.total <= H100.budget(64).device / 2 < min(faster)


def _offloads(estimate):
    return estimate.layout.activation_offload, estimate.layout.optimizer_offload


@pytest.mark.parametrize(
    ("seq_len", "gpus", "offloads"), [(8192, 8, (False, False)), (8192, 1, (False, True)), (400_000, 1, (True, True))]
)
def test_only_what_does_not_fit_otherwise_is_offloaded(seq_len, gpus, offloads):
    config = config_for(LLAMA_8B, seq_len, gpus)
    choice = plan(Workload.of(config), H100, gpus)[0]
    assert (_offloads(choice), choice.memory.host > 0) == (offloads, any(offloads))
    assert Layout.of(choice.layout.applied_to(config)) == choice.layout


def test_what_is_said_to_fit_when_nothing_does_fits_and_a_little_less_does_not():
    job, small_host = Workload.of(config_for(LLAMA_8B, 400_000, 1)), H100.model_copy(update={"host_memory": 200e9})

    def fits(job=job, gpus=1, **changes):
        try:
            return bool(plan(job, small_host.model_copy(update=changes), gpus))
        except UserError as error:
            messages.append(str(error))
            return False

    messages = []
    assert not fits()
    assert "The largest part is the activations that wait for backward" in messages[0]
    form = r"([\d.]+) GB of memory.* ([\d.]+) GB of host.* (\d+) ranks.* ([\d,]+) tokens"
    memory, host, ranks, tokens = (float(each.replace(",", "")) for each in re.search(form, messages[0]).groups())
    for more in (1.01, 0.99):
        shorter = replace(job, seq_len=int(tokens / more))
        found = [fits(memory=memory * 1e9 * more), fits(host_memory=host * 1e9 * more), fits(shorter)]
        assert found == [more > 1] * 3
    assert (fits(gpus=int(ranks)), fits(gpus=int(ranks) - 1)) == (True, False)


@pytest.mark.parametrize("pins", [{}, {"recompute": False}])
def test_stopping_at_the_first_micro_batch_that_does_not_fit_loses_no_layout(pins):
    job = Workload.of(config_for(LLAMA_70B, 4096, 24))
    one_by_one = [plan(job, H100, 48, pins | {"micro": micro}) for micro in (1, 2, 3, 4, 6, 8, 12, 24)]
    assert set(plan(job, H100, 48, pins)) == set().union(*one_by_one)


@pytest.mark.parametrize(("ranks", "waits"), [(1, 0), (2, 1), (512, 1)])
def test_a_collective_waits_once_for_a_late_rank_however_many_hops_it_has(ranks, waits):
    link = Link(bandwidth=1e9, latency=0, skew=1)
    route = GroupLink.among(H100.model_copy(update={"inside": link, "between": link}), 512, ranks, 1)
    assert route.gather(0) == route.all_reduce(0) == waits


def test_calibration_on_one_node_gives_a_file_that_does_not_guess_the_network(tmp_path):
    cluster, other = run_ranks(2, calibrate, scale=0.05)
    cluster.write(tmp_path / "cluster.json")
    assert read_cluster(str(tmp_path / "cluster.json")) == cluster == other
    assert (cluster.device, cluster.gpus_per_node, list(cluster.flops)) == ("cpu", 2, ["fp32"])
    with pytest.raises(UserError, match="bf16 speed"):
        plan(JOB, cluster, 2)
    with pytest.raises(UserError, match="link between nodes is not known"):
        plan(Workload.of(CONFIG.updated({"deepspeed.bf16.enabled": False})), cluster, 4)
