"""LoRA, frozen weights and added tokens from a config: training, resuming, exporting and the other commands."""

import json
import shutil
import sys
import warnings
from contextlib import chdir

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint.rotation import candidates
from ds_tp.cli import main
from ds_tp.generation.source import open_source
from ds_tp.planner.model import TracedModel
from ds_tp.sharding.source import read_full
from ds_tp.training.preflight import preflight
from tests.support.experts import MOE
from tests.support.ranks import SHARED
from tests.support.stock import SGD_WITH_MOMENTUM as SGD
from tests.support.stock import assert_same_steps, train_by_document
from tests.support.tiny import (
    SHAPE,
    make_workspace,
    relative_error,
    reuse_groups,
    run_config,
    stored,
    train,
    train_on_ranks,
)

ENDS = ["embed_tokens", "lm_head"]
IDS = torch.arange(12).view(1, -1)
RECIPES = {
    "dense": ({"tie_word_embeddings": True}, {"modules_to_save": ENDS}, {"tp": 2}, {"pp": 2}),
    "experts": (MOE | {"model_type": "qwen3_moe"}, {}, {"dp": 2, "ep": 2}, {"tp": 2}),
}


def _base(workspace):
    return AutoModelForCausalLM.from_pretrained(workspace / "model", experts_implementation="eager")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("recipe", RECIPES)
def test_peft_s_adapter_trains_on_resumes_in_another_layout_and_goes_back_to_peft(tmp_path, recipe):
    fields, options, first, second = RECIPES[recipe]
    workspace, run = make_workspace(tmp_path, **fields), tmp_path / "run"
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    reference = peft.get_peft_model(_base(workspace), config)
    for name, parameter in reference.named_parameters():
        parameter.detach().mul_(0.05 if "lora_B" in name else 1.1 if "modules_to_save" in name else 1)
    reference.save_pretrained(tmp_path / "start")
    changes = SGD | {"model.adapter": tmp_path / "start"}
    train_on_ranks(run_config(workspace, run, first, 2, steps=2, **changes))
    rows = train_on_ranks(run_config(workspace, run, second, 1, steps=3, **changes))
    assert_same_steps(rows, train_by_document(reference, workspace, 3))
    assert all("_lora." in name or any(end in name for end in ENDS) for name in stored(run))

    assert main(["export", str(run), str(tmp_path / "adapter"), "--dtype", "float32"]) == 0
    reference.save_pretrained(tmp_path / "expected")
    start, ours, expected = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("start", "adapter", "expected")
    )
    assert ours.keys() == expected.keys()
    for key in expected:
        assert relative_error(ours[key] - start[key], expected[key] - start[key]) < 1e-4, key
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|Unexpected).*")
        loaded = peft.PeftModel.from_pretrained(_base(workspace), tmp_path / "adapter")
    assert loaded.active_peft_config.base_model_name_or_path == str(workspace / "model")
    assert main(["export", str(run), str(tmp_path / "merged" / "model"), "--merge", "--dtype", "float32"]) == 0
    merged = _base(tmp_path / "merged")
    for model in (loaded, merged):
        assert_close(model(IDS).logits, reference.eval()(IDS).logits, rtol=0, atol=1e-4)
    source = open_source(str(candidates(run)[-1]), [])  # what `generate` reads
    assert source.hf_config.tie_word_embeddings is False
    for name, parameter in merged.named_parameters():
        assert_close(read_full(source.weights, name, tuple(parameter.shape)), parameter.detach())


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("lora"))
    changes = SGD | {"model.lora": {"r": 4, "use_rslora": True}, "train.save_every": 1}
    config = run_config(workspace, workspace / "run", {"tp": 2}, steps=2, **changes)
    return workspace, config, train_on_ranks(config)


def test_a_fresh_adapter_starts_as_peft_s_does(fresh, tmp_path):
    workspace, _, rows = fresh
    assert main(["export", str(candidates(workspace / "run")[0]), str(tmp_path / "adapter")]) == 0
    reference = peft.PeftModel.from_pretrained(_base(workspace), tmp_path / "adapter", is_trainable=True)
    scaled = []
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:  # While it is zero, A has no gradient, so A is still as it started.
            parameter.detach().zero_()
        elif "lora_A" in name:
            scaled.append(parameter.detach().flatten() * parameter.shape[1] ** 0.5)
    values = torch.cat(scaled)
    assert values.abs().max() <= 1 and values.var().item() == pytest.approx(1 / 3, rel=0.1)
    assert_same_steps(rows, train_by_document(reference, workspace, 2))


def test_a_changed_base_is_refused_and_a_moved_one_is_not(fresh, tmp_path, capsys):
    workspace, config, _ = fresh
    run, base = (shutil.copytree(workspace / name, tmp_path / name) for name in ("run", "model"))
    config = config.updated({"train.output_dir": run, "model.name_or_path": base, "train.steps": 3})
    assert len(train_on_ranks(config.updated({"deepspeed.bf16.enabled": True}))) == 3
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 0.01
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(Exception, match="the base model's weights differ"):
        train_on_ranks(config.updated({"train.steps": 4}))
    assert main(["export", str(run), str(tmp_path / "out"), "--merge"]) == 2
    assert main(["generate", str(run), "--prompt", "a", "--tokenizer", "bytes"]) == 2
    assert capsys.readouterr().err.count("the base model's weights differ") == 2
    assert main(["export", str(run), str(tmp_path / "out"), "--merge", "--model", str(workspace / "model")]) == 0


def _train_in(folder, config):
    reuse_groups()
    with chdir(folder):
        train(config)


def test_a_base_with_a_relative_path_and_another_tokenizer_is_found_from_any_folder(fresh, tmp_path):
    workspace = fresh[0]
    model = {"name_or_path": "model", "tokenizer": "bytes", "lora": {}}
    SHARED.run(1, _train_in, workspace, run_config(workspace, tmp_path / "run", steps=1, model=model))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter")]) == 0
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(workspace / "model")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.lora.r": 8}, "model.lora was"),
        ({"model.lora": None}, "holds a LoRA adapter"),
        ({"model.lora.use_dora": True}, "model.lora.use_dora = true: unknown key"),
        ({"model.lora.lora_dropout": 1}, "model.lora.lora_dropout"),
        ({"model.adapter": "x"}, "remove model.lora"),
        ({"model.lora": None, "model.adapter": "nowhere"}, "adapter_config.json cannot be read"),
        ({"model.lora.target_modules": ["q_proj", "kproj"]}, "no module 'kproj'"),
        ({"model.lora.target_modules": "("}, "peft cannot adapt"),
        ({"model.lora.modules_to_save": ["head"]}, "no module 'head'"),
        ({"model.freeze": ["layers.7"]}, "'layers.7' matches no parameter"),
        ({"model.freeze": ["*"]}, "nothing to train"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(fresh, changes, message):
    with pytest.raises(ds_tp.UserError, match=message):
        preflight(fresh[1].updated(changes).resolved())


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_must_hold_both_ends_only_if_they_grow(tmp_path, tied):
    config = run_config(make_workspace(tmp_path, tie_word_embeddings=tied), tmp_path / "run").resolved()
    for saved in ([], ENDS[:1], ENDS[1:]):
        with pytest.raises(ds_tp.UserError, match=r"would not hold.*modules_to_save"):
            preflight(config.updated({"model.overrides.vocab_size": 120, "model.lora.modules_to_save": saved}))
    preflight(config.updated({"model.overrides.vocab_size": 120, "model.lora.modules_to_save": ENDS}))
    preflight(config.updated({"model.overrides.vocab_size": SHAPE["vocab_size"], "model.lora": {}}))
    preflight(config.updated({"model": {"overrides": SHAPE, "lora": {}}}))


def test_without_peft_the_error_says_how_to_install_it(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ds_tp.UserError, match=r"pip install '\.\[lora\]'"):
        preflight(fresh[1].resolved())


def test_the_planner_counts_only_the_adapters_as_trained(fresh):
    (layer,) = TracedModel(fresh[1]).trace(1, ds_tp.TensorParallelLinearMode.ALL_REDUCE).layers
    assert 2 * sum(layer.tensors) == sum(tensor.numel() for tensor in stored(fresh[0] / "run").values())
    assert sum(weight.elements for weight in layer.weights if not weight.is_trained) > sum(layer.tensors)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_and_frozen_layers_train_as_in_transformers(tmp_path, tied):
    workspace = make_workspace(tmp_path, tie_word_embeddings=tied, vocab_size=120)
    small = _base(workspace)
    small.resize_token_embeddings(50)
    small.save_pretrained(workspace / "model")
    changes = SGD | {"model.overrides.vocab_size": 120, "model.freeze": ["layers.0", "*norm"]}
    config = run_config(workspace, tmp_path / "run", {"tp": 2}, 1, steps=2, **changes)
    preflight(config.resolved())
    rows, reference = train_on_ranks(config), _base(workspace)
    reference.resize_token_embeddings(120, mean_resizing=False)
    for end in (reference.get_input_embeddings(), reference.get_output_embeddings()):
        end.weight.detach()[50:] = end.weight[:50].mean(0)
    for name, parameter in reference.named_parameters():
        parameter.requires_grad = "layers.0." not in name and "norm" not in name
    assert_same_steps(rows, train_by_document(reference, workspace, 2))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out" / "model"), "--dtype", "float32"]) == 0
    assert_close(_base(tmp_path / "out").state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 2


@pytest.mark.slow
def test_verify_plan_and_generate_take_a_lora_run(fresh, tmp_path, capfd):
    lora = {"lora_dropout": 0.1, "modules_to_save": ENDS}
    config = fresh[1].updated({"model.lora": lora, "model.overrides.vocab_size": 260, "model.tokenizer": "bytes"})
    config = config.updated({"train.output_dir": tmp_path / "run"})
    (file := tmp_path / "run.json").write_text(json.dumps(config.to_dict()))
    assert main(["verify", str(file)]) == 0
    assert main(["plan", str(file), "--gpus", "2", "--out", str(tmp_path / "plan.yaml")]) == 0
    assert main(["train", str(file)]) == 0
    assert "train (LoRA)" in capfd.readouterr().out
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge", "--dtype", "float32"]) == 0
    capfd.readouterr()
    texts = []
    for model in ("run", "merged"):
        flags = ["--prompt", "ab", "--tokenizer", "bytes", "--max-new-tokens", "6", "--json", "--tp", "2"]
        assert main(["generate", str(tmp_path / model), *flags, "--dtype", "float32"]) == 0
        texts.append(capfd.readouterr().out)
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_verify_shrinks_a_model_whose_adapter_is_for_the_large_one(tmp_path):
    workspace = make_workspace(tmp_path, num_hidden_layers=4)
    peft.get_peft_model(_base(workspace), peft.LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "a")
    config = run_config(workspace, tmp_path / "run", **{"model.adapter": tmp_path / "a"})
    (file := tmp_path / "run.json").write_text(json.dumps(config.to_dict()))
    assert main(["verify", str(file), "--max-parameters", "100", "--steps", "1"]) == 0
