"""The first weights of any causal language model, from files or at random, and the form in which they are exported."""

import cProfile
import hashlib
import json
import pstats
import random
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ds_tp
from ds_tp.hf import file_hashes
from ds_tp.hf.config import build_model, meta_model, model_class_of
from ds_tp.hf.conversion import StoredForm
from ds_tp.hf.empty import cast_buffers, empty_model, load_buffers
from ds_tp.hf.initialization import RandomWeights
from ds_tp.models.weights import PretrainedWeights, open_files, weights_fingerprint
from ds_tp.probe.census import read_census
from ds_tp.sharding.placement import Box
from ds_tp.sharding.random import derive_seed, normal_box
from ds_tp.sharding.source import SAFETENSORS_DTYPES, SafetensorsSource, read_full
from tests.support.families import FAMILIES
from tests.support.tiny import tiny_model
from tests.support.zoo import TYPES, zoo_config

# Stacked experts, a renamed prefix with a tower, a persistent buffer, and an initialisation that is not normal.
CHOSEN = {"mixtral", "mistral3", "deepseek_v3", "mamba", *random.Random(0).sample(TYPES, 2)}
ALL = [name if name in CHOSEN else pytest.param(name, marks=pytest.mark.slow) for name in [*TYPES, "mistral3"]]


def _config(model_type):
    try:
        return zoo_config(model_type)
    except Exception as error:
        if read_census()["types"].get(model_type, {"pp": "untried"})["pp"] != "untried":
            raise  # the census has made a tiny model of this type
        pytest.skip(f"transformers makes no tiny model of this type: {error}")


def _saved(hf_config, folder, **options):
    """A model with noise in all that is stored."""
    model = build_model(hf_config)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in model._keys_to_ignore_on_save:
            tensor.normal_()
    model.save_pretrained(folder, **options)
    return model


def _source(hf_config, folder):
    return PretrainedWeights(open_files(sorted(folder.glob("*.safetensors")), str(folder)), meta_model(hf_config))


def _assert_holds(source, model):
    source.check_complete()
    for name, tensor in model.state_dict().items():
        whole = Box.full(shape := tuple(tensor.shape))
        for box in (whole, Box(whole.rows[len(whole.rows) // 3 :], whole.columns[-3:])):
            assert torch.equal(source.read(name, shape, box), box.of(tensor.contiguous())), name


def _rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ALL)
def test_files_are_read_and_written_as_transformers_does(model_type, tmp_path):
    hf_config = _config(model_type)
    model = _saved(hf_config, tmp_path)
    _assert_holds(source := _source(hf_config, tmp_path), model)
    state = model.state_dict()
    held = {
        name: state[name].to("meta") for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in state
    }
    for transforms in (None, source.transforms):
        form = StoredForm(meta_model(hf_config), held, state.get, transforms)
        written = {key: form.read(key) for key in form.tensors if key not in model._keys_to_ignore_on_save}
        assert_close(written, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ALL)
def test_an_empty_model_and_its_random_weights_are_the_model_s_own(model_type):
    hf_config = _config(model_type)
    torch.manual_seed(0)
    model, other, empty = build_model(hf_config), build_model(hf_config).state_dict(), empty_model(hf_config)
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    assert all(torch.equal(empty.get_buffer(name), buffer) for name, buffer in model.named_non_persistent_buffers())
    weights = RandomWeights(hf_config, seed=0)
    for name, own in model.state_dict().items():
        drawn = read_full(weights, name, tuple(own.shape))
        if torch.equal(own, other[name]):
            assert torch.equal(drawn, own), name
        elif own.numel() >= 256 and own.is_floating_point():
            margin = 8 * own.std() / own.numel() ** 0.5
            assert max(abs(drawn.mean() - own.mean()), abs(drawn.std() - own.std())) < margin, name


@pytest.mark.parametrize("model_type", ["gpt2", "mamba"])
def test_random_weights_do_not_depend_on_what_else_is_read(model_type):
    hf_config = zoo_config(model_type)
    shapes = {name: tuple(tensor.shape) for name, tensor in meta_model(hf_config).state_dict().items()}
    first, second, state = RandomWeights(hf_config, 5), RandomWeights(hf_config, 5), torch.get_rng_state()
    wholes = {name: read_full(first, name, shape) for name, shape in shapes.items()}
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    for name, shape in reversed(shapes.items()):
        box = Box(Box.full(shape).rows[1:], Box.full(shape).columns[-2:])
        assert torch.equal(second.read(name, shape, box), box.of(wholes[name])), name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_the_fused_families_the_weights_that_it_always_has(family):
    model = tiny_model(model_type=family, **FAMILIES[family] | {"pad_token_id": 3})
    weights = RandomWeights(model.config, seed=7)
    for name, parameter in model.named_parameters():
        shape = tuple(parameter.shape)
        if len(shape) == 1:
            expected = torch.full(shape, float(name.endswith(".weight") and family != "gemma3_text"))
        else:
            expected = normal_box(derive_seed(7, name), shape, Box.full(shape)) * model.config.initializer_range
            expected[3] *= "embed_tokens" not in name
        assert torch.equal(read_full(weights, name, shape), expected), name


def test_a_box_reads_only_its_own_experts(tmp_path):
    hf_config = zoo_config("mixtral")
    name, read = "model.layers.0.mlp.experts.gate_up_proj", []
    shape = tuple(_saved(hf_config, tmp_path).get_parameter(name).shape)
    source = _source(hf_config, tmp_path)
    source.files.mapped = lambda key, mapped=source.files.mapped: read.append(key) or mapped(key)
    source.read(name, shape, Box(range(2, 3), range(5)))
    assert read == [f"model.layers.0.block_sparse_moe.experts.2.{matrix}.weight" for matrix in ("w1", "w3")]


@pytest.mark.parametrize(
    ("model_type", "rename"),
    [
        ("gpt2", lambda key: key.removeprefix("transformer.")),
        ("gpt2", lambda key: key.replace("transformer.wte", "lm_head")),
        ("bert", lambda key: key.replace("LayerNorm.weight", "LayerNorm.gamma")),
    ],
    ids=["no prefix", "tied the other way", "legacy"],
)
def test_older_names_are_read(model_type, rename, tmp_path):
    model = _saved(zoo_config(model_type), tmp_path)
    _rewrite(tmp_path, lambda tensors: {rename(key): tensor for key, tensor in tensors.items()})
    _assert_holds(_source(model.config, tmp_path), model)


def test_files_in_the_model_s_own_names_are_read_and_written_so(tmp_path):
    model = _saved(zoo_config("mixtral"), tmp_path, save_original_format=False)
    _assert_holds(source := _source(model.config, tmp_path), model)
    state = model.state_dict()
    assert StoredForm(meta_model(model.config), state, state.get, source.transforms).tensors.keys() == state.keys()


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("lm_head", "has no tensor lm_head.weight"),
        ("experts.1.w3", "lacks part of the tensor model.layers.0.mlp.experts.gate_up_proj"),
        ("experts.1.", "model.layers.0.mlp.experts.gate_up_proj has shape"),
    ],
)
def test_a_tensor_that_the_files_lack_is_an_error(lost, named, tmp_path):
    hf_config = _saved(zoo_config("mixtral"), tmp_path).config
    _rewrite(tmp_path, lambda tensors: {key: tensor for key, tensor in tensors.items() if lost not in key})
    with pytest.raises(ds_tp.UserError, match=named):
        _source(hf_config, tmp_path).check_complete()


def test_quantised_weights_are_refused_even_if_the_config_hides_it(tmp_path):
    hf_config = _saved(zoo_config("mixtral"), tmp_path).config
    _rewrite(tmp_path, lambda tensors: {key: tensor.to(torch.float8_e4m3fn) for key, tensor in tensors.items()})
    source = _source(hf_config, tmp_path)
    with pytest.raises(ds_tp.UserError, match="Start from unquantised weights"):
        read_full(source, "lm_head.weight", source.shapes["lm_head.weight"])
    with pytest.raises(ds_tp.UserError, match="Start from unquantised weights"):
        source.check_complete()  # before any rank starts


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma2"])
def test_buffers_in_bf16_are_those_of_from_pretrained(model_type, tmp_path):
    hf_config = _saved(zoo_config(model_type), tmp_path).config
    model = empty_model(hf_config)
    load_buffers(model, _source(hf_config, tmp_path))
    cast_buffers(model, torch.bfloat16)
    expected = model_class_of(hf_config).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(("field", "count"), [("num_experts", 16), ("num_hidden_layers", 2)])
def test_reading_ten_times_the_tensors_takes_ten_times_the_calls_and_opens_the_file_once(tmp_path, field, count):
    def calls(count):
        sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
        model = tiny_model(model_type="qwen3_moe", **sizes | {field: count})
        model.save_pretrained(tmp_path / str(count))
        with mock.patch("ds_tp.sharding.source.safe_open", wraps=safe_open) as opened, cProfile.Profile() as profile:
            _assert_holds(_source(model.config, tmp_path / str(count)), model)
        assert opened.call_count == 1
        return pstats.Stats(profile).total_calls

    calls(2)  # imports what is needed
    assert calls(10 * count) < 10 * calls(count)


@pytest.mark.parametrize("misalignment", [0, 3])
def test_every_stored_type_is_read_as_the_library_reads_it(tmp_path, misalignment):
    tensors = {name: torch.arange(6.0).view(2, 3).to(dtype) for name, dtype in SAFETENSORS_DTYPES.items()}
    save_file(tensors | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 2)}, file := tmp_path / "file", {"a": "b"})
    stored = file.read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    header = stored[8:end] + b" " * misalignment
    file.write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])
    source = SafetensorsSource([file], "file")
    assert source.shapes.keys() == json.loads(header).keys() - {"__metadata__"}
    for name, expected in load_file(file).items():
        assert (source.mapped(name).dtype, source.mapped(name).tolist()) == (expected.dtype, expected.tolist())


def test_a_tied_head_that_differs_in_its_last_row_is_refused(tmp_path):
    model = tiny_model(tie_word_embeddings=True, vocab_size=5000)
    model.save_pretrained(tmp_path)
    head = model.lm_head.weight.detach().clone()
    _rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": head})
    _assert_holds(_source(model.config, tmp_path), model)
    head[-1, -1] += 1
    _rewrite(tmp_path, lambda tensors: tensors | {"lm_head.weight": head})
    with pytest.raises(ds_tp.UserError, match="ties its embeddings but stores a different"):
        _source(model.config, tmp_path)


def test_the_fingerprint_shows_the_last_element_and_reads_a_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "default_cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(file_hashes, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(file_hashes, "_read_hash", reads := mock.Mock(wraps=file_hashes._read_hash))
    model, settings = tiny_model(), ds_tp.ModelConfig(name_or_path=tmp_path)
    model.save_pretrained(tmp_path)
    first = weights_fingerprint(settings)
    assert weights_fingerprint(settings) == first and reads.call_count == 1

    (tmp_path / "blobs").mkdir()  # as in the hub's cache
    file = tmp_path / "model.safetensors"
    file.symlink_to(file.rename(tmp_path / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()))
    assert weights_fingerprint(settings) == first and reads.call_count == 1

    file.unlink()
    model.lm_head.weight.detach()[-1, -1] += 1
    model.save_pretrained(tmp_path)
    assert weights_fingerprint(settings) != first
