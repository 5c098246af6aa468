"""Adapters as people publish them load as in peft, and exported ones take effect in whatever loads their base."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import ds_tp
from ds_tp.checkpoint.rotation import candidates
from ds_tp.generation.source import open_source
from ds_tp.hf.config import build_model, read_hf_config
from ds_tp.models.lora.peft_model import describe
from ds_tp.models.lora.sources import MergedWeights
from ds_tp.sharding.source import read_full
from tests.support.exports import exported, read_json, tune
from tests.support.tiny import tiny_model
from tests.support.zoo import zoo_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(3, 15).view(1, -1)
ROW = {"input_ids": IDS[0].tolist()}
STILL = {"deepspeed.optimizer.params.lr": 0.0}


def _publish(folder, base, embeddings=False, **options):
    """The logits of an adapter that peft saves in `folder`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "task_type": "CAUSAL_LM", "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(base, config).eval()
    for name, parameter in adapted.named_parameters():
        parameter.detach().mul_(0.1 if "lora_B" in name else 1.5 if "modules_to_save" in name or "delta" in name else 1)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    return adapted(IDS).logits


def _edit_config(folder, fields):
    file = folder / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(read_json(file) | fields))


def _opened_logits(folder, adapter="adapter"):
    """Of the weights that a run would start from, merged."""
    settings = ds_tp.ModelConfig(name_or_path=folder / "model", adapter=folder / adapter)
    adapted, weights = ds_tp.open_model(settings)
    lora, hf_config = describe(adapted), read_hf_config(settings)
    hf_config.tie_word_embeddings &= not lora.unties
    model = build_model(hf_config).eval()
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(read_full(MergedWeights(weights, lora), name, tuple(parameter.shape)))
    return model(IDS).logits


def _assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"task_type": "SEQ_2_SEQ_LM"},
        {"init_lora_weights": "eva", "eva_config": {"rho": 1.0}},
        {"init_lora_weights": "orthogonal"},
        {"ensure_weight_tying": True},
    ],
    ids=lambda fields: str(next(iter(fields.items()))),
)
def test_options_with_no_bearing_on_a_stored_adapter_are_taken(tmp_path, fields):
    (base := tiny_model()).save_pretrained(tmp_path / "model")
    expected = _publish(tmp_path, base)
    _edit_config(tmp_path, fields)
    _assert_same(_opened_logits(tmp_path), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [7, 4, 90]},
        {"trainable_token_indices": {"lm_head": [7, 4]}},
    ],
    ids=str,
)
def test_an_adapter_that_trains_a_tied_embedding_loads_trains_and_is_exported(tmp_path, options):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    expected = _publish(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / "model"), **options)
    _assert_same(_opened_logits(tmp_path), expected)
    run = tune(tmp_path, {"name_or_path": tmp_path / "model", "adapter": tmp_path / "adapter"}, 1, ROW)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(exported(run, tmp_path / "out"))
    merged = AutoModelForCausalLM.from_pretrained(exported(run, tmp_path / "merged", "--merge"))
    _assert_same(loaded(IDS).logits, merged(IDS).logits)
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "out"))
    assert before.keys() == after.keys() and not any(torch.equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("saved", [None, ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_stored_embeddings_replace_the_base_model_s(tmp_path, tied, saved):
    (base := tiny_model(tie_word_embeddings=tied)).save_pretrained(tmp_path / "model")
    base.get_input_embeddings().weight.detach().mul_(2)
    expected = _publish(tmp_path, base, embeddings=True, modules_to_save=saved)
    _assert_same(_opened_logits(tmp_path), expected)


def test_stored_embeddings_stay_frozen_through_a_resume_and_are_exported(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    table = base.get_input_embeddings().weight.detach().mul_(2)
    _publish(tmp_path, base, embeddings=True)
    for steps in (1, 2):
        run = tune(tmp_path, {"name_or_path": tmp_path / "model", "adapter": tmp_path / "adapter"}, steps, ROW)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(exported(run, tmp_path / "out"))
    merged = AutoModelForCausalLM.from_pretrained(exported(run, tmp_path / "merged", "--merge"))
    _assert_same(loaded(IDS).logits, merged(IDS).logits)
    assert torch.equal(merged.model.embed_tokens.weight, table) and torch.equal(merged.lm_head.weight, table)
    assert read_json(tmp_path / "out" / "adapter_config.json")["modules_to_save"] is None


def test_generate_reads_the_buffers_that_an_adapter_was_trained_with(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    (base := tiny_model(model_type="glm4_moe", **experts)).save_pretrained(tmp_path / "model")
    run = tune(tmp_path, {"name_or_path": tmp_path / "model", "lora": {"target_modules": ["q_proj"]}}, 1, ROW)
    trained_with = base.get_buffer(name := "model.layers.0.mlp.gate.e_score_correction_bias").clone()
    base.get_buffer(name).add_(1)
    base.save_pretrained(tmp_path / "model")
    assert torch.equal(read_full(open_source(str(candidates(run)[-1]), []).weights, name, (4,)), trained_with)


def test_an_adapter_from_trl_s_chat_template_path_trains_on_and_is_exported(tmp_path):
    """It stores the resized embedding, trains the added rows of that, and trains the head."""
    tiny_model(tie_word_embeddings=False).save_pretrained(tmp_path / "model")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    table = base.get_input_embeddings().weight.detach().mul_(2)
    options = {"trainable_token_indices": {"embed_tokens": [4, 5]}, "modules_to_save": ["lm_head"]}
    expected = _publish(tmp_path, base, embeddings=True, **options)
    _assert_same(_opened_logits(tmp_path), expected)
    run = tune(tmp_path, {"name_or_path": tmp_path / "model", "adapter": tmp_path / "adapter"}, 1, ROW)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(exported(run, tmp_path / "out"))
    merged = AutoModelForCausalLM.from_pretrained(exported(run, tmp_path / "merged", "--merge"))
    _assert_same(loaded(IDS).logits, merged(IDS).logits)
    assert (merged.model.embed_tokens.weight != table).any(1).nonzero().flatten().tolist() == [4, 5]


@pytest.mark.parametrize(
    ("fields", "targets"),
    [
        (
            {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 8},
            ["gate_proj", "up_proj", "down_proj"],
        ),
        ({"model_type": "mixtral", "num_local_experts": 3}, ["w1", "w2", "w3", "gate"]),
    ],
    ids=["qwen3_moe", "mixtral"],
)
def test_an_adapter_with_factors_for_each_expert_equals_its_merged_weights(tmp_path, fields, targets):
    base, factors, targets = tiny_model(**fields, num_experts_per_tok=2), {}, [*targets, "q_proj"]
    base.save_pretrained(tmp_path / "model")
    weights = load_file(tmp_path / "model" / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in weights if name.split(".")[-2] in targets]:
        outputs, inputs = weights[f"{name}.weight"].shape
        A, B = 0.1 * torch.randn(2, inputs), 0.1 * torch.randn(outputs, 2)
        factors |= {f"base_model.model.{name}.lora_A.weight": A, f"base_model.model.{name}.lora_B.weight": B}
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + 4 * B @ A
    base.config.save_pretrained(tmp_path / "merged")
    save_file(weights, tmp_path / "merged" / "model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=8, target_modules=targets).save_pretrained(tmp_path / "adapter")
    save_file(factors, tmp_path / "adapter" / "adapter_model.safetensors")
    _assert_same(_opened_logits(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits)


def test_an_adapter_for_another_model_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    _publish(tmp_path, tiny_model(num_hidden_layers=3))
    with pytest.raises(ds_tp.UserError, match=r"holds base_model\.model\.model\.layers\.2.*was made for"):
        _opened_logits(tmp_path)


TEXT_OPTIONS = {
    "qwen3_5": {
        "target_modules": r"model\.layers\.\d+\.mlp\.(up|down)_proj",
        "rank_pattern": {"^model.layers.0.mlp.up_proj": 3},
        "modules_to_save": ["model.norm", "lm_head"],
    },
    "qwen3_5_moe": {"target_modules": ["o_proj", "out_proj"], "target_parameters": ["experts.down_proj"]},
    "llama4": {"target_modules": ["q_proj"], "use_rslora": True},  # its tower has that name too
}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "model_type", ["qwen3_5", pytest.param("qwen3_5_moe", marks=slow), pytest.param("llama4", marks=slow)]
)
def test_an_adapter_for_the_text_model_trains_and_its_export_loads_in_both_classes(tmp_path, model_type):
    zoo_model(model_type).save_pretrained(source := tmp_path / "model")
    expected = _publish(tmp_path, AutoModelForCausalLM.from_pretrained(source), **TEXT_OPTIONS[model_type])
    run = tune(tmp_path, {"name_or_path": source, "adapter": tmp_path / "adapter"}, row=ROW, **STILL)
    out = exported(run, tmp_path / "out")
    for loader in (AutoModelForCausalLM, AutoModelForImageTextToText):
        base = loader.from_pretrained(source)
        assert (base(IDS).logits - expected).abs().max() > 1e-2
        _assert_same(peft.PeftModel.from_pretrained(base, out)(IDS).logits, expected)
    _assert_same(_opened_logits(tmp_path, "out"), expected)
    assert not (out / "base_config").exists()


def test_an_adapter_brings_the_config_that_its_run_gave_the_base_model(tmp_path, capsys):
    tiny_model().save_pretrained(source := tmp_path / "model")
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 100.0}}
    run = tune(tmp_path, {"name_or_path": source, "lora": {}, "overrides": overrides}, row=ROW)
    out = exported(run, tmp_path / "out")
    assert f"The run changed rope_parameters of {source}" in capsys.readouterr().out
    base = AutoModelForCausalLM.from_pretrained(source, config=AutoConfig.from_pretrained(out / "base_config"))
    merged = AutoModelForCausalLM.from_pretrained(exported(run, tmp_path / "merged", "--merge"))
    _assert_same(peft.PeftModel.from_pretrained(base, out)(IDS).logits, merged(IDS).logits)
