import json

import pytest

from ds_tp.config import ParallelismConfig, resolve_deepspeed
from ds_tp.config.deepspeed.batch import BATCH_KEYS
from ds_tp.config.deepspeed.precision import gradient_format
from tests.support.configs import make, refusal

TRAINER_FILE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_param": {"device": "none", "pin_memory": True},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
    "steps_per_print": 2000,
}


def test_defaults():
    assert make().resolved().deepspeed == dict.fromkeys(BATCH_KEYS, 1) | {
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 0},
        "bf16": {"enabled": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.0}},
    }


@pytest.mark.parametrize("cp", [1, 4])
@pytest.mark.parametrize(
    ("given", "filled"),
    [
        ((24, 3, 4), (24, 3, 4)),
        ((24, 3, None), (24, 3, 4)),
        ((24, None, 4), (24, 3, 4)),
        ((None, 3, 4), (24, 3, 4)),
        ((24, None, None), (24, 12, 1)),
        ((None, 3, None), (6, 3, 1)),
        ((None, None, 4), (8, 1, 4)),
    ],
)
def test_batch_is_micro_times_accumulation_times_dp(given, filled, cp):
    config = make(parallelism={"cp": cp}, deepspeed=dict(zip(BATCH_KEYS, given, strict=True))).resolved(2 * cp)
    assert (config.batch_size, config.micro_batch_size, config.accumulation_steps) == filled


@pytest.mark.parametrize(
    ("given", "dp"), [((8, 3, None), None), ((9, None, None), 2), ((16, 2, 2), 2), ((2, 2, 2), None)]
)
def test_a_batch_that_does_not_divide_is_refused_at_load(given, dp):
    error = refusal(make, parallelism={"dp": dp}, deepspeed=dict(zip(BATCH_KEYS, given, strict=True)))
    assert f"deepspeed.train_batch_size = {given[0]}: should be" in error


def test_an_open_dp_waits_for_the_world_size():
    config = make(deepspeed={"train_batch_size": 8})
    assert "a multiple of dp 3" in refusal(config.resolved, 3)
    assert "resolved()" in refusal(lambda: config.micro_batch_size)


@pytest.mark.parametrize(
    ("kind", "params", "name", "extra"),
    [
        ("adamw", {"torch_adam": True}, "AdamW", {}),
        ("Adam", {}, "AdamW", {}),
        ("ADAM", {"adam_w_mode": False}, "Adam", {"decoupled_weight_decay": False}),
        ("sgd", {"momentum": 0.9}, "SGD", {"momentum": 0.9}),
    ],
)
def test_optimizers_mean_what_they_do_in_deepspeed(kind, params, name, extra):
    block = resolve_deepspeed({"optimizer": {"type": kind, "params": params}}, ParallelismConfig(dp=2))
    assert block["optimizer"] == {"type": name, "params": {"lr": 1e-3, "weight_decay": 0.0} | extra}
    assert resolve_deepspeed(block, ParallelismConfig(dp=2)) == block


def test_a_file_for_transformers_trainer():
    error = refusal(make, deepspeed=TRAINER_FILE)
    assert error.startswith("deepspeed.optimizer.params.lr = 'auto'")

    block = json.loads(json.dumps(TRAINER_FILE))
    block["optimizer"]["params"]["lr"] = 3e-4
    config = make(train={"steps": 5, "warmup_steps": 2}, deepspeed=block).resolved(2)
    assert (config.zero_stage, config.bf16, config.batch_size) == (3, False, 2)
    assert config.deepspeed["scheduler"]["params"] == {
        "warmup_num_steps": 2,
        "total_num_steps": 5,
        "warmup_max_lr": 3e-4,
    }
    assert repr(config.deepspeed["zero_optimization"]["sub_group_size"]) == "1000000000"
    assert "auto" not in json.dumps(config.deepspeed)
    for part in ("bf16.enabled: off", "fp16.enabled: off", "total_num_steps: 5", "own log", "own checkpoints"):
        assert part in "\n".join(config.notices)
    assert config.updated({"train.steps": 9}).deepspeed["scheduler"]["params"]["total_num_steps"] == 9


def test_an_optimizer_without_lr_gets_a_notice():
    (notice,) = make(deepspeed={"optimizer": {"type": "SGD", "params": {"lr": None}}}).notices
    assert notice == "deepspeed.optimizer.params.lr is not given, so it is 0.001."


def test_settings_that_another_one_overrules_get_a_notice():
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5, "warmup_num_steps": 2}}
    zero = {"stage": 2, "stage3_max_reuse_distance": 0, "overlap_comm": True}
    first, second = make(deepspeed={"scheduler": scheduler, "zero_optimization": zero}).notices
    assert "replaces the optimizer's lr" in first
    assert second.endswith("stage 2 does not use zero_optimization.stage3_max_reuse_distance.")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, "stage = 2: DeepSpeed's pipeline (parallelism.pp = 2)"),
        ({"zero_optimization": {"stage": 3}}, "use stage 0 or 1"),
        ({"zero_optimization": {"stage": 4}}, "less than or equal to 3"),
        ({"zero_optimization": {"stage": 1, "overlap_comm": True}}, "would never reduce"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}}, "compiled CPU Adam"),
        ({"zero_optimization": {"offload_optimizer": {"pin_memory": True}}}, "device is missing"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"max_reuse_distance": 2, "stage3_max_reuse_distance": 1}}, "the same setting"),
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "ZeRO++"),
        ({"zero_optimization": {"stgae": "auto"}}, "did you mean stage?"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "choose one"),
        ({"fp16": {"enabeld": True}}, "did you mean enabled?"),
        ({"fp16": {"enabled": True}, "data_types": {"grad_accum_dtype": "bf16"}}, "or fp16 like the model"),
        ({"communication_data_type": "fp16"}, "no loss scale"),
        ({"gradient_allreduce_op": "sum"}, "how gradients are averaged"),
        ({"optimizer": {"type": "Muon"}}, "on each shard"),
        ({"bf16": True}, "should be a block"),
        ({"bf16": {"check_grad_overflow": False}}, "NaN gradient"),
        ({"pipeline": {"pipe_partitioned": True}}, "silently wrong in reduce_scatter mode"),
        ({"pipeline": {"activation_checkpoint_interval": 1}}, "parallelism.recompute_layer"),
        ({"activation_checkpointing": {"partition_activations": True}}, "parallelism.recompute_layer"),
        ({"tensor_parallel": {"autotp_size": 2}}, "parallelism section"),
        ({"sequence_parallel_size": 2}, "parallelism section"),
        ({"wandb": {"enabled": True}}, "top-level wandb section"),
        ({"compile": {"deepcompile": True}}, "DeepCompile"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "an fp32 model"),
        ({"gradient_clipping": float("nan")}, "finite"),
        ({"optimizer": {"type": "Lamb"}}, "per-tensor statistics"),
        ({"optimizer": {"params": {"amsgrad": True}}}, "not verified"),
        ({"optimizer": {"params": {"betas": [0.9, 1]}}}, "each item should be less than 1"),
        ({"optimizer": {"params": {"adam_w_mode": False}}}, "use type: Adam"),
        ({"optimizer": {"type": "SGD", "params": {"eps": 1}}}, "params.eps = 1: unknown key"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "needs a momentum"),
        ({"scheduler": {"type": "OneCycle"}}, "choose from WarmupLR"),
        ({"scheduler": {"params": {"warmup_num_steps": 2}}}, "scheduler.type is missing"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 0}}}, "greater than or equal to 1"),
        ({"scheduler": {"type": "WarmupLR", "params": {"cos_min_ratio": 1}}}, "unknown key"),
    ],
)
def test_refusals(block, message):
    error = refusal(make, parallelism={"pp": 2}, deepspeed=block)
    assert message in error
    assert refusal(resolve_deepspeed, block, ParallelismConfig(pp=2, dp=1)) == error


def test_what_is_switched_off_is_dropped():
    block = {
        "fp16": {"enabled": False, "loss_scale_window": 1000},
        "wandb": {"enabled": False, "project": "p"},
        "pipeline": {"pipe_partitioned": False},
        "activation_checkpointing": {"partition_activations": False},
        "zero_optimization": {"offload_optimizer": {"device": "none"}, "zero_hpz_partition_size": 1},
    }
    assert make(deepspeed=block) == make()


def test_other_spellings_mean_the_same():
    old = {
        "bfloat16": {"enabled": True},
        "zero_optimization": {"stage": 3, "cpu_offload": True, "max_reuse_distance": 0},
    }
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "stage3_max_reuse_distance": 0}
    assert make(deepspeed=old) == make(deepspeed={"bf16": {"enabled": True}, "zero_optimization": zero})


def test_an_offload_that_the_stage_lacks_gets_a_notice():
    (notice,) = make(deepspeed={"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}).notices
    assert notice.endswith("stage 2 does not use zero_optimization.offload_param.device.")


def test_an_offloaded_optimizer_without_zero_runs_as_stage_1():
    offload = {"offload_optimizer": {"device": "cpu"}}
    assert make(deepspeed={"zero_optimization": offload}).deepspeed["zero_optimization"] == {"stage": 1, **offload}


def test_fp16_without_zero_runs_as_stage_1():
    config = make(deepspeed={"fp16": {"enabled": True}, "zero_optimization": {"stage": 0, "overlap_comm": True}})
    assert config.deepspeed["zero_optimization"] == {"stage": 1}
    assert "stage 0 runs as a plain stage 1" in config.notices[0]


@pytest.mark.parametrize(
    ("named", "accumulation", "data_ranks", "expected"),
    [
        ({}, 2, 1, ("fp32", "fp32", 250_000_000)),
        ({}, 1, 2, ("bf16", "bf16", 500_000_000)),
        ({}, 1, 3, ("bf16", "fp32", 250_000_000)),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, 1, 1, ("fp32", "fp32", 250_000_000)),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, 8, 8, ("bf16", "bf16", 500_000_000)),
        ({"communication_data_type": "bf16"}, 8, 8, ("fp32", "bf16", 500_000_000)),
    ],
)
def test_gradients_are_summed_in_fp32_where_there_is_a_sum_to_round(named, accumulation, data_ranks, expected):
    settings = make(deepspeed={"bf16": {"enabled": True}, **named}).deepspeed
    assert gradient_format(settings, accumulation, data_ranks) == expected


def test_a_caller_with_its_own_optimizer(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{"train_batch_size": 8}')
    block = resolve_deepspeed(path, ParallelismConfig(dp=2, cp=2), needs_optimizer=False)
    assert "optimizer" not in block
    assert [block[key] for key in BATCH_KEYS] == [8, 4, 1]
    schedule = {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto"}}}
    error = refusal(resolve_deepspeed, schedule, ParallelismConfig(), needs_optimizer=False)
    assert "total_num_steps is missing" in error and "warmup_max_lr = 'auto'" in error
