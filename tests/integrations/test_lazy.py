"""A model that is given by name: each rank reads only its shards, with the results of a loaded model."""

import copy
import pickle
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_tp
from ds_tp.integrations import lazy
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
from tests.support.tiny import describe, tiny_model

LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}
EXPERTS = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def _in_memory(model):
    return {name for name, each in model.named_parameters() if not isinstance(each, lazy.UnreadParameter)}


def _assert_loads_alike(folder, in_memory=(), **options):
    models = []
    for library in (ds_tp, AutoModelForCausalLM):
        torch.manual_seed(0)
        models.append(library.from_pretrained(folder, **options))
    ours, theirs = models
    assert _in_memory(ours) == set(in_memory)
    assert (ours.config, ours.generation_config) == (theirs.config, theirs.generation_config)
    for tensors in ("named_parameters", "named_buffers"):
        torch.testing.assert_close(*(dict(getattr(each, tensors)()) for each in models), rtol=0, atol=0)
    assert {type(each) for each in ours.parameters()} == {torch.nn.Parameter}


def test_the_options_mean_what_they_do_in_transformers(llama, mixtral):
    _assert_loads_alike(llama, subfolder="reference", dtype="bfloat16", attention_dropout=0.1)
    _assert_loads_alike(mixtral, dtype=torch.float16, num_hidden_layers=1)
    _assert_loads_alike(llama, ["model.embed_tokens.weight"], vocab_size=110, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        ds_tp.from_pretrained(llama, vocab_size=110)


def test_odd_files_load_as_in_transformers(llama, tmp_path):
    """A missing weight is drawn, and a tied head that differs is untied."""
    tensors = load_file(shutil.copytree(llama, tmp_path / "odd") / "model.safetensors")
    del tensors[missing := "model.layers.0.mlp.up_proj.weight"]
    save_file(tensors | {"lm_head.weight": torch.ones(101, 32)}, tmp_path / "odd" / "model.safetensors")
    _assert_loads_alike(tmp_path / "odd", [missing, "lm_head.weight", "model.embed_tokens.weight"])


def test_tensors_that_transformers_keeps_in_fp32_stay_so(llama):
    with mock.patch("transformers.LlamaForCausalLM._keep_in_fp32_modules_strict", ["norm"]):
        _assert_loads_alike(llama, dtype="bfloat16")
        assert ds_tp.from_pretrained(llama, dtype="bfloat16").model.norm.weight.dtype == torch.float32


def test_an_option_that_places_the_weights_is_refused(llama):
    with pytest.raises(ds_tp.UserError, match="device_map"):
        ds_tp.from_pretrained(llama, device_map="auto")


@pytest.mark.parametrize("options", [{"disable_mmap": True}, {"key_mapping": {"a$": "b"}}, {"weights_only": False}])
def test_an_option_for_reading_the_files_has_transformers_read_them(llama, options):
    assert {type(each) for each in ds_tp.from_pretrained(llama, **options).parameters()} == {torch.nn.Parameter}


def test_a_weight_is_read_when_its_values_are_used_and_no_sooner(llama):
    from trl.trainer.utils import hash_module

    model, loaded, tokens = ds_tp.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama), torch.arange(6)
    assert (model.num_parameters(), model.device) == (loaded.num_parameters(), loaded.device)
    assert lazy._hash_lazily(hash_module, model) == hash_module(loaded)
    twin = copy.deepcopy(model.requires_grad_(False))
    assert not _in_memory(model) | _in_memory(twin)
    model.model.norm.weight.data.mul_(2)
    assert _in_memory(model) == {"model.norm.weight"}
    assert torch.equal(model.model.norm.weight, 2 * loaded.model.norm.weight)
    assert torch.equal(pickle.loads(pickle.dumps(model.lm_head.weight)), loaded.lm_head.weight)
    assert torch.equal(twin(tokens[None]).logits, loaded(tokens[None]).logits)


def test_files_that_change_before_they_are_read_are_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = ds_tp.from_pretrained(tmp_path)
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ds_tp.UserError, match="safetensors was changed or removed"):
        model.state_dict()


class _EditsItsModel:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        torch.manual_seed(0)
        self.model.resize_token_embeddings(110)
        if self.is_world_process_zero():
            self.model.model.norm.weight.data.mul_(2)


def test_a_script_s_edits_are_kept(llama, tmp_path):
    script = Script(llama, by_name=True, methods=_EditsItsModel)
    actual, expected = run(script, tmp_path, TP_DP), run(script, tmp_path)
    assert actual.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    torch.testing.assert_close(weights_in(actual.folder), weights_in(expected.folder))


@pytest.mark.parametrize(
    ("kind", "lora", "wraps_model", "layout", "stage"),
    [
        ("DPOTrainer", LORA | {"modules_to_save": ["lm_head", "norm"]}, False, TP_DP, 3),
        swept("SFTTrainer", LORA, False, TP_CP, 2),
        swept("DPOTrainer", LORA, True, CP_DP, 1),
        swept("Trainer", LORA | {"trainable_token_indices": [90, 7]}, True, {"tp": 4}, 0),
    ],
    ids=describe,
)
def test_an_adapter_starts_and_trains_as_on_a_loaded_model(llama, tmp_path, kind, lora, wraps_model, layout, stage):
    script = Script(llama, kind, zero(stage), lora=lora, wraps_model=wraps_model, by_name=True)
    assert_exact(script, tmp_path, layout, ignoring=SIGNS)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, EXPERTS], ids=["full", "lora"])
def test_experts_train_and_resume(mixtral, tmp_path, lora):
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    script = Script(mixtral, "SFTTrainer", sizes, lora=lora, by_name=True)
    first = assert_exact(script.changed(**EVERY_STEP), tmp_path, TP_CP | {"ep": 2}, stock=script)
    again = run(resumed(script, first, 1), tmp_path, {"tp": 4})
    torch.testing.assert_close(weights_in(again.folder), weights_in(first.folder))


@pytest.mark.slow
def test_tokens_that_trl_adds(tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template="{{ messages }}")
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.save_pretrained(tmp_path / "chat")
    arguments = {"chat_template_path": str(tmp_path / "chat")}
    parallel = assert_exact(Script(model, "SFTTrainer", arguments, lora=LORA, by_name=True), tmp_path, TP_DP)
    assert len(weights_in(parallel.folder)["base_model.model.lm_head.weight"]) > 101


def _loaded(dtype, name):
    return {"model": AutoModelForCausalLM.from_pretrained(name, dtype=dtype)}


class _FreezesItsEmbedding:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model.get_input_embeddings().requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_16_bit_run_has_the_bits_of_one_on_a_loaded_model(llama, tmp_path, dtype):
    arguments = {"bf16": True, "use_cpu": True, "model_init_kwargs": {"dtype": dtype}}
    script = Script(llama, "SFTTrainer", arguments, by_name=True, methods=_FreezesItsEmbedding)
    loaded = replace(script, extras=partial(_loaded, dtype))
    actual, expected = (weights_in(run(each, tmp_path, TP_DP).folder) for each in (script, loaded))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _save_twice(script, output):
    trainer = build(script, output, TP_DP)
    trainer.save_model()
    with mock.patch("ds_tp.integrations.skeleton._FILE_BYTES", 50_000):
        trainer.save_model()
    full_disk = mock.patch("ds_tp.export.weights._write_file", side_effect=OSError("No space left"))
    with full_disk, pytest.raises(ds_tp.RunError, match="No space left"):
        trainer.save_model()


def test_a_save_replaces_the_last_one_or_leaves_it_intact(mixtral, tmp_path):
    PARALLEL.run(RANKS, _save_twice, Script(mixtral, by_name=True), tmp_path)
    files = list(tmp_path.rglob("*.safetensors"))
    assert len(files) > 1 and all(file.match("model-*-of-*") for file in files)
    saved = {key: tensor for file in files for key, tensor in load_file(file).items()}
    torch.testing.assert_close(saved, weights_in(mixtral), rtol=0, atol=0)
    AutoModelForCausalLM.from_pretrained(tmp_path)


class _PicksItsTensors:
    def _save(self, output_dir, state_dict=None):
        save_file({"norm": state_dict["model.norm.weight"]}, Path(output_dir, "model.safetensors"))


def _save(script, output, layout):
    build(script, output, layout).save_model()


def test_a_script_s_own_save_gets_all_tensors(llama, tmp_path):
    PARALLEL.run(RANKS, _save, Script(llama, by_name=True, methods=_PicksItsTensors), tmp_path, TP_DP)
    assert torch.equal(weights_in(tmp_path)["norm"], weights_in(llama)["model.norm.weight"])


def _resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _growth_of_peak(script, small, output):
    _save(replace(script, model=small), output, {"tp": RANKS})  # the imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_bytes("VmRSS")
    _save(script, output, {"tp": RANKS})
    return _resident_bytes("VmHWM") - before


@pytest.mark.parametrize(
    ("kind", "lora", "models"),
    [("DPOTrainer", None, 2), swept("SFTTrainer", LORA, 1), swept("Trainer", None, 1)],
    ids=["DPO", "LoRA", "Trainer"],
)
def test_no_rank_holds_a_full_model_as_it_loads_and_saves(llama, tmp_path, kind, lora, models):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    folder = save_model(tmp_path / "model", **sizes)
    size = (folder / "model.safetensors").stat().st_size
    script = Script(folder, kind, lora=lora, by_name=True)
    peaks = PARALLEL.run(RANKS, _growth_of_peak, script, llama, tmp_path / "run")
    assert max(peaks) < size * (models / RANKS + 0.25)
