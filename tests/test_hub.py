"""Hub models, against a stand-in hub that counts requests."""

import json
import os
import shutil
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ds_tp
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import list_checkpoints
from ds_tp.cli import main
from ds_tp.data import load_tokenizer
from ds_tp.data.encode.tokenizer import tokenizer_stamp
from ds_tp.generation.source import open_source
from ds_tp.hub import config_folder, processor_files
from ds_tp.sharding.placement import Box
from ds_tp.training.preflight import preflight
from ds_tp.verification.rank import _verify
from tests.support.exports import save_as_bin
from tests.support.ranks import run_ranks
from tests.support.stand_in_hub import serving
from tests.support.tiny import column, read_metrics, run_config, tiny_model, train

NAME = "lab/tiny"
WORDS = ["<eos>", "<unk>", "one", "two", "three"]
COPIES = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/tokenizer.json", "README.md"], b"copy")


@contextmanager
def node(url, cache):
    """What HF_ENDPOINT and HF_HUB_CACHE would set, had the libraries not been imported already."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(constants, HF_HUB_OFFLINE=False, **settings))
        stack.enter_context(mock.patch("huggingface_hub.hf_api.api.endpoint", url))
        stack.enter_context(mock.patch("transformers.utils.hub._hf_api", None, create=True))
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model in several shards, with a generation config and a tokenizer."""
    folder = tmp_path_factory.mktemp("published")
    model = tiny_model()
    model.generation_config.eos_token_id = 7
    model.save_pretrained(folder, max_shard_size="40KB")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template="x").save_pretrained(folder)
    assert len(list(folder.glob("*.safetensors"))) > 1
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def pauses(monkeypatch):
    """Those of huggingface_hub's backoff, which are recorded and not taken."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock := mock.Mock(wraps=time, sleep=mock.Mock()))
    return clock.sleep


@pytest.fixture
def hub(files, tmp_path, pauses):
    with serving() as hub, node(hub.url, tmp_path / "hf"):
        hub.publish(NAME, files | COPIES)
        yield hub


@pytest.fixture
def config(tmp_path):
    (tmp_path / "text.txt").write_text("one two three two " * 100)
    changes = {"model.name_or_path": NAME, "data.path": tmp_path / "text.txt"}
    return run_config(tmp_path, tmp_path / "run", {"tp": 2}, steps=1, **changes).resolved()


def without(files, *parts):
    return {name: data for name, data in files.items() if not any(part in name for part in parts)}


def _train_on_nodes(config, url, caches):
    with node(url, caches[int(os.environ["RANK"])]):
        train(config)


def test_after_preflight_nothing_asks_the_hub_and_the_records_keep_the_name(hub, files, config, tmp_path):
    preflight(config)
    assert sorted(hub.downloads) == sorted(files)
    hub.status, hub.requests = 401, []
    run_ranks(2, _train_on_nodes, config, hub.url, [tmp_path / "hf"] * 2)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert hub.requests == []
    saved = read_manifest(list_checkpoints(tmp_path / "run")[-1]).metadata
    assert saved["config"]["model"]["name_or_path"] == saved["tokenizer"] == NAME
    assert saved["generation"]["eos_token_id"] == 7
    assert load_tokenizer(str(tmp_path / "out")).chat_template == "x"
    records = [json.dumps(saved), *(path.read_text() for path in tmp_path.glob("[ro]*/*.json"))]
    assert not [record for record in records if "snapshots" in record]

    hub.status, hub.downloads = None, []
    shutil.rmtree(tmp_path / "hf")
    preflight(config.updated({"train.steps": 2}))  # a resume
    assert sorted(hub.downloads) == sorted(without(files, "safetensors"))


def test_with_no_preflight_each_cache_downloads_once(hub, files, config, tmp_path):
    caches = [tmp_path / "hf", tmp_path / "hf", tmp_path / "other node"]
    run_ranks(3, _train_on_nodes, config.updated({"parallelism.tp": 3}), hub.url, caches)
    assert column(read_metrics(tmp_path / "run"), "step") == [1]
    weights = [name for name in files if "safetensors" in name]
    assert sorted(name for name in hub.downloads if "safetensors" in name) == sorted(2 * weights)


def _verify_on_a_node(config, url, cache, report):
    with node(url, cache):
        _verify(config, 1, 1e-4, report)


def test_verify_downloads_before_its_ranks_start(hub, config, tmp_path, monkeypatch):
    def launch(module, config, ranks, arguments):
        hub.status, hub.requests = 503, []
        run_ranks(2, _verify_on_a_node, config, hub.url, tmp_path / "hf", tmp_path / "report.txt")

    monkeypatch.setattr("ds_tp.launch.launcher.launch_with_config", launch)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    assert main(["verify", str(tmp_path / "config.json")]) == 0
    assert "PASSED" in (tmp_path / "report.txt").read_text()
    assert hub.requests == []


def test_a_processor_comes_with_the_weights_or_when_an_export_asks(hub, files, config):
    hub.publish(NAME, files | {"processor_config.json": b"{}"})
    preflight(config.updated({"model.init": "random"}))
    assert processor_files(NAME) == []
    (file,) = processor_files(NAME, download=True)
    file.unlink()
    preflight(config)
    assert processor_files(NAME) == [file]


def test_random_weights_need_no_download(hub, files, config):
    preflight(config.updated({"model.init": "random"}))
    assert sorted(hub.downloads) == sorted(without(files, "safetensors"))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_model_with_only_bin_files_is_downloaded_once(hub, tmp_path, shards):
    model = tiny_model()
    published = {path.name: path.read_bytes() for path in save_as_bin(model, tmp_path / "bin", shards).iterdir()}
    hub.publish("lab/pickled", published | {"training_args.bin": b"not weights"})
    ds_tp.open_model("lab/pickled")
    assert sorted(hub.downloads) == sorted(published)
    hub.status, hub.requests = 503, []
    head = ds_tp.open_model("lab/pickled")[1].read("lm_head.weight", (101, 32), Box.full((101, 32)))
    assert torch.equal(head, model.lm_head.weight) and hub.requests == []


def by_transformers():
    AutoModelForCausalLM.from_pretrained(NAME)
    AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize(
    "fill", [by_transformers, lambda: snapshot_download(NAME)], ids=["transformers", "hf download"]
)
@pytest.mark.parametrize("lacking", [(), ("generation_config",)], ids=["whole", "no generation config"])
def test_a_cache_that_others_filled_is_used_as_it_is(hub, files, config, fill, lacking):
    hub.publish(NAME, without(files, *lacking) | {"vocab.txt": b"which transformers does not fetch"})
    fill()
    hub.status, hub.requests, stamp = 503, [], tokenizer_stamp(NAME)
    preflight(config)
    assert ds_tp.open_model(NAME)[1].shapes["lm_head.weight"] == (101, 32)
    assert open_source(NAME, []).eos_ids == ([] if lacking else [7])
    assert hub.requests == []
    assert tokenizer_stamp(NAME) == stamp  # part of the token cache's key


def test_the_hub_is_asked_only_once_for_what_a_model_lacks(hub, files, config):
    hub.publish(NAME, without(files, "generation_config", "token", "template"))
    hub.publish("lab/only-words", {name: files[name] for name in ("tokenizer.json", "tokenizer_config.json")})
    for _ in range(2):
        hub.requests = []
        preflight(config.updated({"model.init": "random", "model.tokenizer": "lab/only-words"}))
        assert load_tokenizer("lab/only-words").encode("two one") == [3, 2]
    assert hub.requests == []


def test_later_downloads_are_of_the_revision_that_the_cache_holds(hub, files, config):
    preflight(config.updated({"model.init": "random"}))
    hub.publish(NAME, dict.fromkeys(files, b"a newer revision"))
    assert ds_tp.open_model(NAME)[1].shapes["lm_head.weight"] == (101, 32)


@pytest.mark.parametrize("part", ["chat_template", "model-00002"])
def test_a_download_that_was_cut_short_is_finished(hub, files, config, part):
    hub.withheld = next(name for name in files if part in name)
    with pytest.raises(ds_tp.UserError, match="could not be downloaded"):
        preflight(config)
    hub.withheld = None
    preflight(config)
    assert sorted(hub.downloads) == sorted(files)


def test_a_tokenizer_that_transformers_corrects_by_its_name_is_still_corrected(hub, files):
    name = "deepseek-ai/deepseek-coder-tiny"
    hub.publish(name, files | {"tokenizer_config.json": b'{"tokenizer_class": "LlamaTokenizer"}'})
    assert load_tokenizer(name).encode("two one") == AutoTokenizer.from_pretrained(name).encode("two one") == [3, 2]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        (NAME, 401, "its config.json is not in .* and could not be downloaded: 401.*\n.*HF_TOKEN"),
        (NAME, 429, "(?s)could not be downloaded: .*429.*kept limiting the rate"),
        (NAME, 503, "(?s)could not be downloaded: .*503.*kept failing. Try again later"),
        ("lab/unknown", None, "could not be downloaded: 404"),
        ("/no/such/folder", None, "is neither a folder nor a hub name"),
        ("lab/no-weights", None, "has no model.safetensors or pytorch_model.bin"),
        ("lab/empty", None, "has no config.json"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused(hub, files, name, status, message):
    hub.publish("lab/no-weights", without(files, "safetensors") | without(COPIES, ".bin"))
    hub.publish("lab/empty", COPIES)
    hub.status = status
    with pytest.raises(ds_tp.UserError, match=message):
        ds_tp.open_model(name)
    assert not set(hub.downloads) & set(COPIES)


@pytest.mark.parametrize("fault", [429, 503, "silence"])
def test_a_passing_fault_in_any_request_is_retried(hub, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    # The requests are for the listing, the revision, the tree and the file. Only the first has a short timeout.
    for number in range(1 if fault == "silence" else 4):
        shutil.rmtree(tmp_path / "hf", ignore_errors=True)
        hub.requests, hub.faults = [], {number: fault, number + 1: 502}
        assert (config_folder(NAME) / "config.json").is_file()
        assert number not in hub.faults


def test_offline_mode_takes_the_cache_as_it_is(hub, monkeypatch):
    snapshot_download(NAME, allow_patterns="config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = []
    assert ds_tp.open_model(ds_tp.ModelConfig(name_or_path=NAME, init="random"))[0].config.vocab_size == 101
    with pytest.raises(ds_tp.UserError, match="HF_HUB_OFFLINE is set"):
        ds_tp.open_model("lab/unknown")
    assert hub.requests == []


def test_a_cached_tokenizer_with_no_config_opens_at_once_while_the_hub_is_down(hub, files, pauses):
    hub.publish(NAME, {name: data for name, data in files.items() if name.startswith("tokenizer")})
    snapshot_download(NAME)
    hub.status = 503
    assert len(load_tokenizer(NAME)) > 1
    pauses.assert_not_called()
