"""The Trainer, from a config to its metrics and weights, against transformers and torch alone."""

import io
import math
import os
from contextlib import redirect_stdout
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ds_tp
from tests.support.nccl import as_on_gpus
from tests.support.parity import swept
from tests.support.ranks import SHARED, run_ranks
from tests.support.report_samples import PANELS
from tests.support.tiny import (
    column,
    describe,
    read_metrics,
    read_rows,
    relative_error,
    run_config,
    stored,
    train_on_ranks,
    train_untouched,
)
from tests.support.wandb_file import read_run

RS = {"tp_mode": "reduce_scatter"}
SGD = {"deepspeed.optimizer": {"type": "SGD", "params": {"lr": 1.0}}, "data.shuffle": False}
BF16 = {"deepspeed.bf16.enabled": True}


@cache
def three_untouched_steps(workspace, clip):
    return train_untouched(workspace, 3, partial(torch.optim.SGD, lr=1.0), clip)


def assert_sgd_matches(workspace, config, tolerance, clip=0.5):
    train_on_ranks(config)
    assert_run_matches(workspace, config, tolerance, clip)


def assert_run_matches(workspace, config, tolerance, clip=0.5):
    rows, first = read_metrics(config.train.output_dir), load_file(workspace / "model/model.safetensors")
    losses, norms, weights = three_untouched_steps(workspace, clip)
    assert min(norms) > clip
    assert column(rows, "loss") == pytest.approx(losses, rel=tolerance)
    assert column(rows, "grad_norm") == pytest.approx(norms, rel=tolerance)
    assert column(rows, "tokens") == [8 * 24] * 3
    trained = stored(config.train.output_dir)
    assert trained.keys() == weights.keys()
    errors = {name: relative_error(trained[name] - first[name], weights[name] - first[name]) for name in weights}
    assert all(error <= tolerance for error in errors.values()), errors


@pytest.mark.parametrize(
    ("layout", "zero"),
    [
        ({}, 0),
        ({"tp": 2}, 0),
        ({"tp": 2, **RS}, 0),
        ({"cp": 2}, 0),
        ({"dp": 2}, 0),
        ({"pp": 2}, 0),
        *(({"tp": 2, "cp": 2, **RS}, zero) for zero in (0, 3)),
        *(swept({"tp": 2, "cp": 2, **RS}, zero) for zero in (1, 2)),
        swept({"tp": 2, "cp": 2, "pp": 2, **RS}, 0),
        swept({"tp": 4, "cp": 2, "pp": 2, **RS}, 1),
    ],
    ids=describe,
)
def test_three_sgd_steps_match_one_process(workspace, tmp_path, layout, zero):
    assert_sgd_matches(workspace, run_config(workspace, tmp_path, layout, zero, **SGD), 1e-4)


@pytest.mark.parametrize(
    ("layout", "zero", "accumulate_in"),
    [
        *(({"tp": tp, "pp": pp}, 0, None) for tp in (1, 2) for pp in (1, 2)),
        swept({"tp": 4}, 0, None),
        swept({"tp": 4, "pp": 2}, 0, None),
        *(swept({"tp": 2, "cp": 2, **RS}, zero, None) for zero in (1, 2)),
        ({"tp": 2, "cp": 2, **RS}, 3, None),
        swept({"cp": 2, "pp": 2}, 1, None),
        ({"cp": 2, "pp": 2}, 1, "bf16"),
        ({"tp": 2, "dp": 2, **RS}, 1, None),
        ({"dp": 2}, 2, None),
        ({"dp": 2}, 3, "bf16"),
        ({"cp": 2, "cp_mode": "ulysses"}, 1, None),
        swept({"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}, 1, None),
    ],
    ids=describe,
)
def test_bf16_with_a_tight_clip_matches_to_its_rounding(workspace, tmp_path, layout, zero, accumulate_in):
    changes = {"deepspeed.gradient_clipping": 0.01, "deepspeed.data_types.grad_accum_dtype": accumulate_in}
    config = run_config(workspace, tmp_path, layout, zero, **SGD, **BF16, **changes)
    assert_sgd_matches(workspace, config, 5e-2, clip=0.01)


def test_bf16_without_zero_has_a_steady_norm_and_takes_no_hidden_step(workspace, tmp_path):
    frozen = {"deepspeed.optimizer.params.lr": 0.0, "deepspeed.train_batch_size": 64, "data.shuffle": False, **BF16}
    frozen["deepspeed.train_micro_batch_size_per_gpu"] = 32
    norms = [
        column(train_on_ranks(run_config(workspace, tmp_path / f"{zero}", {"tp": 2}, zero, 5, **frozen)), "grad_norm")
        for zero in (0, 1)
    ]
    assert len(set(norms[0])) == 1
    assert norms[0] == pytest.approx(norms[1], rel=1e-2)
    for zero in (0, 1):
        decayed = {"deepspeed.optimizer.params.weight_decay": 5.0, **BF16}
        decayed["deepspeed.train_micro_batch_size_per_gpu"] = 8  # both stages then round the gradients alike
        train_on_ranks(run_config(workspace, tmp_path / f"adam-{zero}", {}, zero, 1, **decayed))
    torch.testing.assert_close(stored(tmp_path / "adam-0"), stored(tmp_path / "adam-1"), rtol=1e-3, atol=1e-4)


def test_gradients_that_are_summed_in_fp32_travel_in_fp32(workspace, tmp_path):
    choices = {"default": {}, "asked": {"deepspeed.communication_data_type": "bf16"}}
    default, asked = (
        train_on_ranks(run_config(workspace, tmp_path / name, {"dp": 2}, 1, 1, **BF16, **changes))[0]
        for name, changes in choices.items()
    )
    key = "comm/dp/all_reduce/backward/bytes"
    assert default[key] == pytest.approx(2 * asked[key], rel=1e-2)


def _banner_as_on_gpus(config):
    with as_on_gpus(), redirect_stdout(io.StringIO()) as output:
        ds_tp.Trainer(config).train()
    return output.getvalue(), torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_compiled_kernels_match_one_process_through_the_nccl_branches(workspace, tmp_path):
    config = run_config(workspace, tmp_path, {"tp": 2, **RS}, 1, **SGD, **{"train.compile": True})
    ((banner, graphs), _) = run_ranks(2, _banner_as_on_gpus, config, timeout=500)
    assert "; compiled gates, rotary, norms and loss\n" in banner
    assert graphs >= 8  # each operation, forward and backward
    assert_run_matches(workspace, config, 1e-4)


def _refusal_without_a_compiler(config):
    with torch._dynamo.config.patch(disable=True), pytest.raises(ds_tp.UserError, match=r"train\.compile is true"):
        ds_tp.Trainer(config)


def test_a_run_that_asks_for_compiled_kernels_does_not_go_on_without(workspace, tmp_path):
    run_ranks(1, _refusal_without_a_compiler, run_config(workspace, tmp_path, **{"train.compile": True}))


def _switches_of(config):
    ds_tp.Trainer(config)
    return torch.are_deterministic_algorithms_enabled(), os.environ.get("NCCL_NVLS_ENABLE")


@pytest.mark.parametrize(("wanted", "switches"), [(True, (True, "0")), (False, (False, None))])
def test_deterministic_kernels_are_switched_on_only_when_asked_for(workspace, tmp_path, wanted, switches):
    assert run_ranks(1, _switches_of, run_config(workspace, tmp_path, **{"train.deterministic": wanted})) == [switches]


def test_one_seed_gives_the_same_weights_and_samples_in_any_layout(workspace, tmp_path):
    def run(name, layout, zero=0, seed=5):
        changes = {"model.init": "random", "train.seed": seed, "deepspeed.optimizer.params.lr": 0.0}
        rows = train_on_ranks(run_config(workspace, tmp_path / name, layout, zero, 2, **changes))
        return column(rows, "loss"), stored(tmp_path / name)

    losses, weights = run("alone", {})
    assert weights["model.layers.0.mlp.up_proj.weight"].std() == pytest.approx(0.1, rel=0.1)
    assert run("other", {}, seed=6)[0] != pytest.approx(losses, rel=1e-4)
    for name, layout, zero in (("a", {"tp": 2, "pp": 2}, 0), ("b", {"tp": 4}, 0), ("c", {"dp": 2}, 3)):
        other_losses, other_weights = run(name, layout, zero)
        assert other_losses == pytest.approx(losses, rel=1e-6)
        assert all(torch.equal(other_weights[name], weights[name]) for name in weights)


@pytest.mark.parametrize(
    ("layout", "zero"),
    [({"tp": 2, "cp": 2, **RS}, 3), ({"pp": 2, "dp": 2}, 1), ({"cp": 2, "cp_mode": "ulysses"}, 2)],
    ids=describe,
)
def test_evaluation_counts_each_held_out_sample_once(workspace, tmp_path, layout, zero):
    changes = {"data.eval_path": workspace / "data.jsonl", "train.eval_every": 2, "train.eval_samples": 11}
    rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, **SGD, **changes))
    assert ["eval/loss" in row for row in rows] == [False, True, True]
    losses, _, weights = three_untouched_steps(workspace, 0.5)
    assert column(rows, "loss") == pytest.approx(losses, rel=1e-5)  # evaluating disturbs nothing
    model = AutoModelForCausalLM.from_pretrained(workspace / "model")
    model.load_state_dict(weights, strict=False)
    held_out = {name: field[:11] for name, field in read_rows(workspace / "data.jsonl").items()}
    held_out["labels"][held_out["position_ids"] == 0] = -100
    expected = model(**held_out, use_cache=False).loss.item()
    assert rows[-1]["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert rows[-1]["eval/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def _train_and_describe(config):
    trainer = ds_tp.Trainer(config)
    trainer.train()
    context = trainer.parallel_context
    groups = ("tp_pg", "cp_pg", "dp_pg", "pp_pg", "dp_cp_pg", "mp_pg")
    ranks = {name: torch.distributed.get_process_group_ranks(getattr(context, name)) for name in groups}
    return ranks, type(trainer.engine).__name__, trainer.config.parallelism.tp_mode


def test_wandb_gets_the_config_and_every_metric_of_every_axis(workspace, tmp_path):
    layout = {"tp": 2, "cp": 2, "pp": 2, **RS}
    config = run_config(workspace, tmp_path, layout, 1, **{"wandb.mode": "offline", "train.peak_tflops": 1})
    ranks, engine, mode = SHARED.run(8, _train_and_describe, config)[5]
    assert ranks == {
        "tp_pg": [4, 5],
        "cp_pg": [5, 7],
        "dp_pg": [5],
        "pp_pg": [1, 5],
        "dp_cp_pg": [5, 7],
        "mp_pg": [0, 1, 4, 5],
    }
    assert (engine, mode) == ("PipelineEngine", ds_tp.TensorParallelLinearMode.REDUCE_SCATTER)
    logged_config, history, _ = read_run(tmp_path)
    rows = read_metrics(tmp_path)
    assert logged_config["parallelism"] == config.resolved().to_dict()["parallelism"]
    assert [{key: logged[key] for key in row} for logged, row in zip(history, rows, strict=True)] == rows
    for axis in ("tp", "cp", "dp", "pp"):
        assert all(rows[-1][f"comm/{axis}/{field}"] > 0 for field in ("bytes", "seconds", "exposed_seconds"))
    assert 0 < rows[-1]["pipeline/bubble"] < 1
    unlogged = {"Evaluation loss", "Balancing loss", "Busiest expert's load over the mean"}
    unlogged |= {"Time to save", "Time to evaluate"}
    assert {panel.title for panel in PANELS if not panel.select(history[-1])} == unlogged


def _steps_after_another_engine(config, other):
    first = ds_tp.Trainer(config)
    ds_tp.Trainer(other)
    return [first.train_step() for _ in range(2)]


def test_an_engine_keeps_its_groups_when_one_of_another_layout_is_built(workspace, tmp_path):
    config, other = (run_config(workspace, tmp_path / axis, {axis: 2}, steps=2) for axis in ("cp", "tp"))
    rows = run_ranks(2, _steps_after_another_engine, config, other)[0]
    assert column(rows, "grad_norm") == pytest.approx(column(train_on_ranks(config), "grad_norm"), rel=1e-5)


def _mismatched_sizes():
    with pytest.raises(ds_tp.UserError, match="tp 3 x pp 1 x dp 1 x cp 2 = 6 ranks, but the world size is 2"):
        ds_tp.ParallelContext(3, 1, 1, 2)
    context = ds_tp.ParallelContext(2, 1, 1)
    with pytest.raises(AttributeError, match="cannot be changed"):
        context.tp_pg = context.dp_pg


def test_sizes_must_multiply_to_the_world_size():
    run_ranks(2, _mismatched_sizes)
