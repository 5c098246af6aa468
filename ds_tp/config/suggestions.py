"""Suggestions for an unknown key.

A key that only looks similar is never suggested, because the user would then change the wrong setting.
"""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

_OPTIMIZER = "deepspeed.optimizer.params"

# Each key of ours, and its names in transformers, TRL, Axolotl or LLaMA-Factory, or in the wrong section.
COUNTERPARTS = {
    "model.name_or_path": "name_or_path model_name_or_path model_name base_model",
    "model.tokenizer": "tokenizer tokenizer_name tokenizer_name_or_path",
    "model.lora": "lora peft_config use_peft finetuning_type",
    "model.lora.r": "r lora_r lora_rank",
    "model.lora.lora_alpha": "lora_alpha alpha",
    "model.lora.lora_dropout": "lora_dropout",
    "model.lora.target_modules": "target_modules lora_target_modules lora_target lora_target_linear",
    "model.lora.modules_to_save": "modules_to_save lora_modules_to_save additional_target",
    "model.lora.use_rslora": "use_rslora peft_use_rslora",
    "model.adapter": "adapter_name_or_path lora_model_dir",
    "model.freeze": "freeze unfrozen_parameters freeze_trainable_layers freeze_trainable_modules",
    "data.path": "train_file dataset_name",
    "data.sources": "sources datasets interleave_probs",
    "data.eval_path": "eval_path validation_file do_eval",
    "data.seq_len": "seq_len seq_length sequence_length max_seq_len max_seq_length max_length sequence_len cutoff_len",
    "data.pack": "pack packing sample_packing",
    "data.shuffle": "shuffle",
    "data.text_field": "text_field dataset_text_field",
    "train": "training",
    "train.steps": "steps max_steps",
    "train.epochs": "epochs num_train_epochs num_epochs",
    "train.lr_scheduler_type": "lr_scheduler_type lr_scheduler",
    "train.lr_scheduler_kwargs": "lr_scheduler_kwargs",
    "train.warmup_steps": "warmup_steps num_warmup_steps",
    "train.warmup_ratio": "warmup_ratio",
    "train.no_decay": "no_decay",
    "train.seed": "seed data_seed",
    "train.output_dir": "output_dir",
    "train.save_every": "save_every save_steps save_strategy",
    "train.keep_last": "keep_last save_total_limit",
    "train.resume": "resume resume_from_checkpoint",
    "train.eval_every": "eval_every eval_steps eval_strategy evaluation_strategy",
    "train.eval_samples": "eval_samples max_eval_samples",
    "train.timeout_seconds": "timeout_seconds timeout ddp_timeout",
    "train.compile": "torch_compile",
    "train.deterministic": "deterministic full_determinism",
    "parallelism": "parallelism_config",
    "parallelism.tp": "tp tp_size tensor_parallel_size",
    "parallelism.pp": "pp pp_size pipeline_parallel_size",
    "parallelism.dp": "dp dp_size data_parallel_size",
    "parallelism.cp": "cp cp_size context_parallel_size",
    "parallelism.ep": "ep ep_size expert_parallel_size expert_model_parallel_size expert_parallel_degree",
    "parallelism.recompute_layer": "recompute_layer gradient_checkpointing activation_checkpointing",
    "parallelism.activation_offload": "activation_offload activation_offloading cpu_checkpointing",
    "wandb.mode": "report_to",
    "wandb.name": "run_name",
    "wandb.project": "project",
    "deepspeed": "deepspeed",
    "deepspeed.train_batch_size": "train_batch_size global_batch_size",
    "deepspeed.train_micro_batch_size_per_gpu": "per_device_train_batch_size micro_batch_size",
    "deepspeed.gradient_accumulation_steps": "gradient_accumulation_steps",
    "deepspeed.gradient_clipping": "gradient_clipping max_grad_norm",
    "deepspeed.bf16.enabled": "bf16",
    "deepspeed.fp16.enabled": "fp16 float16",
    "deepspeed.zero_optimization": "zero_optimization zero_optimizer",
    "deepspeed.zero_optimization.stage": "zero_stage",
    "deepspeed.optimizer": "optimizer",
    "deepspeed.optimizer.type": "optim",
    _OPTIMIZER: "optim_args",
    f"{_OPTIMIZER}.lr": "lr learning_rate",
    f"{_OPTIMIZER}.weight_decay": "weight_decay",
    f"{_OPTIMIZER}.betas": "adam_beta1 adam_beta2 beta1 beta2",
    f"{_OPTIMIZER}.eps": "adam_epsilon epsilon",
    "deepspeed.scheduler": "scheduler",
}
# Patterns of the names that have no counterpart, grouped by the explanation that is added to the message.
_ABSENT = {
    "; every step is logged": "log_every log_interval log_steps logging_steps logging_strategy logging_first_step",
    "; evaluation takes the training's micro-batch size": "per_device_eval_batch_size eval_batch_size",
    "; ZeRO shards the model, under deepspeed.zero_optimization.stage": "fsdp*",
    "": "accelerator_config activation_checkpointing_kwargs auto_find_batch_size average_tokens_across_devices "
    "batch_eval_metrics bf16_full_eval dataloader_* ddp_* debug disable_tqdm do_predict do_train enable_jit_checkpoint "
    "eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_use_gather_object fp16_* "
    "gradient_checkpointing_kwargs greater_is_better group_by_length hub_* ignore_data_skip include_for_metrics "
    "include_num_input_tokens_seen label_names label_smoothing_factor length_column_name *liger_kernel* "
    "load_best_model_at_end local_rank log_level* log_on_each_node logging_dir logging_nan_inf_filter "
    "metric_for_best_model neftune_noise_alpha optim_target_modules overwrite_output_dir prediction_loss_only "
    "push_to_hub remove_unused_columns restore_callback_states_from_checkpoint save_on_each_node save_only_model "
    "save_safetensors skip_memory_metrics tf32 torch_compile_* torch_empty_cache_steps trackio_* "
    "train_sampling_strategy use_cache use_cpu",
}
# Real words that are one letter away from a word in a key, and so must not be taken for typos.
_NO_TYPOS = frozenset(
    {"compute", "coupled", "date", "dtype", "mode", "model", "node", "speed", "stage", "state", "sync"}
)


def advice(key: str, known: Collection[str]) -> str:
    """Say what to do about an unknown dotted key, in a block whose valid names are `known`."""
    name = key.rpartition(".")[2]
    for ours, names in COUNTERPARTS.items():
        if name in names.split() and ours != key:
            return f"its counterpart here is {ours}"
    for instead, patterns in _ABSENT.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"ds_tp has no such setting{instead}"
    meant = misspelt(name, known)
    return f"did you mean {meant}?" if meant else f"the keys here are {', '.join(known)}"


def misspelt(name: str, known: Collection[str]) -> str | None:
    """Return the known name that `name` is a misspelling of, if there is exactly one."""
    words = re.split(r"[-_ ]+", name.lower())
    same = [key for key in known if key.replace("_", "") == "".join(words)]
    close = same or [key for key in known if _same_words(words, key.split("_"))]
    return close[0] if len(close) == 1 else None


def _same_words(typed: list[str], meant: list[str]) -> bool:
    def shortened(first: str, second: str) -> bool:  # as in seq_length and grad_clipping
        short, long = sorted((first, second), key=len)
        return len(meant) > 1 and len(short) > 2 and long.startswith(short) and long.isalpha()

    return len(typed) == len(meant) and all(
        _is_typo(*pair) or shortened(*pair) for pair in zip(typed, meant, strict=True)
    )


def _is_typo(typed: str, meant: str) -> bool:
    """Whether `typed` is `meant` with swapped letters, one wrong letter, or two wrong letters in a long word.

    In names such as tp or bf16, a different letter means a different setting, so it is no typo.
    """
    if sorted(typed) == sorted(meant):
        return True
    if typed in _NO_TYPOS or len(meant) < 3 or not meant.isalpha() or len(typed) > 2 * len(meant):
        return False
    edits = SequenceMatcher(None, typed, meant).get_opcodes()
    wrong = sum(max(stop - start, end - begin) for kind, start, stop, begin, end in edits if kind != "equal")
    return wrong <= (2 if len(meant) > 7 else 1)
