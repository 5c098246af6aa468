"""What a resume makes of a config that has changed since the checkpoint."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest

import ds_tp
from ds_tp.checkpoint.manifest import MANIFEST, read_manifest
from ds_tp.checkpoint.rotation import candidates
from ds_tp.training.inputs import load_inputs, provenance
from ds_tp.training.preflight import preflight
from ds_tp.training.resume import config_as_trained
from tests.support.ranks import SHARED
from tests.support.tiny import make_workspace, reuse_groups, run_config, tiny_model, train, train_on_ranks

THETA = {"rope_type": "default", "rope_theta": 1e6}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("resume"), rope_parameters=THETA)
    changes = {"model.overrides.rope_parameters": LINEAR, "train.lr_scheduler_type": "cosine"}
    train_on_ranks(config := run_config(workspace, workspace / "run", **changes))
    return config


@pytest.fixture
def config(finished, tmp_path):
    """For a copy of the finished run, with steps left to take."""
    run = shutil.copytree(finished.train.output_dir, tmp_path / "run")
    return finished.updated({"train.output_dir": run, "train.steps": 6}).resolved()


def _newest(tmp_path):
    return candidates(tmp_path / "run")[-1]


def _rewrite_metadata(checkpoint, **values):
    manifest = read_manifest(checkpoint)
    (checkpoint / MANIFEST).write_text(replace(manifest, metadata=manifest.metadata | values).to_json())


def test_a_run_whose_override_replaced_a_mapping_goes_on_with_the_config_that_it_had(config, tmp_path):
    assert load_inputs(config).hf_config.rope_parameters == THETA | LINEAR
    replaced = LINEAR | {"rope_theta": 1e4}
    model = read_manifest(_newest(tmp_path)).metadata["model"]
    _rewrite_metadata(_newest(tmp_path), model=model | {"rope_parameters": replaced})
    assert any("goes on with the config that it began with" in notice for notice in load_inputs(config).notices)
    train_on_ranks(config)
    assert read_manifest(_newest(tmp_path)).metadata["model"]["rope_parameters"] == replaced
    with pytest.raises(ds_tp.UserError, match=r"model\.rope_parameters was"):
        preflight(config.updated({"model.overrides.rope_parameters.factor": 3.0}))


def test_so_does_a_run_of_the_first_release_whose_record_of_the_override_has_the_defaults(config, tmp_path):
    metadata, replaced = read_manifest(_newest(tmp_path)).metadata, LINEAR | {"rope_theta": 1e4}
    del metadata["source_config"]
    metadata["model"]["rope_parameters"] = metadata["config"]["model"]["overrides"]["rope_parameters"] = replaced
    assert config_as_trained(config.model, metadata, []).rope_parameters == replaced
    edited = config.updated({"model.overrides.rope_parameters.factor": 3.0})
    assert config_as_trained(edited.model, metadata, []).rope_parameters == THETA | LINEAR | {"factor": 3.0}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_other_weights_are_refused_and_moved_ones_are_not(config, tmp_path, is_recorded):
    if not is_recorded:
        _rewrite_metadata(_newest(tmp_path), first_weights=None)
    tiny_model(seed=1, rope_parameters=THETA).save_pretrained(tmp_path / "other")
    for key, value in {"model.name_or_path": tmp_path / "other", "model.init": "random"}.items():
        with pytest.raises(ds_tp.UserError, match=f"{key} was .* other weights than the run began with"):
            preflight(config.updated({key: value}))
    moved = shutil.copytree(config.model.name_or_path, tmp_path / "moved")
    assert len(train_on_ranks(config.updated({"model.name_or_path": moved}))) == 6


def test_another_adapter_is_refused(config, tmp_path):
    for seed, name in enumerate(("first", "second")):
        peft.get_peft_model(tiny_model(seed), peft.LoraConfig(r=2)).save_pretrained(tmp_path / name)
    config = config.updated({"train.output_dir": tmp_path / "lora", "model.adapter": tmp_path / "first"})
    train_on_ranks(config.updated({"train.steps": 1}))
    preflight(config.updated({"model.adapter": (tmp_path / "first").rename(tmp_path / "moved")}))
    with pytest.raises(ds_tp.UserError, match=r"model\.adapter was .* other weights than the run began with"):
        preflight(config.updated({"model.adapter": tmp_path / "second"}))


def _output(config):
    reuse_groups()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(config)
    return " ".join(output.getvalue().split())


def test_a_continued_schedule_gives_both_rates(config):
    assert "the learning rate was 0.0025 in step 3, and is 0.005 in the next" in SHARED.run(1, _output, config)[0]
    assert "learning rate" not in SHARED.run(1, _output, config)[0]


def test_a_new_run_reads_a_hub_data_set_at_its_newest_commit_and_a_resume_at_its_own(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    def rows(*_, revision, **__):
        return datasets.Dataset.from_dict({"input_ids": [[int(revision)] * 4]})

    def commit_read():
        return load_inputs(config).dataset.span(0).input_ids[0]

    commits = ["1"]  # With none, the hub fails.
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(sha=commits[-1]))
    monkeypatch.setattr(datasets, "load_dataset", rows)
    config = ds_tp.Config(
        model={"overrides": {"model_type": "llama", "num_hidden_layers": 1}},
        data={"path": "hf:team/rows", "seq_len": 4, "cache_dir": tmp_path / "cache"},
        train={"steps": 1, "output_dir": tmp_path / "run"},
    )
    saved = json.loads(json.dumps(provenance(config, load_inputs(config))))
    commits.append("2")
    assert commit_read() == 2
    monkeypatch.delattr(datasets, "load_dataset")
    commits.clear()
    assert commit_read() == 2
    monkeypatch.setattr("ds_tp.training.inputs.resumed_metadata", lambda _: saved)
    assert commit_read() == 1
