"""Whole runs on the CUDA path, with evaluation, a save and a resume, against one untouched process on the CPU."""

import pytest
import torch

import ds_tp
from ds_tp.verification.rank import _verify
from tests.support.ranks import SHARED
from tests.support.stock import WITH_ADAM, Stock
from tests.support.tiny import (
    column,
    make_workspace,
    read_metrics,
    reuse_groups,
    run_config,
    stored,
    train_on_ranks,
    world_of,
)

SP = {"tp": 2, "tp_mode": "reduce_scatter"}
ZERO = "deepspeed.zero_optimization"
OFFLOAD = {f"{ZERO}.offload_optimizer.device": "cpu"}
OFFLOAD_ALL = OFFLOAD | {f"{ZERO}.offload_param.device": "cpu"}
LORA = {"model.lora.r": 4, "model.lora.lora_dropout": 0.1}
# The settings, and the tolerances of the loss and of the updates.
PRECISIONS = {
    "fp32": ({}, 1e-4, 1e-4),
    "bf16": ({"deepspeed.bf16.enabled": True}, 1e-2, 0.1),
    "fp16": ({"deepspeed.fp16": {"enabled": True, "initial_scale_power": 8}}, 2e-3, 2e-2),
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16},
}
RUNS = {
    "one rank": ({}, 0, "bf16", {}, "llama"),
    "one rank, offloaded": ({}, 3, "bf16", OFFLOAD_ALL, "llama"),
    "one rank, fp16": ({}, 2, "fp16", OFFLOAD, "llama"),
    "tp, fp16": (SP, 0, "fp16", {}, "llama"),
    "dp, overlapped": ({"dp": 2}, 2, "bf16", {f"{ZERO}.overlap_comm": True}, "llama"),
    "cp, offloaded": ({"cp": 2}, 3, "fp32", OFFLOAD_ALL, "llama"),
    "pp, offloaded": ({"pp": 2}, 1, "bf16", OFFLOAD, "llama"),
    "ep, offloaded": ({"dp": 2, "ep": 2}, 2, "fp32", OFFLOAD, "gpt-oss"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_one_process(tmp_path, name):
    layout, zero, precision, changes, model = RUNS[name]
    settings, *tolerances = PRECISIONS[precision]
    workspace = make_workspace(tmp_path, 24, **MODELS[model])
    changes = WITH_ADAM | settings | changes | {"data.eval_path": workspace / "data.jsonl", "train.eval_samples": 8}
    for steps in (1, 2):
        rows = train_on_ranks(run_config(workspace, tmp_path / "run", layout, zero, steps, **changes))
    stock = Stock(workspace).train(2)
    stock.assert_matches(rows, tmp_path / "run", *tolerances)
    stock.step(range(8), skip=True)
    assert rows[-1]["eval/loss"] == pytest.approx(stock.losses[-1], rel=tolerances[0])


def _train_as_planned(config):
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    trainer.train()
    return trainer.config.parallelism.world_size


def test_the_planner_s_choice_for_this_gpu_equals_one_process(tmp_path):
    workspace = make_workspace(tmp_path, 24)
    config = run_config(workspace, tmp_path / "run", steps=2, parallelism="auto", **WITH_ADAM)
    assert SHARED.run(2, _train_as_planned, config) == [2, 2]
    Stock(workspace).train(2).assert_matches(read_metrics(tmp_path / "run"), tmp_path / "run", 1e-4, 1e-4)


def _verified(config, folder):
    reuse_groups()
    _verify(config.resolved(), 1, 1e-4, folder / "report.txt")


@pytest.mark.parametrize(("layout", "zero"), [({}, 1), (SP, 3)], ids=["one rank", "tp"])
def test_lora_passes_verify_with_the_hub_offline(tmp_path, layout, zero):
    config = run_config(make_workspace(tmp_path), tmp_path / "run", layout, zero, **LORA)
    SHARED.run(world_of(layout), _verified, config, tmp_path)
    assert (tmp_path / "report.txt").read_text().splitlines()[-1].startswith("PASSED")


def test_lora_with_dropout_resumes_to_the_bit(tmp_path):
    workspace, changes = make_workspace(tmp_path), LORA | PRECISIONS["bf16"][0] | OFFLOAD
    layout, losses = SP | {"recompute_layer": True}, {}
    for name, steps in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        losses[name] = column(
            train_on_ranks(run_config(workspace, tmp_path / name, layout, 2, steps, **changes)), "loss"
        )
    assert losses["resumed"] == losses["unbroken"]
    torch.testing.assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "unbroken"), rtol=0, atol=0)
