"""Seeded draws of a trainer, its arguments, its collator, its model and a layout, against the stock trainer."""

import random

import pytest

from tests.support import mixin_scripts as scripts
from tests.support.image_scripts import image_script, save_image_model
from tests.support.images import NAMED
from tests.support.mixin_runs import SIGNS, Script, assert_exact, dp_of, save_model, zero
from tests.support.trl_scripts import script_for

QUICK, ALL = 3, 200
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, "intermediate_size": 48}
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3": {"model_type": "qwen3"},
    "gemma2": {"model_type": "gemma2", "final_logit_softcapping": 2.0, "sliding_window": 5},
    "gpt2": {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, **EXPERTS},
    "balanced mixtral": {"model_type": "mixtral", "num_local_experts": 4, "output_router_logits": True, **EXPERTS},
}
LAYOUTS = [
    {},
    {"tp": 2},
    {"tp": 2, "tp_mode": "reduce_scatter"},
    {"tp": 4},
    {"cp": 2},
    {"cp": 2, "cp_mode": "ulysses"},
    {"cp": 4},
    {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"},
]
# The first value of each is the likeliest.
ARGUMENTS = {
    "gradient_accumulation_steps": [2, 1, 3],
    "average_tokens_across_devices": [True, False],
    "max_grad_norm": [0.5, 0],
    "optim": ["adamw_torch", "sgd"],
    "warmup_steps": [0, 1],
    "activation_checkpointing": [False, True],
    "dataloader_drop_last": [False, True],
    "logging_steps": [1, 2],
    "eval_on_start": [False, True],
    "include_num_input_tokens_seen": ["no", "all"],
    "train_sampling_strategy": ["random", "sequential"],
}
OF_TRAINER = {
    "Trainer": {"train_sampling_strategy": ["random", "sequential", "group_by_length"]},
    "SFTTrainer": {"loss_type": ["nll", "dft"], "completion_only_loss": [None, False], "pad_to_multiple_of": [None, 8]},
    "DPOTrainer": {
        "loss_type": [["sigmoid"], ["ipo", "sft"], ["aot"]],
        "precompute_ref_log_probs": [False, True],
        "use_weighting": [False, True],
    },
}
POLICY = {
    "beta": [0.3, 0.0],
    "num_iterations": [1, 2],
    "steps_per_generation": [None, 1, 2],
    "mask_truncated_completions": [False, True],
    "temperature": [0.7, 1.0],
}
OF_POST_TRAINER = {
    "GRPO": POLICY
    | {
        "loss_type": ["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo"],
        "scale_rewards": ["group", "batch", "none"],
        "entropy_coef": [0.0, 0.3],
    },
    # A step of whole groups would have a loss of 0, but for rounding.
    "RLOO": POLICY | {"normalize_advantages": [False, True], "steps_per_generation": [4]},
    "KTO": {"loss_type": ["kto", "apo_zero_unpaired"], "precompute_ref_log_probs": [False, True]},
    "Distillation": {"beta": [1.0, 0.0, 0.5], "temperature": [0.7, 1.0]},
}
PACKING = [{}, {"padding_free": True, "max_length": None}, {"packing": True, "max_length": 24}]
EXTRAS = [
    None,
    scripts.ends_hidden_by_the_mask,
    scripts.answers_only,
    scripts.with_no_mask,
    scripts.packed,
    scripts.packed_with_every_label,
    scripts.frozen_embedding,
    scripts.streaming,
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp("model"), **fields) for name, fields in MODELS.items()}


def drawn(seed, saved):
    draw = random.Random(seed)

    def likely(values):
        return draw.choice([values[0], *values])

    kind, model, layout = likely(list(OF_TRAINER)), likely(list(MODELS)), draw.choice(LAYOUTS)
    if "mixtral" in model:
        layout = layout | {"ep": draw.choice([1, 2, 4])}
    arguments = {name: likely(values) for name, values in (ARGUMENTS | OF_TRAINER[kind]).items()}
    if arguments["optim"] == "sgd":
        arguments["learning_rate"] = 0.3  # or an update would be lost in the rounding of its weight
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        arguments[name] = dp_of(layout) * draw.randint(1, 4 // dp_of(layout))
    if (stage := draw.choice([None, 0, 1, 2, 3])) is not None:
        arguments |= zero(stage)
    options = {"rows": (draw.randint(8, 14), draw.randint(8, 11))}
    if kind == "Trainer":
        options |= {"extras": draw.choice(EXTRAS), "methods": likely([None, *scripts.LOSSES.values()])}
        if options["extras"] is scripts.streaming:
            arguments["train_sampling_strategy"] = "random"
    elif kind == "SFTTrainer":
        arguments |= likely(PACKING)
    else:
        options["extras"] = scripts.other_reference
        arguments["use_weighting"] &= arguments["loss_type"] != ["aot"]  # TRL refuses the two together
    if kind != "Trainer" and model != "gpt2" and options.get("extras") is None and draw.random() < 0.3:
        options["lora"] = {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj"]}
    return Script(saved[model], kind, arguments, **options), layout


@pytest.mark.parametrize("seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.slow) for n in range(QUICK, ALL))])
def test_a_random_script_equals_the_stock_trainer(saved, tmp_path, seed):
    script, layout = drawn(seed, saved)
    print(script, layout)
    assert_exact(script, tmp_path, layout)


def drawn_for_post_training(seed, saved):
    draw = random.Random(seed)
    # TRL scores a left-padded prompt at shifted positions, which changes GPT-2's result.
    models = [name for name in MODELS if name != "gpt2"]
    kind, model, layout = list(OF_POST_TRAINER)[seed % 4], draw.choice(models), draw.choice(LAYOUTS)
    if "mixtral" in model:
        layout = layout | {"ep": draw.choice([1, 2, 4])}
    shared = {name: ARGUMENTS[name] for name in ("gradient_accumulation_steps", "activation_checkpointing")}
    arguments = {name: draw.choice(values) for name, values in (shared | OF_POST_TRAINER[kind]).items()}
    if (stage := draw.choice([None, 0, 1, 2, 3])) is not None:
        arguments |= zero(stage)
    options = {"extras": scripts.other_reference, "by_name": False} if kind == "KTO" else {}
    if kind != "KTO" and draw.random() < 0.3:
        options["lora"] = {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False}
    teachers = tuple(saved[name] / "reference" for name in draw.sample(models, draw.randint(1, 2)))
    return script_for(kind, saved[model], arguments, teachers, **options), layout


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ALL // 5))
def test_a_random_post_training_script_equals_the_stock_trainer(saved, tmp_path, seed):
    script, layout = drawn_for_post_training(seed, saved)
    print(script, layout)
    assert_exact(script, tmp_path, layout)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ALL // 10))
def test_a_random_script_with_images_equals_the_stock_trainer(tmp_path, seed):
    draw, model = random.Random(seed), NAMED[seed % len(NAMED)]
    kind, layout = draw.choice(["Trainer", "SFT", "DPO", "KTO"]), draw.choice(LAYOUTS)
    names = ("gradient_accumulation_steps", "max_grad_norm", "activation_checkpointing", "eval_on_start")
    arguments = {name: draw.choice(ARGUMENTS[name]) for name in names} | zero(draw.randrange(4))
    arguments["per_device_train_batch_size"] = max(2, dp_of(layout))
    counts = tuple(draw.choice([0, 0, 1, 1, 2, 3]) if row else 1 for row in range(12))
    lora = draw.choice([None, None, {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}])
    options = {"lora": lora} if kind == "SFT" else {"freezes_tower": draw.random() < 0.3}
    script = image_script(save_image_model(tmp_path / model, model), model, kind, arguments, counts=counts, **options)
    print(script, layout)
    assert_exact(script, tmp_path, layout, ignoring=SIGNS)
