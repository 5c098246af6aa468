"""Reading quantised checkpoints, against transformers' and bitsandbytes' decoders."""

import json
import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ds_tp
from ds_tp.config import ModelConfig
from ds_tp.hf.config import is_tested, read_hf_config
from ds_tp.models.packing import expected_packings
from ds_tp.models.weights import initial_weights
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import read_full
from tests.support.experts import MOE
from tests.support.quantized import GPT_OSS, as_it_ships, import_bitsandbytes, in_nf4, to_fp8, to_mxfp4, to_nf4
from tests.support.tiny import SHAPE, tiny_model

QWEN3_MOE = MOE | {"model_type": "qwen3_moe", "moe_intermediate_size": 32}
GPT2 = {"model_type": "gpt2", "n_inner": 32}
WIDE = {"hidden_size": 128, "intermediate_size": 192}  # more than one block of blocks, in double quantisation
SOURCES = {
    "fp8": ({}, to_fp8),
    "fp8 with one scale": ({}, partial(to_fp8, block=None)),
    "fp8 experts": (QWEN3_MOE, partial(to_fp8, block=(8, 16))),
    "fp8 with fp4 experts": (QWEN3_MOE, partial(to_fp8, block=(8, 16), as_deepseek_v4=True)),
    "mxfp4": (GPT_OSS, to_mxfp4),
    "nf4 across rows": ({}, to_nf4),
    "nf4 twice": (WIDE, partial(to_nf4, bnb_4bit_use_double_quant=True)),
    "nf4 stored as bf16": (WIDE, partial(to_nf4, bnb_4bit_quant_storage="bfloat16")),
    "nf4 transposed": (GPT2, to_nf4),
}


def _saved(folder, **fields):
    tiny_model(**fields).save_pretrained(folder / "model")
    return folder / "model"


def _source(folder, **settings):
    settings = ModelConfig(name_or_path=folder, lora={}, **settings)
    return initial_weights(settings, read_hf_config(settings), 0, check=True)


def _decoded_by_its_makers(model):
    """bitsandbytes holds GPT-2's matrices transposed."""
    tensors = {}
    for name, parameter in model.named_parameters():
        if state := getattr(parameter, "quant_state", None):
            parameter = import_bitsandbytes().functional.dequantize_4bit(parameter.data, state)
            parameter = parameter.T if model.config.model_type == "gpt2" else parameter
        tensors[name] = parameter.detach().contiguous()
    return tensors


def _assert_holds(source, expected):
    """Each tensor in full and in boxes that cut its blocks, both decoded and packed."""
    draw = random.Random(0)
    for name, tensor in expected.items():
        forms = [tensor]
        if packing := source.packings.get(name):
            forms.append(blocks := read_full(source, name, packing.packed_shape))
            values = packing.format.decode(blocks.flatten(0, -3), range(packing.matrix[1]), torch.float32)
            assert torch.equal(values, (tensor.mT if packing.is_transposed else tensor).flatten(0, -2)), name
        for full in forms:
            shape = tuple(full.shape)
            part = Box(*(range(*sorted(draw.sample(range(len(span) + 1), 2))) for span in Box.full(shape)))
            for box in (Box.full(shape), part):
                assert_close(source.read(name, shape, box), box.of(full), rtol=0, atol=0, msg=f"{name} {box}")


@pytest.mark.parametrize("name", SOURCES)
def test_any_box_of_a_checkpoint_is_what_its_makers_decode(tmp_path, name):
    fields, quantize = SOURCES[name]
    quantize(folder := _saved(tmp_path, **fields))
    source = _source(folder)
    assert len(source.packings) >= 4
    _assert_holds(source, _decoded_by_its_makers(as_it_ships(folder)))
    if "fp4 experts" not in name:  # the planner goes by the config, which says nothing of those here
        settings = ModelConfig(name_or_path=folder, lora={})
        assert expected_packings(settings, read_hf_config(settings)) == source.packings


def test_fp8_takes_the_size_of_its_blocks_from_the_config(tmp_path):
    """44 rows in blocks of 24 have a grid of two, from which transformers would infer blocks of 22."""
    values = to_fp8(folder := _saved(tmp_path), block=(24, 24))
    _assert_holds(_source(folder), values)
    with pytest.raises(ds_tp.UserError, match=r"blocks of 8 x 8 need \(.*weight_block_size"):
        _source(folder, overrides={"quantization_config": {"weight_block_size": [8, 8]}})


@pytest.mark.parametrize("fields", [{}, WIDE | {"tie_word_embeddings": True}, GPT2], ids=["narrow", "wide", "gpt2"])
def test_quantize_rounds_the_same_weights_to_the_same_values_as_bitsandbytes(tmp_path, fields):
    folder = _saved(tmp_path, **fields)
    _assert_holds(_source(folder, quantize="nf4"), _decoded_by_its_makers(in_nf4(folder)))


@pytest.mark.parametrize("fields", [MOE, GPT_OSS], ids=["experts", "transposed experts"])
def test_quantize_rounds_each_expert_as_a_linear_layer(tmp_path, fields):
    functional, source = import_bitsandbytes().functional, _source(_saved(tmp_path, **fields), quantize="nf4")

    def rounded(matrix):
        if fields is GPT_OSS:
            matrix = matrix.T.contiguous()
        matrix = functional.dequantize_4bit(*functional.quantize_4bit(matrix, quant_type="nf4"))
        return matrix.T if fields is GPT_OSS else matrix

    stacks = {name: each.detach() for name, each in tiny_model(**fields).named_parameters() if each.ndim == 3}
    assert len(stacks) == 4
    _assert_holds(source, {name: torch.stack([*map(rounded, stack)]) for name, stack in stacks.items()})


@pytest.mark.parametrize(("method", "error"), [("fp8", 0.04), ("mxfp4", 0.15)])
def test_random_weights_are_rounded_as_the_config_says(method, error):
    fields = SHAPE | GPT_OSS | {"quantization_config": {"quant_method": method}}
    rounded, plain = (ds_tp.open_model(ModelConfig(overrides=fields, lora=lora))[1] for lora in ({}, None))
    name = "model.layers.0.mlp.experts.down_proj"
    ours, drawn = (read_full(source, name, rounded.packings[name].shape) for source in (rounded, plain))
    assert error / 4 < (ours - drawn).norm() / drawn.norm() < error


@pytest.mark.parametrize(
    ("block", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq"),
        ({"quant_method": "compressed-tensors"}, "quantised with compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "quantised with bitsandbytes int8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantised with bitsandbytes fp4"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size is"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, block, named):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"quantization_config": block}))
    with pytest.raises(ds_tp.UserError, match=named):
        read_hf_config(ModelConfig(name_or_path=tmp_path))
    assert is_tested(read_hf_config(ModelConfig(name_or_path=tmp_path, overrides={"quantization_config": None})))


def test_what_cannot_take_effect_is_refused(tmp_path):
    to_fp8(folder := _saved(tmp_path))
    with pytest.raises(ds_tp.UserError, match=r"model\.quantize.*add model\.lora"):
        ModelConfig(name_or_path=folder, quantize="nf4")
    with pytest.raises(ds_tp.UserError, match="quantised already, as fp8"):
        _source(folder, quantize="nf4")
    with pytest.raises(ds_tp.UserError, match="no plain linear layers"):
        ds_tp.open_model(
            ModelConfig(overrides={"model_type": "falcon", "num_hidden_layers": 1}, lora={}, quantize="nf4")
        )
    tensors = load_file(folder / "model.safetensors")
    save_file({key: each.clone() for key, each in tensors.items() if "scale" not in key}, folder / "model.safetensors")
    with pytest.raises(ds_tp.UserError, match="with no scales"):
        _source(folder)
