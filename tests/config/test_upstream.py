"""What we accept must exist in the installed DeepSpeed and torch."""

import inspect
from functools import reduce
from operator import getitem

import pytest
import torch
from deepspeed.runtime import constants, lr_schedules

from ds_tp.config.deepspeed.keys import KEYS
from ds_tp.config.deepspeed.optimizer import SCHEDULERS
from ds_tp.config.suggestions import misspelt
from ds_tp.engine.config_check import CLASSES, check_with_deepspeed, names_in, top_level_names
from tests.support.configs import make, refusal


def their_names(key):
    return names_in(CLASSES[key]) if key else top_level_names()


def our_rules(key):
    return reduce(getitem, filter(None, key.split(".")), KEYS)


@pytest.mark.parametrize("key", ["", *CLASSES])
def test_we_read_only_deepspeeds_keys_and_take_none_for_a_slip(key):
    rules, theirs = our_rules(key), set(their_names(key))
    read = {name for name, rule in rules.items() if not repr(rule).startswith("typing.Annotated[typing.Any")}
    assert read and read <= theirs
    assert not [name for name in theirs - set(rules) if misspelt(name, rules)]


def test_our_default_clipping_is_deepspeeds():
    assert make().deepspeed["gradient_clipping"] == constants.GRADIENT_CLIPPING_DEFAULT


def test_keys_that_ds_tp_does_not_read_are_passed_on():
    block = {
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 0,
            "max_live_parameters": 1e9,
            "round_robin_gradients": True,
        },
        "fp16": {"enabled": True, "hysteresis": 3},
        "checkpoint": {"tag_validation": "Ignore"},
        "disable_python_gc": False,
    }
    settings = make(deepspeed=block).resolved().deepspeed
    check_with_deepspeed(settings)
    assert settings.items() >= block.items()


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (
            {"zero_optimization": {"stage3_max_live_parameters": -1}},
            "parameters = -1: should be greater than or equal to 0",
        ),
        ({"zero_optimization": {"stage3_max_live_paramters": 1}}, "did you mean stage3_max_live_parameters?"),
        ({"zero_optimization": {"offload_param": {"device": "cpu", "pin_memroy": True}}}, "did you mean pin_memory?"),
        ({"fp16": {"enabled": True, "loss_scale": -1}}, "deepspeed.fp16.loss_scale = -1: fp16.loss_scale must be >= 0"),
        ({"fp16": {"enabled": True, "loss_scale_window": 0}}, "loss_scale_window must be > 0"),
        ({"bf16": {"immediate_grad_update": "often"}}, "should be a valid boolean"),
        ({"checkpoint": {"tag_validaton": "warn"}}, "did you mean tag_validation?"),
        ({"checkpoint": {"tag_validation": "loud"}}, "DeepSpeed refuses it"),
        ({"checkpoint": 3}, "DeepSpeed refuses it"),
        ({"nebula": {"enabled": True}}, "has been removed"),
        ({"disable_pyhton_gc": True}, "did you mean disable_python_gc?"),
        ({"monitor_config": {"enabled": True}}, "deepspeed.monitor_config = {'enabled': True}: unknown key"),
    ],
)
def test_deepspeeds_own_classes_judge_what_is_passed_on(block, message):
    assert message in refusal(check_with_deepspeed, make(deepspeed=block).deepspeed)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_params_are_deepspeeds(name):
    arguments = set(inspect.signature(getattr(lr_schedules, name)).parameters)
    assert set(SCHEDULERS[name]) == arguments - {"optimizer", "last_batch_iteration"}


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("AdamW", {"betas": [0, 0.9], "eps": 1e-6, "torch_adam": True, "amsgrad": False, "bias_correction": True}),
        ("Adam", {"adam_w_mode": False}),
        ("SGD", {"momentum": 0.9, "dampening": 0, "nesterov": True}),
    ],
)
def test_torch_and_deepspeed_take_the_params(kind, params):
    optimizer = {"type": kind, "params": params | {"lr": 0.25}}
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2}}
    block = make(deepspeed={"optimizer": optimizer, "scheduler": scheduler}).deepspeed
    built = getattr(torch.optim, block["optimizer"]["type"])([torch.zeros(1)], **block["optimizer"]["params"])
    schedule = lr_schedules.WarmupDecayLR(built, **block["scheduler"]["params"])
    schedule.step(2)
    assert (type(built).__name__, built.param_groups[0]["lr"], built.defaults["weight_decay"]) == (kind, 0.25, 0)
