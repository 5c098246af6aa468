"""Suggestions for unknown keys, notices about schedules, and values that no run could have."""

import dataclasses
import re

import pytest

from ds_tp.config import ParallelismConfig, WandbConfig, resolve_deepspeed
from ds_tp.config.deepspeed.keys import KEYS
from ds_tp.config.deepspeed.optimizer import OPTIMIZERS, SCHEDULERS
from ds_tp.config.root import SECTIONS
from ds_tp.config.sections import LoraSettings
from ds_tp.config.suggestions import COUNTERPARTS, advice, misspelt
from ds_tp.engine.config_check import check_with_deepspeed
from ds_tp.errors import UserError
from tests.support.configs import make, refusal

OPTIMIZER, SCHEDULER = "deepspeed.optimizer.params", "deepspeed.scheduler.params"
BLOCKS = {kind.section: [*kind.model_fields, *kind.long_names] for kind in SECTIONS} | {
    "": [*(kind.section for kind in SECTIONS), "deepspeed"],
    "model.lora": [*LoraSettings.model_fields],
    "deepspeed": KEYS,
    **{f"deepspeed.{name}": rules for name, rules in KEYS.items() if isinstance(rules, dict)},
    OPTIMIZER: OPTIMIZERS["AdamW"],
    SCHEDULER: SCHEDULERS["WarmupCosineLR"],
}


def told(key):
    config = make(deepspeed={"scheduler": {"type": "WarmupCosineLR"}})
    return refusal(lambda: check_with_deepspeed(config.updated({key: 1}).deepspeed))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (f"{SCHEDULER}.warmup_ratio", "counterpart here is train.warmup_ratio"),
        ("train.log_every", "no such setting; every step is logged"),
        ("train.num_train_epochs", "counterpart here is train.epochs"),
        ("model.lora_rank", "counterpart here is model.lora.r"),
        ("train.fp16", "counterpart here is deepspeed.fp16.enabled"),
        ("parallelism.ep_size", "counterpart here is parallelism.ep"),
        ("deepspeed.learning_rate", f"counterpart here is {OPTIMIZER}.lr"),
        ("deepspeed.zero_optimization.round_robin_gradient", "did you mean round_robin_gradients?"),
        ("train.save_steps", "counterpart here is train.save_every"),
        ("learning_rate", f"counterpart here is {OPTIMIZER}.lr"),
        ("train.seq_len", "counterpart here is data.seq_len"),
        ("train.dataloader_num_workers", "ds_tp has no such setting"),
        ("train.sve_evrey", "did you mean save_every?"),
        ("train.outputdir", "did you mean output_dir?"),
        ("train.output_directory", "did you mean output_dir?"),
        ("parallelism.TP-mode", "did you mean tp_mode?"),
        ("deepspeed.grad_acumulaton_steps", "did you mean gradient_accumulation_steps?"),
    ],
)
def test_an_unknown_key_is_led_to_the_right_one(key, message):
    assert told(key).endswith(message)


@pytest.mark.parametrize(
    "key",
    [
        *(f"{SCHEDULER}.{name}" for name in ("warmup_max_ratio", "warmup_min_lr", "min_ratio")),
        *(f"{OPTIMIZER}.{name}" for name in ("coupled_weight_decay", "lr_decay", "momentum")),
        *(
            f"parallelism.{name}"
            for name in ("vp", "sp", "pp_mode", "model_parallel_size", "tp_linear_sync_communication")
        ),
        *(
            "train.keep_best",
            "train.print_every",
            "train.train_samples",
            "train.speed",
            "data.test_path",
            "model.token",
        ),
        *(
            "mode",
            "deepspeed.fp32",
            "deepspeed.optimizer.dtype",
            "deepspeed.zero_optimization.stage3_min_live_parameters",
        ),
    ],
)
def test_a_key_that_only_looks_alike_is_not_suggested(key):
    assert "the keys here are" in told(key)


def test_no_real_key_is_taken_for_a_typo_of_another():
    from transformers import TrainingArguments

    real = {field.name for field in dataclasses.fields(TrainingArguments)}.union(*BLOCKS.values())
    real |= {*OPTIMIZERS["SGD"], *SCHEDULERS["WarmupLR"]}
    given = {(name, advice(f"{block}.{name}", keys)) for block, keys in BLOCKS.items() for name in real - set(keys)}
    assert {(name, text) for name, text in given if "did you mean" in text} == {("stages", "did you mean stage?")}


def test_a_dropped_doubled_or_swapped_letter_is_recognised_in_every_key():
    for keys in BLOCKS.values():
        for key in (key for key in keys if len(key) > 4 and re.search(r"(^|_)[a-z]{4,}$", key)):
            for typo in (key[:-2] + key[-1], key + key[-1], key[:-2] + key[-1] + key[-2]):
                assert misspelt(typo, keys) == key, typo


def test_every_counterpart_exists():
    assert all(name in BLOCKS[block] for block, _, name in (key.rpartition(".") for key in COUNTERPARTS))


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        *(
            (kind, {"warmup_num_steps": 200}, "is 200 and train.steps is 100, so the warm-up takes")
            for kind in SCHEDULERS
        ),
        *((kind, {}, "warmup_num_steps is 1000 by default") for kind in SCHEDULERS),
        *((kind, {"warmup_num_steps": 10}, None) for kind in SCHEDULERS),
        ("WarmupDecayLR", {"warmup_num_steps": 10, "total_num_steps": 60}, "the last 40 steps run at the minimum"),
        ("WarmupCosineLR", {"warmup_num_steps": 10, "total_num_steps": 900}, "the run ends before it reaches"),
        ("WarmupCosineLR", {"warmup_num_steps": 20, "total_num_steps": 10}, "falls to its minimum after the warm-up"),
    ],
)
def test_a_schedule_that_does_not_fit_the_run_gets_a_notice(kind, params, message):
    config = make(train={"steps": 100}, deepspeed={"scheduler": {"type": kind, "params": params}}).resolved()
    assert [message in notice for notice in config.notices] == ([True] if message else [])


@pytest.mark.parametrize(
    "changes",
    [
        {"train.timeout_seconds": 1e10},
        {"train.timeout_seconds": 1e-3, "parallelism.tp": 2},
        {"data.seq_len": 1e9},
        {"deepspeed.train_batch_size": 1e9},
        {"deepspeed.train_micro_batch_size_per_gpu": 1e9},
        {"deepspeed.gradient_accumulation_steps": 1e9},
        {"deepspeed.train_micro_batch_size_per_gpu": 1e5, "data.seq_len": 1e5},
        {"deepspeed.train_batch_size": 4e6, "deepspeed.train_micro_batch_size_per_gpu": 1, "data.seq_len": 4096},
        {"parallelism.dp": 1e9},
        {"wandb.project": "team/proj"},
        {"wandb.tags": ["fine", "t" * 65]},
    ],
    ids=str,
)
def test_an_absurd_value_is_refused_by_its_key(changes):
    assert refusal(lambda: make().updated(changes).resolved()).startswith(f"{next(iter(changes))} = ")


def test_values_that_are_large_or_unused_still_pass(monkeypatch):
    large = {
        "data.seq_len": 2**24,
        "deepspeed.train_batch_size": 64,
        "parallelism.cp": 64,
        "train.timeout_seconds": 1e9,
    }
    assert make().updated(large).resolved().micro_batch_size == 64
    assert resolve_deepspeed({"train_batch_size": 2**25}, ParallelismConfig())["train_batch_size"] == 2**25
    assert make(wandb={"project": "team/proj", "mode": "disabled"}).wandb.project == "team/proj"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert make(wandb={"project": "team/proj"}).wandb.project == "team/proj"


def test_a_wandb_name_is_refused_exactly_when_the_client_refuses_it():
    import wandb

    def takes(build, errors, **settings):
        try:
            build(**settings)
        except errors:
            return False
        return True

    theirs = {"project": "project", "entity": "entity", "name": "run_name", "group": "run_group", "tags": "run_tags"}
    for key, their_key in theirs.items():
        for text in [*("x" * length for length in (64, 65, 128, 129)), *(f"a{mark}b" for mark in "/\\#?%:;, .@é")]:
            expected = takes(wandb.Settings, (wandb.Error, ValueError), **{their_key: text})
            assert takes(WandbConfig, UserError, **{key: text}) == expected, (key, text)
