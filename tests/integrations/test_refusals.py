"""What the mixin cannot do, it refuses by name."""

import sys
from dataclasses import fields, replace
from unittest import mock

import pytest
import torch

import ds_tp
from tests.support.mixin_runs import PARALLEL, RANKS, Script, build, zero
from tests.support.tiny import shared_context, tiny_model

TP_CP = {"tp": 2, "cp": 2}
REFUSED = {
    "auto_find_batch_size": True,
    "bf16_full_eval": True,
    "ddp_broadcast_buffers": True,
    "debug": "underflow_overflow",
    "fp16_full_eval": True,
    "fsdp": True,
    "optim_target_modules": ["attn"],
    "save_on_each_node": True,
    "optim": "adafactor",
    "liger_kernel_config": {"rope": False},
    "torch_compile_backend": "eager",
    "torch_compile_mode": "max-autotune",
    "activation_checkpointing_kwargs": {"every_n_layers": 2},
}
# These act in code of the Trainer's that the mixin leaves as it is, or the mixin reads them.
LET_THROUGH = """
    activation_checkpointing adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices batch_eval_metrics bf16
    data_seed dataloader_drop_last dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend
    ddp_find_unused_parameters ddp_timeout deepspeed disable_tqdm do_eval do_predict do_train eval_accumulation_steps
    eval_delay eval_do_concat_batches eval_on_start eval_steps eval_strategy eval_use_gather_object fp16 fsdp_config
    full_determinism gradient_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs greater_is_better
    hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token ignore_data_skip
    include_for_metrics include_num_input_tokens_seen label_names learning_rate length_column_name
    load_best_model_at_end local_rank log_level log_level_replica log_on_each_node logging_first_step
    logging_nan_inf_filter logging_steps logging_strategy lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps
    metric_for_best_model num_train_epochs optim_args output_dir per_device_eval_batch_size per_device_train_batch_size
    prediction_loss_only project push_to_hub remove_unused_columns report_to restore_callback_states_from_checkpoint
    resume_from_checkpoint run_name save_only_model save_steps save_strategy save_total_limit seed skip_memory_metrics
    tf32 torch_compile torch_empty_cache_steps trackio_bucket_id trackio_space_id
    trackio_static_space_id use_cache use_cpu warmup_steps weight_decay use_liger_kernel
    ddp_bucket_cap_mb ddp_static_graph enable_jit_checkpoint label_smoothing_factor neftune_noise_alpha
    accelerator_config dataloader_in_order train_sampling_strategy
"""


def test_transformers_has_no_training_argument_that_we_have_not_reviewed():
    """A new argument fails this test until someone has read what it does, and has put it in one of the lists."""
    from transformers import TrainingArguments

    known = {*REFUSED, *LET_THROUGH.split(), "parallelism_config"}
    assert {each.name for each in fields(TrainingArguments)} - known == set()


def _refused_arguments(model, output):
    import accelerate

    script = Script(model, arguments={"use_cpu": True})
    for name, value in (REFUSED | {"parallelism_config": accelerate.ParallelismConfig()}).items():
        with pytest.raises(ds_tp.UserError, match=rf"cannot honour:\n  {name}\b"):
            build(script.changed(**{name: value}), output, TP_CP)
    best = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
    rebalanced = {"train_sampling_strategy": "batch_rebalance"}
    for changed, message in (
        (script.changed(save_only_model=True, **best), "save_only_model with load_best_model_at_end"),
        (replace(script, kind="DPOTrainer").changed(sync_ref_model=True, **zero(3)), "sync_ref_model.*stage 2"),
        (script.changed(accelerator_config={"gradient_accumulation_kwargs": {"num_steps": 5}}), "num_steps is 5, but"),
        (script.changed(**rebalanced, accelerator_config={"split_batches": True}), "split_batches with batch_rebal"),
        (script.changed(**zero(1, gradient_clipping=3.0)), "gradient_clipping=3.0 vs hf max_grad_norm=0.5"),
        (script.changed(**zero(1, train_batch_size=32)), "train_batch_size=32"),
        (script.changed(**zero(1, bf16={"enabled": True})), "bf16.enabled=True"),
        (script.changed(**zero(1, zero_optimisation={})), "zero_optimisation"),
    ):
        with pytest.raises(ds_tp.UserError, match=message):
            build(changed, output, TP_CP)
    with mock.patch.dict("os.environ", ACCELERATE_USE_FSDP="true"), pytest.raises(ds_tp.UserError, match="--use_fsdp"):
        build(script, output, TP_CP)


def test_arguments_that_cannot_take_effect_are_refused(llama, tmp_path):
    PARALLEL.run(RANKS, _refused_arguments, llama, tmp_path)


def _refused_uses(model, output):
    def given(**extras):
        return Script(model, extras=lambda _: extras)

    for script, layout, message in (
        (given(), {"pp": 2}, "pp is 2.*`ds-tp train`"),
        (given(), {"tp": 3}, "3 ranks, but the job has 4"),
        (given(), {"tp": 2, "ep": 3}, "ep.*should divide"),
        (given(parallelism="auto"), {}, "cannot be auto here"),
        (given(parallelism={"tp": 2}), {}, "must be a ds_tp.ParallelismConfig"),
        (given(model=torch.nn.Linear(2, 2)), TP_CP, "causal language models.*Linear is neither"),
        (given(model=tiny_model().to("meta")), TP_CP, "meta device"),
        (given(model=ds_tp.parallelize(tiny_model(), shared_context(TP_CP))), TP_CP, "parallelized already"),
    ):
        with pytest.raises(ds_tp.UserError, match=message):
            build(script, output, layout)
    for make, message in (
        (lambda model: torch.optim.Adafactor(model.parameters()), "optimizer is Adafactor"),
        (lambda model: torch.optim.AdamW(model.lm_head.parameters()), "lacks model.layers.0"),
    ):
        with pytest.raises(ds_tp.UserError, match=message):
            build(
                Script(model, extras=lambda model, make=make: {"optimizers": (make(model), None)}), output, TP_CP
            ).train()
    trainer = build(given(), output, TP_CP)
    with pytest.raises(ds_tp.UserError, match=r"has no ds_tp/manifest.json.*from_pretrained"):
        trainer.train(resume_from_checkpoint=str(model))
    trainer.evaluate()
    with pytest.raises(ds_tp.UserError, match=r"trainer\.save_model\(\) on all ranks"):
        trainer.model.save_pretrained(output)


def test_other_uses_that_cannot_work_are_refused(llama, tmp_path):
    PARALLEL.run(RANKS, _refused_uses, llama, tmp_path)


def test_the_mixin_must_come_first_and_over_a_tested_trainer():
    trainer = type("Trainer", (), {"__module__": "transformers.trainer"})
    with pytest.raises(ds_tp.UserError, match="must come before the trainer in the bases of Mine"):
        type("Mine", (trainer, ds_tp.ParallelTrainerMixin), {})
    for module, name in ("trl.trainer.async_grpo", "AsyncGRPOTrainer"), ("trl.experimental.gspo", "GRPOTrainer"):
        with pytest.raises(ds_tp.UserError, match=f"takes SFTTrainer, DPOTrainer, .*, not {module}.{name}"):
            type("Mine", (ds_tp.ParallelTrainerMixin, type(name, (trainer,), {"__module__": module})), {})


def test_without_accelerate_the_error_says_what_to_install():
    with mock.patch.dict(sys.modules, accelerate=None), pytest.raises(ds_tp.UserError) as error:
        type("Mine", (ds_tp.ParallelTrainerMixin,), {})
    assert "pip install '.[trainer]'" in str(error.value)
