"""peft models under the mixin, against the stock trainers in one process."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import ds_tp
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    PARALLEL,
    RANKS,
    SIGNS,
    TP_CP,
    TP_DP,
    Script,
    assert_exact,
    build,
    resumed,
    run,
    save_model,
    weights_in,
    zero,
)
from tests.support.parity import swept
from tests.support.tiny import describe

LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("kind", "wraps_model", "layout", "stage"),
    [
        swept("DPOTrainer", True, TP_CP, 3),
        swept("DPOTrainer", False, TP_DP, 1),
        swept("SFTTrainer", False, CP_DP, 3),
        swept("SFTTrainer", True, TP_CP, 2),
        swept("Trainer", True, {"tp": 4}, 0),
    ],
    ids=describe,
)
def test_an_adapter_trains_and_is_saved_as_by_the_stock_trainer(llama, tmp_path, kind, wraps_model, layout, stage):
    """DPO's reference is the base model, with the adapter off."""
    script = Script(llama, kind, {"eval_strategy": "steps", "eval_steps": 2}, lora=LORA, wraps_model=wraps_model)
    parallel = assert_exact(script.changed(**zero(stage)), tmp_path, layout, ignoring=SIGNS)
    ours, theirs = (
        json.loads((each.folder / "adapter_config.json").read_text()) for each in (parallel, run(script, tmp_path))
    )
    assert sorted(ours.pop("target_modules")) == sorted(theirs.pop("target_modules"))
    assert ours == theirs


@pytest.mark.slow
def test_modules_to_save_and_a_resume_in_another_layout(llama, tmp_path):
    script = Script(llama, "Trainer", lora=LORA | {"modules_to_save": ["lm_head", "norm"]}, wraps_model=True)
    first = assert_exact(script.changed(**EVERY_STEP), tmp_path, TP_CP, stock=script)
    assert_exact(resumed(script.changed(**zero(3)), first, 1), tmp_path, TP_DP, ignoring=("train_loss",), stock=script)


@pytest.mark.slow
def test_adapters_of_experts(mixtral, tmp_path):
    lora = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    assert_exact(Script(mixtral, "SFTTrainer", sizes, lora=lora), tmp_path, TP_CP | {"ep": 2})


def _grown(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(110, mean_resizing=False)
    return {}


@pytest.mark.slow
def test_an_embedding_that_was_resized_is_saved_with_the_adapter(llama, tmp_path):
    parallel = assert_exact(Script(llama, "SFTTrainer", lora=LORA, extras=_grown), tmp_path, TP_CP)
    assert len(weights_in(parallel.folder)["base_model.model.model.embed_tokens.weight"]) == 110


def _wrapped(folder, options, _):
    """peft needs a GPU to take rows from a model that ZeRO-3 has partitioned, so this loads an ordinary one."""
    import peft

    unset_hf_deepspeed_config()
    torch.manual_seed(0)
    return {"model": peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(**options))}


def _trained(model):
    """As an adapter is after SFT."""
    generator = torch.Generator().manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.detach().add_(0.02 * torch.randn(parameter.shape, generator=generator))
    return {}


SAVED = {"modules_to_save": ["lm_head", "norm", "layers.0.mlp"], "target_modules": ["q_proj", "o_proj"]}
TIED = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
TOKENS = {"trainable_token_indices": [90, 7, 1, 64]}  # on both of two tp ranks
AS_TRL_ADDS_TOKENS = {"trainable_token_indices": {"embed_tokens": [90, 91]}, "modules_to_save": ["lm_head"]}
ALL_REDUCE = TP_DP | {"tp_mode": "all_reduce"}
REDUCE_SCATTER = TP_DP | {"tp_mode": "reduce_scatter"}


@pytest.mark.parametrize(
    ("options", "is_trained", "layout", "stage"),
    [
        (SAVED, True, REDUCE_SCATTER, 3),
        swept(SAVED, False, REDUCE_SCATTER, 1),
        swept({}, True, ALL_REDUCE, 0),
        swept(TIED, False, TP_CP, 3),
        swept(TIED, True, ALL_REDUCE, 2),
    ],
    ids=["trained", "modules_to_save", "trained factors", "tied", "trained and tied"],
)
def test_dpo_s_reference_is_the_model_as_it_was_given(llama, tmp_path, options, is_trained, layout, stage):
    extras = _trained if is_trained else None
    script = Script(llama, "DPOTrainer", lora=LORA | options, wraps_model=is_trained, extras=extras)
    parallel = assert_exact(script.changed(**zero(stage)), tmp_path, layout, ignoring=SIGNS)
    if is_trained:
        expected = weights_in(run(script, tmp_path).folder / "ref")
        torch.testing.assert_close(weights_in(parallel.folder / "ref"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_dpo_resumes_with_the_checkpoint_s_reference(llama, tmp_path):
    script = Script(llama, "DPOTrainer", lora=LORA | SAVED, wraps_model=True, extras=_trained).changed(**EVERY_STEP)
    whole = run(script, tmp_path, TP_DP)
    second = run(resumed(replace(script, extras=None), whole, 1), tmp_path, TP_DP)
    assert second.column("loss") == pytest.approx(whole.column("loss"), rel=1e-6)
    torch.testing.assert_close(weights_in(second.folder / "ref"), weights_in(whole.folder / "ref"), rtol=0, atol=0)


@pytest.mark.slow
def test_dpo_goes_on_with_a_trained_adapter_of_experts(mixtral, tmp_path):
    lora = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    script = Script(mixtral, "DPOTrainer", {"router_aux_loss_coef": 0.0}, lora=lora, wraps_model=True, extras=_trained)
    assert_exact(script, tmp_path, TP_CP | {"ep": 2}, ignoring=SIGNS)


@pytest.mark.parametrize(
    ("kind", "options", "layout", "stage"),
    [
        ("SFTTrainer", AS_TRL_ADDS_TOKENS, REDUCE_SCATTER, 3),
        swept("Trainer", TOKENS, ALL_REDUCE, 1),
        swept("Trainer", {"trainable_token_indices": {"lm_head": [5, 80]}}, TP_CP, 0),
        swept("SFTTrainer", TIED, REDUCE_SCATTER, 2),
    ],
    ids=["as TRL adds tokens", "tokens", "tokens of the head", "tied"],
)
def test_rows_of_the_embedding_and_tied_copies_train(llama, tmp_path, kind, options, layout, stage):
    # TRL cannot run a head that is tied to trained rows.
    model = save_model(tmp_path / "untied", tie_word_embeddings=False) if options is AS_TRL_ADDS_TOKENS else llama
    script = Script(model, kind, lora=LORA, wraps_model=True, extras=partial(_wrapped, model, LORA | options))
    assert_exact(script.changed(**zero(stage)), tmp_path, layout)


def _refuse_dora(model, output):
    with pytest.raises(ds_tp.UserError, match="use_dora=True"):
        build(Script(model, "SFTTrainer", lora=LORA | {"use_dora": True}), output, TP_CP).train()


def test_another_kind_of_adapter_is_refused(llama, tmp_path):
    PARALLEL.run(RANKS, _refuse_dora, llama, tmp_path)
