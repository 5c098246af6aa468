"""The mixin on four ranks against the stock trainers in one process."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ds_tp.config.deepspeed.keys import OFFLOADS
from tests.support.families import DELTA_NET
from tests.support.mixin_runs import CP_DP, SIGNS, TP_CP, TP_DP, Script, assert_exact, run, save_model, weights_in, zero
from tests.support.mixin_scripts import frozen_embedding, other_reference, packed, streaming
from tests.support.parity import swept
from tests.support.tiny import describe, relative_error


@pytest.mark.parametrize(
    ("kind", "layout", "stage"),
    [
        ("Trainer", TP_CP, None),
        ("Trainer", TP_DP, 2),
        ("Trainer", CP_DP, 3),
        swept("Trainer", {"tp": 4}, None),
        swept("Trainer", {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}, 0),
        swept("Trainer", {}, None),
        ("SFTTrainer", TP_CP, None),
        swept("SFTTrainer", TP_DP, 3),
        swept("SFTTrainer", {"cp": 2, "cp_mode": "ulysses"}, 2),
        ("DPOTrainer", TP_DP, 3),
        swept("DPOTrainer", TP_CP, None),
        swept("DPOTrainer", CP_DP, 2),
    ],
    ids=describe,
)
def test_it_equals_the_stock_trainer(llama, tmp_path, kind, layout, stage):
    """At stage 3, transformers loads the model partitioned over all ranks."""
    script = Script(llama, kind, {} if stage is None else zero(stage))
    assert_exact(replace(script, extras=other_reference if kind == "DPOTrainer" else None), tmp_path, layout)


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        ({"packing": True, "max_length": 24, "eval_packing": False}, TP_CP),
        swept({"padding_free": True, "max_length": None, "loss_type": "dft"}, TP_CP),
        swept({"activation_checkpointing": False, "completion_only_loss": False}, TP_DP),
        swept(zero(3), CP_DP),
    ],
    ids=describe,
)
def test_sft_options(llama, tmp_path, arguments, layout):
    assert_exact(Script(llama, "SFTTrainer", arguments, by_name=True), tmp_path, layout)


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        ({"use_weighting": True, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2}, TP_CP),
        swept({"precompute_ref_log_probs": True}, TP_DP),
        swept({"precompute_ref_log_probs": True} | zero(3), CP_DP),
        swept({"loss_type": ["ipo", "sft"], "ld_alpha": 0.5} | zero(3), TP_CP),
    ],
    ids=describe,
)
def test_dpo_with_the_first_weights_as_its_reference(llama, tmp_path, arguments, layout):
    assert_exact(Script(llama, "DPOTrainer", arguments, by_name=True), tmp_path, layout, ignoring=SIGNS)


@pytest.mark.parametrize(
    ("kind", "layout", "stage"),
    [
        ("SFTTrainer", TP_DP | {"ep": 4}, 1),
        swept("SFTTrainer", TP_CP | {"ep": 4}, 1),
        swept("DPOTrainer", TP_CP | {"ep": 2}, 2),
        swept("Trainer", TP_DP | {"ep": 4}, 3),
        swept("Trainer", CP_DP | {"ep": 2}, 0),
    ],
    ids=describe,
)
def test_experts(mixtral, tmp_path, kind, layout, stage):
    """TRL adds the balancing loss, pooled over a micro-batch."""
    script = Script(mixtral, kind, {"max_steps": 2} | zero(stage))
    parallel = assert_exact(script, tmp_path, layout, ignoring=SIGNS)
    assert min(parallel.column("comm/ep/bytes")) > 0
    assert min(parallel.column("moe/max_load")) >= 1
    assert bool(parallel.column("aux_loss")) == (kind != "Trainer")
    config = AutoModelForCausalLM.from_pretrained(parallel.folder).config
    assert (config.output_router_logits, config.router_aux_loss_coef) == (False, 0.1)


def test_the_balancing_loss_that_a_config_asks_for(tmp_path):
    fields = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48, "router_aux_loss_coef": 0.1}
    model = save_model(tmp_path / "model", model_type="mixtral", output_router_logits=True, **fields)
    assert_exact(Script(model, arguments={"max_steps": 2}), tmp_path, CP_DP | {"ep": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "gemma2", "final_logit_softcapping": 2.0, "sliding_window": 5},
        {"model_type": "granite", "logits_scaling": 3.0},
        DELTA_NET,
        {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ],
    ids=describe,
)
def test_other_models(tmp_path, fields):
    assert_exact(Script(save_model(tmp_path / "model", **fields), "SFTTrainer"), tmp_path, TP_CP)


@pytest.mark.slow
def test_dpo_on_a_recurrence(tmp_path):
    script = Script(save_model(tmp_path / "model", **DELTA_NET), "DPOTrainer", zero(2), extras=other_reference)
    assert_exact(script, tmp_path, TP_CP)


def test_without_zero_a_loss_that_the_trainer_does_not_rescale_keeps_its_whole_gradient(llama, tmp_path):
    assert_exact(Script(llama, arguments={"average_tokens_across_devices": False}), tmp_path, {"tp": 4})


def test_left_padding_trains_as_right_padding_does(llama, tmp_path):
    assert_exact(Script(llama, padding_side="left"), tmp_path, TP_DP, stock=Script(llama))


def own_optimizer(model):
    matrices, vectors = ([each for each in model.parameters() if each.ndim == dims] for dims in (2, 1))
    optimizer = torch.optim.SGD([{"params": matrices}, {"params": vectors, "lr": 0.3}], lr=0.1, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.2, 0.6], total_steps=8))}


@pytest.mark.parametrize(
    ("arguments", "extras"),
    [
        ({"max_grad_norm": 0, "include_num_input_tokens_seen": "non_padding"}, own_optimizer),
        swept({"optim": "rmsprop", "optim_args": "eps=0.001", "warmup_steps": 1}, None),
        swept({"optim": "adamw_torch", "adam_beta1": 0.5, "adam_beta2": 0.6, "data_seed": 3}, frozen_embedding),
        swept({"activation_checkpointing": True, "eval_on_start": True, "dataloader_num_workers": 1}, packed),
        swept({"train_sampling_strategy": "group_by_length", "max_steps": -1, "num_train_epochs": 2}, None),
        swept({"train_sampling_strategy": "batch_rebalance", "max_steps": -1, "num_train_epochs": 2}, None),
        swept(
            {
                "gradient_accumulation_steps": 1,
                "accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 3, "sync_each_batch": True}},
            },
            None,
        ),
        swept(
            {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "eval_strategy": "steps",
                "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
                "max_steps": 4,
            },
            None,
        ),
        swept({}, streaming),
    ],
    ids=describe,
)
def test_training_arguments_take_effect(llama, tmp_path, arguments, extras):
    assert_exact(Script(llama, arguments=arguments, extras=extras), tmp_path, TP_DP)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout", "stage"), [("Trainer", TP_DP, 2), ("SFTTrainer", CP_DP, 3)], ids=describe)
def test_offload(llama, tmp_path, kind, layout, stage):
    arguments = zero(stage)
    arguments["deepspeed"]["zero_optimization"] |= {key: {"device": "cpu"} for key in OFFLOADS}
    assert_exact(Script(llama, kind, arguments), tmp_path, layout)


def as_deepspeed_would(model):
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)
    return {"optimizers": (optimizer, WarmupDecayLR(optimizer, 5, 0, 1e-2, 2))}


def test_a_deepspeed_config_written_for_the_trainer(llama, tmp_path):
    config = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto") | {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
        },
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "overlap_comm": True},
    }
    script = Script(llama, arguments={"warmup_steps": 2, "max_steps": 5})
    stock = replace(script, extras=as_deepspeed_would)
    assert_exact(script.changed(**zero(2, **config)), tmp_path, TP_DP, stock=stock)


@pytest.mark.parametrize(
    ("kind", "precision", "layout", "rounding"),
    [
        ("Trainer", "bf16", TP_CP, 2**-8),
        swept("Trainer", "bf16", {"tp": 4}, 2**-8),
        swept("DPOTrainer", "bf16", TP_DP, 2**-8),
        swept("SFTTrainer", "fp16", TP_CP, 2**-11),
    ],
    ids=describe,
)
def test_half_precision_follows_fp32_within_rounding(llama, tmp_path, kind, precision, layout, rounding):
    script = Script(llama, kind, extras=other_reference if kind == "DPOTrainer" else None)
    engine = zero(1, fp16={"initial_scale_power": 10}) if precision == "fp16" else {"use_cpu": True}
    half, full = run(script.changed(**{precision: True}, **engine), tmp_path, layout), run(script, tmp_path)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert half.column(name) == pytest.approx(full.column(name), rel=5 * rounding)
    updates = (torch.cat([update.flatten() for update in each.updates().values()]) for each in (half, full))
    assert rounding / 10 < relative_error(*updates) < 25 * rounding
    assert {weight.dtype for weight in weights_in(half.folder).values()} == {torch.float32}
