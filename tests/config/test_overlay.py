"""`--deepspeed_config FILE`, over the config's own block."""

import argparse
import json

import pytest

from ds_tp.config import Config
from ds_tp.config.arguments import add_config_arguments, config_from_arguments
from ds_tp.config.deepspeed.batch import BATCH_KEYS
from tests.support.configs import MINIMAL, refusal

BATCH, MICRO, ACCUMULATION = BATCH_KEYS
AUTO_OPTIMIZER = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
OURS = {BATCH: 8, MICRO: 2, "bf16": {"enabled": True}, "optimizer": {"params": {"lr": 3e-4, "betas": [0.8, 0.9]}}}


@pytest.fixture
def pair(tmp_path):
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)

    def load(block, file, *words, **sections):
        (tmp_path / "run.json").write_text(json.dumps(MINIMAL | sections | {"deepspeed": block}))
        (tmp_path / "ds.json").write_text(json.dumps(file))
        args = parser.parse_intermixed_args(["--deepspeed_config", str(tmp_path / "ds.json"), *words])
        return config_from_arguments(tmp_path / "run.json", args)

    return load


def test_the_file_wins_and_the_block_fills_what_is_auto_or_left_out(pair):
    file = {BATCH: "auto", MICRO: 4, "optimizer": AUTO_OPTIMIZER, "zero_optimization": {"stage": 2}}
    config = pair(OURS, file).resolved()
    assert (config.batch_size, config.micro_batch_size, config.zero_stage, config.bf16) == (8, 4, 2, True)
    assert config.deepspeed["optimizer"]["params"] == {"lr": 3e-4, "betas": [0.8, 0.9], "weight_decay": 0}
    assert "train_batch_size: 8, bf16.enabled: True, optimizer.params.lr: 0.0003" in config.notices[0]
    assert Config(**config.to_dict()) == config


def test_overrides_win_over_both(pair):
    config = pair(OURS, {"gradient_clipping": 2}, "deepspeed.gradient_clipping=3", "deepspeed.bf16.enabled=null")
    assert (config.deepspeed["gradient_clipping"], config.bf16) == (3, False)
    assert pair(OURS, {"gradient_clipping": 2}, "deepspeed={}") == Config(**MINIMAL)


@pytest.mark.parametrize(
    ("block", "file", "ranks", "sizes"),
    [
        ((8, 2, 4), (16, None, None), 1, (16, 2, 8)),
        ((8, 2, 4), (None, 4, None), 1, (8, 4, 2)),
        ((8, 2, 4), (None, 3, None), 1, (12, 3, 4)),
        ((8, 2, None), (None, 4, 4), 1, (16, 4, 4)),
        ((16, None, None), (None, 2, 4), 1, (8, 2, 4)),
        ((16, None, None), (None, 2, 4), 2, (16, 2, 4)),
        ((None, 2, 4), (16, None, None), 4, (16, 2, 2)),
        ((8, None, None), (None, None, None), 3, (3, 1, 1)),
    ],
)
def test_the_blocks_batch_keys_yield_only_where_they_clash(pair, block, file, ranks, sizes):
    config = pair(*(dict(zip(BATCH_KEYS, side, strict=True)) for side in (block, file))).resolved(ranks)
    assert (config.batch_size, config.micro_batch_size, config.accumulation_steps) == sizes
    lost = [
        key
        for key, *values in zip(BATCH_KEYS, block, file, sizes, strict=True)
        if values[0] not in (None, values[2]) and not values[1]
    ]
    dropped = " ".join(notice for notice in config.notices if "are dropped" in notice)
    assert lost == [key for key in BATCH_KEYS if key in dropped]


@pytest.mark.parametrize(
    ("block", "file", "dropped"),
    [
        (OURS, {"fp16": {"enabled": True}}, "bf16.enabled: True"),
        (OURS, {"optimizer": {"type": "SGD"}}, "optimizer.params.betas: [0.8, 0.9]"),
        (
            {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "bf16"}},
            {"bf16": {"enabled": False}},
            "data_types.grad_accum_dtype: bf16",
        ),
        (
            {"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0.1, "warmup_num_steps": 2}}},
            {"scheduler": {"type": "WarmupLR"}},
            "scheduler.params.cos_min_ratio: 0.1",
        ),
        ({"zero_optimization": {"stage": 2}}, {}, "zero_optimization.stage: 2"),
    ],
)
def test_any_other_clash_is_settled_for_the_file(pair, block, file, dropped):
    config = pair(block, file | {"steps_per_print": 5}, "--pp", "2")
    assert f"These settings conflict with deepspeed_config, and are dropped: {dropped}." in config.notices


def test_the_files_rate_wins_over_the_blocks_peak(pair):
    block = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-4, "warmup_num_steps": 2}}}
    config = pair(block, {"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}})
    assert config.deepspeed["scheduler"]["params"] == {"warmup_max_lr": 1e-5, "warmup_num_steps": 2}


def test_a_scheduler_may_write_out_that_it_starts_at_the_beginning(pair):
    def file(position):
        return {
            "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "last_batch_iteration": position}}
        }

    assert pair(OURS, file(-1)).deepspeed["scheduler"]["params"] == {"warmup_max_lr": 3e-4}
    assert "scheduler" not in pair(OURS, file(-1), "train.lr_scheduler_type=cosine").deepspeed
    assert "last_batch_iteration = 5" in refusal(pair, OURS, file(5))


def test_two_spellings_of_a_key_are_one_setting(pair):
    block = {"zero_optimization": {"stage3_max_live_parameters": 5, "stage3_model_persistence_threshold": 6}}
    file = {"zero_optimization": {"stage": 3, "max_live_parameters": 7, "model_persistence_threshold": "auto"}}
    zero = pair(block, file).deepspeed["zero_optimization"]
    assert zero == {"stage": 3, "max_live_parameters": 7, "stage3_model_persistence_threshold": 6}


def test_the_file_can_switch_off_what_the_block_has_on(pair):
    block = {"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}, "fp16": {"enabled": True}}
    config = pair(block, {"zero_optimization": {"cpu_offload": False}, "fp16": False})
    assert (config.deepspeed["zero_optimization"], config.precision) == ({"stage": 1}, "fp32")


def test_a_block_that_cannot_be_read_is_refused_unless_it_is_replaced(pair, tmp_path):
    assert "Cannot read gone.json" in refusal(pair, "gone.json", {BATCH: 4})
    assert pair("gone.json", {BATCH: 4}, f"deepspeed={tmp_path}/ds.json").batch_size == 4


def test_the_files_own_mistakes_are_refused(pair):
    assert "did you mean gradient_clipping?" in refusal(pair, OURS, {"gradient_cliping": 1})
    assert "lr = 'auto'" in refusal(pair, {}, {"optimizer": AUTO_OPTIMIZER})
