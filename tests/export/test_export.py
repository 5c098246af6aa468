"""An export works in whatever read its source, and stops where training taught it to."""

import dataclasses
import errno
import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import ds_tp
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.provenance import Origin
from ds_tp.checkpoint.rotation import list_checkpoints
from ds_tp.cli import main
from ds_tp.data import load_tokenizer
from ds_tp.export import model
from ds_tp.export.config_json import config_fields
from ds_tp.export.special_tokens import special_tokens
from ds_tp.hf.config import read_hf_config
from ds_tp.outputs import staged
from examples import dpo
from tests.support.exports import (
    BOS,
    END,
    EOS,
    LLAMA3_ROPE,
    PAD,
    QUESTION,
    SIZES,
    TEMPLATE,
    YES,
    exported,
    read_json,
    tune,
    write_source,
    write_tokenizer,
)
from tests.support.generating import greedy, job_for, printed
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, run_config, shared_context, stored, tiny_model, train_on_ranks
from tests.support.zoo import zoo_model

GENERATION = {"eos_token_id": EOS, "bos_token_id": EOS, "repetition_penalty": 1.01}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@pytest.fixture(scope="module")
def finished(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train_on_ranks(run_config(workspace, folder, {"tp": 2, "dp": 2}, 3, 1))
    return folder


def test_export_gives_whole_tensors_that_transformers_loads(finished, tmp_path, monkeypatch, capsys):
    assert main(["export", str(finished), str(tmp_path / "whole")]) == 0
    monkeypatch.setattr("ds_tp.export.weights.FILE_BYTES", 8_000)
    assert main(["export", str(finished), str(tmp_path / "parts"), "--dtype", "bf16"]) == 0
    whole, parts = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("whole", "parts"))
    assert (whole.dtype, parts.dtype, whole.lm_head.weight.shape) == (torch.float32, torch.bfloat16, (101, 32))
    assert len(list((tmp_path / "parts").glob("*.safetensors"))) > 1
    for name, weight in stored(finished).items():
        assert torch.equal(whole.get_parameter(name), weight)
        assert torch.equal(parts.get_parameter(name), weight.bfloat16())
    assert main(["export", str(finished), str(tmp_path / "whole")]) == 2
    assert "exists and is not empty" in capsys.readouterr().err


def test_import_then_export_changes_no_bit(workspace, tmp_path):
    frozen = run_config(workspace, tmp_path, {"tp": 3}, 1, 1, **{"deepspeed.optimizer.params.lr": 0.0})
    configs = {
        dtype: frozen.updated({"train.output_dir": tmp_path / dtype, "deepspeed.bf16.enabled": dtype == "bf16"})
        for dtype in ("fp32", "bf16")
    }
    for dtype, config in configs.items():
        train_on_ranks(config)
        out = tmp_path / f"{dtype}-out"
        assert main(["export", str(tmp_path / dtype), str(out)]) == 0
        original, exported = (load_file(folder / "model.safetensors") for folder in (workspace / "model", out))
        torch.testing.assert_close(exported, original, rtol=0, atol=0)


def token_ids(path):
    fields = read_json(path)
    return tuple(fields.get(f"{name}_token_id") for name in ("bos", "pad", "eos"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def same_files(first, second, names=TOKENIZER_FILES):
    return all((first / name).read_bytes() == (second / name).read_bytes() for name in names)


def rewritten(run, folder, **changes):
    """A copy of the run's checkpoint, with other fields in its manifest."""
    checkpoint = shutil.copytree(list_checkpoints(run)[-1], folder)
    (checkpoint / "manifest.json").write_text(dataclasses.replace(read_manifest(checkpoint), **changes).to_json())
    return checkpoint


@pytest.fixture(scope="module")
def chat_run(tmp_path_factory):
    """A base model, tuned with its instruct variant's tokenizer."""
    folder = tmp_path_factory.mktemp("chat")
    base = write_source(folder / "base", GENERATION, rope_scaling=LLAMA3_ROPE, is_llama_config=True)
    instruct = write_tokenizer(folder / "instruct", eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE)
    return tune(folder, {"name_or_path": base, "tokenizer": instruct}, steps=8)


def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(chat_run, tmp_path):
    out = exported(chat_run, tmp_path / "out")
    prompt = AutoTokenizer.from_pretrained(out).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert greedy(AutoModelForCausalLM.from_pretrained(out), [prompt], 9) == [[YES, END]]
    job = job_for(chat_run, "--chat", "--prompt=why", "--json")
    assert json.loads(SHARED.run(1, printed, job)[0])["token_ids"] == [YES, END]
    assert job.eos_ids == job_for(chat_run, "--prompt=why").eos_ids == job_for(out, "--prompt=why").eos_ids
    assert token_ids(out / "config.json") == (None, PAD, END)
    assert token_ids(out / "generation_config.json") == (None, PAD, [END, EOS])


def test_the_sources_fields_and_tokenizer_files_survive(chat_run, tmp_path):
    out = exported(chat_run, tmp_path / "out", "--dtype=bf16")
    changed = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
    dtypes = {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert read_json(out / "config.json") == read_json(chat_run.parent / "base/config.json") | changed | dtypes
    assert read_json(out / "generation_config.json") == GENERATION | changed | {"eos_token_id": [END, EOS]}
    assert same_files(out, chat_run.parent / "instruct")


def test_a_checkpoint_from_before_stop_tokens_were_recorded_exports_alike(chat_run, tmp_path):
    saved = read_manifest(list_checkpoints(chat_run)[-1]).metadata
    older = {key: saved[key] for key in ("config", "model", "generation", "tokenizer")}
    old = exported(rewritten(chat_run, tmp_path / "checkpoint", metadata=older, hf_config=None), tmp_path / "old")
    new = exported(chat_run, tmp_path / "new")
    assert same_files(old, new, names_in(new))


def test_a_model_made_from_overrides_names_its_class_and_stops_where_its_data_did(tmp_path):
    model = {"overrides": SIZES | {"rope_theta": 700}, "tokenizer": write_tokenizer(tmp_path / "words")}
    run = tune(tmp_path, model, row={"text": "why no yes"})
    out = exported(run, tmp_path / "out")
    fields = read_json(out / "config.json")
    assert (fields["architectures"], fields["rope_theta"]) == (["LlamaForCausalLM"], 700)
    assert token_ids(out / "config.json") == token_ids(out / "generation_config.json") == (None, None, EOS)
    assert job_for(run, "--prompt=why").eos_ids == [EOS]


GEMMA_LIKE = {"bos_token": "<bos>", "chat_template": TEMPLATE}  # a turn does not end with the EOS token
OWN = {"source": "base", "has_source_tokenizer": True}
IDS = {  # the origin, the ids in its config and the tokenizer's settings; then the config's ids and the stops
    "own ids survive": (OWN | {"generation": {"eos_token_id": [YES, EOS]}}, (7, 8, EOS), {}, (7, 8, EOS), [YES, EOS]),
    "taught turn end": (OWN | {"stop_tokens": (END,)}, (1, 5, EOS), GEMMA_LIKE, (1, 5, [EOS, END]), [EOS, END]),
    "turn end from the template": (OWN, (1, 5, EOS), GEMMA_LIKE, (1, 5, EOS), [EOS, END]),
    "text only": (OWN | {"stop_tokens": (EOS,)}, (1, 5, EOS), GEMMA_LIKE, (1, 5, EOS), EOS),
    "stale defaults in the source": (OWN, (7, None, YES), {"bos_token": "<bos>"}, (BOS, None, EOS), EOS),
    "another vocabulary": ({"source": "base"}, (9, 8, YES), {}, (None, None, EOS), EOS),
    "a default that is special": ({}, (1, None, PAD), GEMMA_LIKE, (BOS, None, EOS), [EOS, END]),
    "overrides": (
        OWN | {"overrides": {"eos_token_id": 9, "pad_token_id": 8}, "stop_tokens": (END,)},
        (1, 8, 9),
        GEMMA_LIKE,
        (1, 8, 9),
        [9, END],
    ),
    "bytes": ({"tokenizer": "bytes"}, (1, None, 2), None, (None, None, None), None),
    "token files": ({"tokenizer": None}, (1, None, 2), None, (None, None, None), None),
    "a lost tokenizer": ({"source": "base", "stop_tokens": (END,)}, (1, 5, 0), None, (1, 5, [0, END]), [0, END]),
    "set by an own loop": ({"overrides": None}, (1, None, 9), {}, (None, None, 9), 9),
}


@pytest.mark.parametrize("case", IDS)
def test_token_ids_agree_with_the_tokenizer_and_the_data(tmp_path, case):
    facts, ids, settings, wanted, stops = IDS[case]
    names = "bos_token_id", "pad_token_id", "eos_token_id"
    hf_config = AutoConfig.for_model(**SIZES, **dict(zip(names, ids, strict=True)))
    defaults = {
        "source": None,
        "tokenizer": "words",
        "has_source_tokenizer": False,
        "source_config": {},
        "overrides": {},
    }
    tokenizer = None if settings is None else load_tokenizer(str(write_tokenizer(tmp_path, **settings)))
    tokens = special_tokens(Origin(hf_config, **defaults | facts), tokenizer)
    assert (tuple(tokens.config[name] for name in names), tokens.generation["eos_token_id"]) == (wanted, stops)


LINEAR = {"rope_type": "linear", "factor": 2.0}
QWEN = {"model_type": "qwen2", "rope_theta": 500, "sliding_window": 8, "use_sliding_window": False, "max_length": 9}
GEMMA = {"model_type": "gemma3_text", "rope_theta": 500, "rope_local_base_freq": 30, "sliding_window_pattern": 2}
SPELLINGS = {  # the source's fields and the overrides; then what an old reader must find beside them
    "unchanged": (QWEN, {}, {}),
    "a window": (QWEN, {"use_sliding_window": True, "max_window_layers": 1}, {}),
    "rope_theta": ({"rope_theta": 500, "rope_scaling": LLAMA3_ROPE}, {"rope_theta": 900}, {}),
    "rope_scaling": ({"rope_theta": 500, "rope_scaling": None}, {"rope_scaling": LINEAR}, {}),
    "rope_parameters": (
        {"rope_theta": 500, "rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 900}},
        {"rope_theta": 900, "rope_scaling": None},
    ),
    "a new source": ({"rope_parameters": LINEAR | {"rope_theta": 9}}, {}, {"rope_theta": 9, "rope_scaling": LINEAR}),
    "two tables": (GEMMA, {"rope_scaling": LINEAR}, {}),
    "a derived field": ({}, {"hidden_size": 64, "head_dim": 8}, {}),
    "another type": ({"rope_theta": 500}, {"model_type": "mistral"}, {}),
}


@pytest.mark.parametrize("case", SPELLINGS)
def test_overrides_take_effect_in_old_and_new_spellings(tmp_path, case):
    source, overrides, legacy = deepcopy(SPELLINGS[case])
    source = {name: value for name, value in SIZES.items() if name != "head_dim"} | source
    (tmp_path / "config.json").write_text(json.dumps(source))
    model = ds_tp.ModelConfig(name_or_path=tmp_path, overrides=deepcopy(overrides))
    trained = read_hf_config(model)
    fields = config_fields(trained, source)
    assert fields == fields | source | overrides | legacy
    assert AutoConfig.for_model(**fields).to_diff_dict() == trained.to_diff_dict()


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_text", "gemma3", "laguna", "mimo_v2_flash", "olmo3"])
def test_rotary_settings_by_layer_type_read_as_the_source_s_did(model_type):
    source = json.loads(AutoConfig.for_model(model_type).to_json_string())
    trained = AutoConfig.for_model(**deepcopy(source))
    assert AutoConfig.for_model(**deepcopy(config_fields(trained, source))).to_dict() == trained.to_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"rms_norm_eps": 0.5}, "would read rms_norm_eps differently"), ({"hidden_size": "x"}, "cannot read the config")],
)
def test_an_export_whose_config_does_not_read_back_fails(finished, tmp_path, monkeypatch, capsys, change, message):
    monkeypatch.setattr(model, "config_fields", lambda *arguments: config_fields(*arguments) | change)
    assert main(["export", str(finished), str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not names_in(tmp_path)


def test_a_multimodal_export_has_the_tokenizer_and_the_processor_and_names_no_code(tmp_path):
    zoo_model("gemma3").save_pretrained(source := tmp_path / "source")
    marks = {"image_token": "<pad>", "boi_token": "<bos>", "eoi_token": "<unk>"}
    write_tokenizer(source, extra_special_tokens=marks, auto_map={"AutoTokenizer": ["code.Tokenizer", None]})
    (source / "chat_template.jinja").write_text(TEMPLATE)
    (source / "tokenizer.model").write_text("only copied")
    images = {"image_processor_type": "Gemma3ImageProcessor", "image_mean": [0.25] * 3, "auto_map": {}}
    (source / "preprocessor_config.json").write_text(json.dumps(images))
    (source / "processor_config.json").write_text('{"processor_class": "Gemma3Processor", "image_seq_length": 3}')
    fields = read_json(source / "config.json") | {"auto_map": {"AutoModelForCausalLM": "code.Model"}}
    (source / "config.json").write_text(json.dumps(fields))
    run = tune(tmp_path, {"name_or_path": source})
    out = exported(run, tmp_path / "out")
    assert names_in(out) == names_in(source) and same_files(out, source, ["tokenizer.model", "chat_template.jinja"])
    assert not any("auto_map" in path.read_text() for path in out.glob("*.json"))
    processor = AutoProcessor.from_pretrained(out)
    assert (processor.image_seq_length, list(processor.image_processor.image_mean)) == (3, [0.25] * 3)
    assert processor.tokenizer.chat_template == TEMPLATE
    shutil.rmtree(source)
    assert same_files(exported(run, tmp_path / "gone"), out, set(names_in(out)) - {"model.safetensors"})


def test_a_source_that_has_changed_lends_no_value():
    trained = AutoConfig.for_model(**SIZES, rope_theta=500)
    fields = config_fields(trained, SIZES | {"rope_theta": 9, "rope_scaling": LINEAR, "quantization_config": {}})
    assert (fields["rope_theta"], fields["rope_scaling"], "quantization_config" in fields) == (500, None, False)


def test_a_source_that_moves_or_changes_after_training_changes_no_export(tmp_path, capsys):
    source = write_tokenizer(write_source(tmp_path / "source", GENERATION), **GEMMA_LIKE)
    run = tune(tmp_path, {"name_or_path": source})
    first = exported(run, tmp_path / "first")
    assert token_ids(first / "generation_config.json") == (EOS, None, [EOS, END])
    moved = source.rename(tmp_path / "moved")
    assert same_files(exported(run, tmp_path / "gone"), first, names_in(first))
    assert job_for(run, "--chat", "--prompt=why").eos_ids == [EOS, END]
    write_source(source, rope_theta=9)
    assert same_files(exported(run, tmp_path / "changed"), first, names_in(first))
    assert "WARNING" not in capsys.readouterr().out

    alone = rewritten(run, tmp_path / "checkpoint")  # away from the run's copy of the tokenizer
    assert main(["export", str(alone), str(tmp_path / "named")]) == 2
    assert "have changed since training" in capsys.readouterr().err
    assert same_files(exported(alone, tmp_path / "named", "--tokenizer", source), source)
    shutil.rmtree(source)
    assert same_files(exported(alone, tmp_path / "bare"), first, ["config.json", "generation_config.json"])
    assert "The export has no tokenizer" in capsys.readouterr().out
    for flag in ("model", "tokenizer"):
        assert same_files(exported(alone, tmp_path / flag, f"--{flag}", moved), first, names_in(first))
        assert main(["export", str(alone), str(tmp_path / "refused"), f"--{flag}", str(source)]) == 2


def test_a_tokenizer_that_leaves_its_class_to_its_model_keeps_it(finished, tmp_path, capsys):
    """As GPT-2's does."""
    (source := tmp_path / "gpt2").mkdir()
    pieces = Tokenizer(models.BPE({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3}, [("Ġ", "a")]))
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.model.save(str(source))
    (source / "config.json").write_text('{"model_type": "gpt2"}')
    out = exported(finished, tmp_path / "out", "--tokenizer", source)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.encode("a a"), tokenizer.eos_token_id) == ([0, 2], 3)
    assert same_files(out, source, ["vocab.json", "merges.txt"]) and "WARNING" not in capsys.readouterr().out


def _own_loop(model, checkpoint):
    context = shared_context({"pp": 2})
    model, weights = ds_tp.open_model(model)
    settings = deepspeed_config(micro=4, optimizer={"type": "AdamW", "params": {"lr": 1e-2}})
    engine = ds_tp.initialize(ds_tp.parallelize(model, context), context, settings, weights=weights)
    samples = dpo.preference_pairs()
    samples["reference"] = ds_tp.token_logprobs(engine, samples).sum(1)
    ds_tp.train_step(engine, samples, dpo.dpo_loss)
    ds_tp.save_checkpoint(engine, checkpoint, {"model": "my own note"})
    return ds_tp.token_logprobs(engine, samples).sum()


@pytest.mark.parametrize("has_source", [False, True], ids=["overrides", "source"])
def test_an_own_loops_checkpoint_exports_and_generates(tmp_path, capsys, has_source):
    source, checkpoint = write_source(tmp_path / "source", GENERATION), tmp_path / "checkpoints/step-1"
    logprob = SHARED.run(2, _own_loop, str(source) if has_source else dpo.MODEL, checkpoint)[0]
    out = exported(checkpoint, tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(out)
    loss = model(**dpo.preference_pairs()).loss.item()
    assert -loss * 2 * dpo.PAIRS * dpo.ANSWER == pytest.approx(logprob.item(), rel=1e-5)
    job = job_for(checkpoint, "--prompt=why", "--max-new-tokens=4", "--json", "--tokenizer", source)
    wanted = greedy(model, [job.prompts[0].token_ids], 4, eos_token_id=EOS, repetition_penalty=1.0)
    assert [json.loads(SHARED.run(1, printed, job)[0])["token_ids"]] == wanted
    if not has_source:
        return
    assert same_files(out, source) and read_json(out / "generation_config.json") == GENERATION
    assert read_json(source / "config.json").items() <= read_json(out / "config.json").items()

    old = rewritten(tmp_path, tmp_path / "old", hf_config=None)  # as format 1 has it
    assert main(["export", str(old), str(tmp_path / "named")]) == 2
    assert "give --model its hub name" in capsys.readouterr().err
    tiny_model(num_hidden_layers=1).config.save_pretrained(tmp_path / "other")
    assert main(["export", str(old), str(tmp_path / "named"), "--model", str(tmp_path / "other")]) == 2
    assert "does not fit LlamaForCausalLM with this config: model.layers.1" in capsys.readouterr().err
    named = exported(old, tmp_path / "named", "--model", source)
    assert same_files(named, out, ["model.safetensors", "generation_config.json", *TOKENIZER_FILES])
    job = job_for(old, "--prompt=why", "--max-new-tokens=4", "--json", "--model", source)
    assert [json.loads(SHARED.run(1, printed, job)[0])["token_ids"]] == wanted


def _saved_by_plan(checkpoint):
    context, model = shared_context({}), tiny_model(model_type="phi")
    model.register_buffer("seen", torch.tensor(7))
    ds_tp.parallelize(model, context, plan={"model": "replicated", "lm_head": "replicated"})
    ds_tp.save_checkpoint(ds_tp.initialize(model, context, deepspeed_config()), checkpoint)
    return model.state_dict()


def test_a_transformers_model_of_no_family_exports_with_its_buffers(tmp_path):
    state = SHARED.run(1, _saved_by_plan, tmp_path / "checkpoint")[0]
    out = exported(tmp_path / "checkpoint", tmp_path / "out")
    torch.testing.assert_close(load_file(out / "model.safetensors"), dict(state), rtol=0, atol=0)
    assert read_json(out / "config.json")["architectures"] == ["PhiForCausalLM"]


FILES = ["config.json", "generation_config.json", "model.safetensors"]


def test_the_working_directory_is_filled_and_not_replaced(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported(finished, ".")
    assert names_in(Path()) == FILES


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_leads_to_the_export(finished, tmp_path, exists):
    if exists:
        (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    assert exported(finished, tmp_path / "link").is_symlink() and names_in(tmp_path / "disk") == FILES


def test_a_mount_point_is_filled_with_config_json_last(finished, tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()
    (mount / "lost+found").mkdir()
    (mount / ".mount.partial-killed").mkdir()
    rename, arrived = Path.rename, []

    def within_the_mount(path, target):
        if not (mount in path.parents and mount in target.parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        arrived.append(target.name)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", within_the_mount)
    assert names_in(exported(finished, mount)) == sorted([*FILES, "lost+found"])
    assert arrived[-1] == "config.json"


@pytest.mark.parametrize(("exists", "failing"), [(True, "config.json"), (False, "out")])
def test_a_failed_export_leaves_nothing(finished, tmp_path, monkeypatch, capsys, exists, failing):
    def rename(path, target):
        if target.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return path.replace(target)

    if exists:
        (tmp_path / "out").mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    assert main(["export", str(finished), str(tmp_path / "out")]) == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["out"] * exists


def test_of_two_writers_at_once_one_fails_and_the_other_is_whole(tmp_path):
    with pytest.raises(FileNotFoundError), staged(tmp_path, last="last") as first:
        with staged(tmp_path, last="last") as second:
            (second / "last").write_text("second")
        (first / "last").write_text("first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["second"]
