"""CPU offload, and the keys that are passed on to DeepSpeed, against one untouched process."""

import json

import pytest

import ds_tp
from tests.support.offload import EXPERTS, OPTIMIZER, PARAMETERS, ZERO, ids
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.stock import ADAM, WITH_ADAM, Stock
from tests.support.tiny import make_workspace, reuse_groups, run_config, train_on_ranks

ROUND_ROBIN = {f"{ZERO}.round_robin_gradients": True}
BF16 = {"deepspeed.bf16.enabled": True}


@pytest.mark.parametrize(
    ("layout", "zero", "changes"),
    [
        ({"tp": 2, "cp": 2}, 2, OPTIMIZER | ROUND_ROBIN),
        ({"tp": 2, "dp": 2}, 3, OPTIMIZER | PARAMETERS | {f"{ZERO}.sub_group_size": 0}),
        ({"pp": 2, "dp": 2}, 1, OPTIMIZER),
        swept({}, 2, OPTIMIZER),
        swept({"dp": 4}, 1, ROUND_ROBIN),
        swept({"cp": 3}, 2, ROUND_ROBIN | {f"{ZERO}.parameter_alignment": True}),
        swept({"cp": 3}, 2, OPTIMIZER | {f"{ZERO}.overlap_comm": True, f"{ZERO}.reduce_bucket_size": 500}),
        swept({"dp": 2}, 2, OPTIMIZER | {f"{ZERO}.contiguous_gradients": False}),
        swept({"dp": 2}, 2, OPTIMIZER | {f"{ZERO}.retain_gpu_grad_partition_until_step": True}),
        swept({"tp": 2, "dp": 2, "tp_mode": "reduce_scatter"}, 1, OPTIMIZER),
        swept({"tp": 2, "cp": 2, "recompute_layer": True}, 3, OPTIMIZER),
        swept({"dp": 2}, 3, PARAMETERS | {f"{ZERO}.max_live_parameters": 0}),
        swept({"tp": 2, "dp": 2}, 3, {f"{ZERO}.allgather_sequential": True, f"{ZERO}.enable_sanity_checks": True}),
        swept(
            {"tp": 2, "dp": 2},
            3,
            {f"{ZERO}.use_all_reduce_for_fetch_params": True, f"{ZERO}.memory_efficient_linear": False},
        ),
    ],
    ids=ids,
)
def test_a_run_equals_one_process(workspace, tmp_path, layout, zero, changes):
    rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, **WITH_ADAM, **changes))
    Stock(workspace).train(3).assert_matches(rows, tmp_path)


@pytest.mark.slow
def test_dualpipev_equals_one_process(tmp_path):
    workspace = make_workspace(tmp_path, num_hidden_layers=4, tie_word_embeddings=True)
    changes = OPTIMIZER | {"parallelism.pp_engine": "dualpipev", "deepspeed.train_micro_batch_size_per_gpu": 1}
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {"pp": 2, "dp": 2}, 1, **WITH_ADAM, **changes))
    Stock(workspace).train(3).assert_matches(rows, tmp_path / "run")


def test_a_run_with_frozen_weights_resumes_in_other_layouts_with_and_without_offload(workspace, tmp_path):
    shared = WITH_ADAM | {"model.freeze": ["*.mlp.*", "*embed_tokens*"], "train.no_decay": ["norm", "bias"]}
    legs = [({"dp": 4}, 2, OPTIMIZER | ROUND_ROBIN), ({"tp": 2, "cp": 2}, 3, OPTIMIZER | PARAMETERS), ({}, 0, {})]
    for steps, (layout, zero, changes) in enumerate([*legs, legs[0]], 1):
        rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, steps, **shared, **changes))
    Stock(workspace, no_decay=["norm", "bias"], frozen=["mlp", "embed"]).train(4).assert_matches(rows, tmp_path)


@pytest.mark.parametrize(
    ("layout", "zero"),
    [({"tp": 2, "dp": 2, "ep": 2}, 2), swept({"dp": 4, "ep": 2}, 3), swept({"pp": 2, "dp": 2, "ep": 2}, 1)],
    ids=ids,
)
def test_experts_are_offloaded_and_their_biases_spared(tmp_path, layout, zero):
    workspace = make_workspace(tmp_path, **EXPERTS)
    changes = WITH_ADAM | OPTIMIZER | {"train.no_decay": ["norm", "bias"]}
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", layout, zero, **changes))
    Stock(workspace, no_decay=["norm", "bias"]).train(3).assert_matches(rows, tmp_path / "run")


@pytest.mark.parametrize(
    ("layout", "zero", "changes"),
    [
        ({"pp": 2, "dp": 2}, 1, OPTIMIZER),
        swept({"tp": 2, "dp": 2}, 2, OPTIMIZER | ROUND_ROBIN),
        swept({"tp": 2, "dp": 2}, 3, OPTIMIZER | PARAMETERS),
        swept({"pp": 2, "dp": 2}, 1, {"deepspeed.bf16.immediate_grad_update": False}),
    ],
    ids=ids,
)
def test_bf16_with_fp32_sums_equals_one_process_within_rounding(workspace, tmp_path, layout, zero, changes):
    """With pp, DeepSpeed alone would not sum the tied embedding's two gradients."""
    rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, **WITH_ADAM, **BF16, **changes))
    Stock(workspace).train(3).assert_matches(rows, tmp_path, 1e-2, update_tolerance=0.1)


def _train_and_look(config):
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    trainer.train()
    wrapper = trainer.engine.optimizer
    return wrapper.offload_optimizer, wrapper.offload_param, type(wrapper.optimizer).__module__


def test_a_file_for_transformers_trainer_is_laid_over_the_run(workspace, tmp_path):
    offload = {"device": "cpu", "pin_memory": True}
    file = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto") | {
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 32},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(ADAM, "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
    }
    (tmp_path / "ds.json").write_text(json.dumps(file))
    recipe = {"train.lr_scheduler_type": "cosine", "train.warmup_steps": 1, "deepspeed_config": tmp_path / "ds.json"}
    config = run_config(workspace, tmp_path / "run", {"tp": 2, "dp": 2}, **WITH_ADAM, **recipe)
    assert set(SHARED.run(4, _train_and_look, config)) == {(True, True, "torch.optim.adamw")}
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    Stock(workspace, schedule=("cosine", 1, 3, None)).train(3).assert_matches(rows, tmp_path / "run")
