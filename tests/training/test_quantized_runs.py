"""Runs from quantised checkpoints: training, resuming, exporting and the other commands."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.cli import main
from ds_tp.training.preflight import preflight
from tests.support.experts import MOE
from tests.support.parity import swept
from tests.support.quantized import GPT_OSS, as_it_ships, in_nf4, to_fp8, to_mxfp4, to_nf4
from tests.support.stock import SGD_WITH_MOMENTUM as SGD
from tests.support.stock import assert_same_steps, train_by_document
from tests.support.tiny import make_workspace, run_config, train_on_ranks

IDS = torch.arange(12).view(1, -1)
SOURCES = {
    "quantize": ({"hidden_size": 64, "intermediate_size": 192}, lambda folder: None),
    "nf4": ({}, lambda folder: to_nf4(folder, bnb_4bit_use_double_quant=True)),
    "fp8": (MOE | {"model_type": "qwen3_moe", "moe_intermediate_size": 12}, to_fp8),
    "mxfp4": (GPT_OSS, to_mxfp4),
}


def _workspace(folder, source):
    fields, quantize = SOURCES[source]
    quantize(make_workspace(folder, **fields) / "model")
    return folder


def _base(workspace, source):
    return (in_nf4 if source == "quantize" else as_it_ships)(workspace / "model")


def _exported(run, target, *options):
    assert main(["export", str(run), str(target), *options]) == 0
    assert "quantization_config" not in json.loads((target / "config.json").read_text())
    return AutoModelForCausalLM.from_pretrained(target, attn_implementation="eager", experts_implementation="eager")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("source", "first", "second"),
    [
        ("quantize", {"tp": 2}, {"dp": 2}),
        swept("nf4", {"pp": 2}, {"tp": 2}),
        swept("fp8", {"dp": 2, "ep": 2}, {"tp": 2}),
        swept("mxfp4", {"tp": 2, "ep": 2}, {"dp": 2}),
    ],
)
def test_lora_equals_peft_s_on_the_same_base_resumes_in_another_layout_and_exports(tmp_path, source, first, second):
    workspace, run = _workspace(tmp_path, source), tmp_path / "run"
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(_base(workspace, source), config)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:
            parameter.detach().mul_(0.05)
    reference.save_pretrained(tmp_path / "start")
    changes = SGD | {"model.adapter": tmp_path / "start", "model.quantize": "nf4" if source == "quantize" else None}
    train_on_ranks(run_config(workspace, run, first, 1, steps=2, **changes))
    config = run_config(workspace, run, second, 3, steps=3, **changes)
    assert_same_steps(train_on_ranks(config), train_by_document(reference, workspace, 3))

    assert main(["export", str(run), str(tmp_path / "adapter")]) == 0
    assert not (tmp_path / "adapter" / "base_config").exists()
    loaded = peft.PeftModel.from_pretrained(_base(workspace, source), tmp_path / "adapter")
    # In eval mode, bitsandbytes would take a CPU kernel that rounds to bf16.
    for model in (loaded, _exported(run, tmp_path / "merged", "--merge", "--dtype", "float32")):
        assert_close(model.train()(IDS).logits, reference(IDS).logits, rtol=0, atol=1e-4)
    if source == "quantize":
        with pytest.raises(ds_tp.UserError, match=r"model\.quantize"):
            preflight(config.updated({"model.quantize": None}).resolved())


@pytest.mark.parametrize("source", ["fp8", swept("mxfp4"), swept("nf4")])
def test_full_training_starts_from_the_decoded_weights_and_exports_a_plain_model(tmp_path, source):
    workspace, run = _workspace(tmp_path, source), tmp_path / "run"
    layout = {"tp": 2} if source == "nf4" else {"tp": 2, "ep": 2}
    rows, reference = train_on_ranks(run_config(workspace, run, layout, 1, steps=2, **SGD)), _base(workspace, source)
    reference = reference.dequantize() if source == "nf4" else reference
    assert_same_steps(rows, train_by_document(reference.requires_grad_(), workspace, 2))
    assert_close(_exported(run, tmp_path / "out").state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert {each.dtype for each in stored.values()} == {torch.float32}
    assert not [key for key in stored if "scale" in key or "absmax" in key]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["quantize", "mxfp4"])
def test_the_other_commands_take_a_quantised_model(tmp_path, capfd, source):
    changes = {"model.lora.r": 4, "model.quantize": "nf4" if source == "quantize" else None, "model.tokenizer": "bytes"}
    fields, quantize = SOURCES[source]
    quantize(make_workspace(tmp_path, **fields, vocab_size=260) / "model")
    config = run_config(tmp_path, tmp_path / "run", {"tp": 2}, 1, steps=2, **SGD | changes)
    (file := tmp_path / "run.json").write_text(json.dumps(config.to_dict()))
    assert main(["verify", str(file), "--steps", "1"]) == 0
    assert main(["plan", str(file), "--gpus", "2", "--out", str(tmp_path / "plan.yaml")]) == 0
    assert main(["models", str(tmp_path / "model")]) == 0
    assert main(["train", str(file)]) == 0
    assert "stay packed as" in capfd.readouterr().out
    _exported(tmp_path / "run", tmp_path / "merged", "--merge", "--dtype", "float32")
    capfd.readouterr()
    texts = []
    for model in ("run", "merged", "model"):
        flags = ["--prompt", "ab", "--tokenizer", "bytes", "--max-new-tokens", "6", "--json", "--dtype", "float32"]
        assert main(["generate", str(tmp_path / model), *flags]) == 0
        texts.append(capfd.readouterr().out)
    assert texts[0] == texts[1]
