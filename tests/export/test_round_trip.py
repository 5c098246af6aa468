"""From a config to `from_pretrained`, for models beyond the first families: train, resume in another layout, export."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ds_tp
from ds_tp.hf.config import build_model, model_class_of, read_hf_config
from ds_tp.models.reference import per_document_loss
from ds_tp.models.weights import initial_weights
from ds_tp.probe.trial import randomized
from ds_tp.verification.reference import untouched_model
from tests.support.census_export import export_problem
from tests.support.experts import NAMED
from tests.support.exports import exported
from tests.support.plugin_model import TemperedConfig
from tests.support.ranks import SHARED
from tests.support.tiny import (
    column,
    deepspeed_config,
    describe,
    make_workspace,
    random_samples,
    read_rows,
    relative_error,
    run_config,
    shared_context,
    train_on_ranks,
)
from tests.support.zoo import TOKENS, zoo_config, zoo_model

SGD = {"data.shuffle": False, "deepspeed.optimizer": {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.5}}}
TOWERS = ("vision_tower", "multi_modal_projector")
slow = pytest.mark.slow


def _workspace(folder, model):
    model.save_pretrained(folder / "model")
    samples = random_samples(16, 24, vocab=TOKENS, documents=0.1, masked=0.2)
    rows = (json.dumps({name: field[row].tolist() for name, field in samples.items()}) for row in range(16))
    (folder / "data.jsonl").write_text("\n".join(rows))
    return folder


def _train_untouched(config):
    hf_config = read_hf_config(config.model)
    model = untouched_model(config.model, hf_config, initial_weights(config.model, hf_config, config.train.seed))
    optimizer = torch.optim.SGD(model.train().parameters(), **config.deepspeed["optimizer"]["params"])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rows, losses, norms = read_rows(Path(config.data.path)), [], []
    for step in range(2):
        optimizer.zero_grad()
        losses.append(per_document_loss(model, {name: field.split(8)[step] for name, field in rows.items()}).item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
    return model, before, losses + norms


def _check_round_trip(folder, first, second, *export_flags, **changes):
    train_on_ranks(run_config(folder, folder / "run", first, zero=1, steps=1, **SGD | changes))
    config = run_config(folder, folder / "run", second, zero=0 if "pp" in second else 3, steps=2, **SGD | changes)
    metrics = train_on_ranks(config)
    expected, before, numbers = _train_untouched(config)
    assert column(metrics, "loss") + column(metrics, "grad_norm") == pytest.approx(numbers, rel=1e-4)

    out = exported(folder / "run", folder / "out", *export_flags)
    source, written = (load_file(path / "model.safetensors") for path in (folder / "model", out))
    assert {key: tensor.shape for key, tensor in written.items()} == {
        key: tensor.shape for key, tensor in source.items()
    }
    loaded = model_class_of(expected.config).from_pretrained(out).state_dict()
    for name, after in expected.state_dict().items():
        if torch.equal(after, before[name]):
            assert torch.equal(loaded[name], after), name
        else:
            assert relative_error(loaded[name] - before[name], after - before[name]) < 1e-3, name


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("gpt2", {"tp": 2}, {"pp": 2}),
        pytest.param("phi3", {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}, {"dp": 2}, marks=slow),
        ("mixtral", {"tp": 2, "ep": 2}, {"dp": 2}),
        *(pytest.param(name, {"dp": 2, "ep": 2}, {"tp": 2, "dp": 2, "ep": 4}, marks=slow) for name in NAMED),
        pytest.param("deepseek_v3", {"pp": 2}, {"tp": 2, "dp": 2, "ep": 2}, marks=slow),
        pytest.param("gemma3", {"tp": 2}, {"pp": 2, "cp": 2}, marks=slow),
        pytest.param("mistral3", {"pp": 2}, {"tp": 2, "dp": 2}, marks=slow),
    ],
)
def test_a_pretrained_model_comes_back_as_one_process_trains_it(model_type, first, second, tmp_path):
    model = zoo_model(model_type)
    for bias in (buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")):
        bias.normal_(std=0.1)
    _check_round_trip(_workspace(tmp_path, model), first, second)


@slow
@pytest.mark.parametrize("model_type", ["gpt2", "mamba", "gemma3", "qwen3_5", "qwen3_moe"])
def test_so_does_a_random_one(model_type, tmp_path):
    # At a lower rate, the last bit of Qwen3.5's `dt_bias`, which starts at 1, is over a thousandth of its update.
    changes = {"model.init": "random", "deepspeed.optimizer": {"type": "SGD", "params": {"lr": 2.0, "momentum": 0.5}}}
    _check_round_trip(_workspace(tmp_path, zoo_model(model_type)), {"tp": 2}, {"dp": 2}, **changes)


@slow
def test_so_does_a_plugin_s(tmp_path):
    fields = {name: value for name, value in zoo_config("gpt2").to_dict().items() if name != "model_type"}
    folder, plugin = (
        _workspace(tmp_path, randomized(build_model(TemperedConfig(**fields)))),
        "tests.support.plugin_model",
    )
    changes = {"model.plugins": [plugin], "model.overrides": {"logit_divisor": 3.0}}
    _check_round_trip(folder, {"tp": 2}, {"dp": 2}, "--plugin", plugin, **changes)


def test_towers_come_back_bit_for_bit_from_a_bf16_run(tmp_path):
    folder = _workspace(tmp_path, zoo_model("mistral3"))
    train_on_ranks(run_config(folder, folder / "run", {"tp": 2}, zero=1, steps=1, **{"deepspeed.bf16.enabled": True}))
    out = exported(folder / "run", folder / "out")
    source, written = (load_file(path / "model.safetensors") for path in (folder / "model", out))
    unchanged = {key for key, tensor in source.items() if torch.equal(written[key], tensor)}
    assert unchanged == {key for key in source if key.startswith(TOWERS)}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_so_do_frozen_weights_and_routing_biases_that_are_parameters(tmp_path, precision):
    experts = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8}
    folder = make_workspace(tmp_path, model_type="ernie4_5_moe", **experts)
    source = load_file(file := folder / "model" / "model.safetensors")
    source[bias := "model.layers.1.mlp.moe_statics.e_score_correction_bias"].normal_()
    save_file(source, file)
    changes = {f"deepspeed.{precision}.enabled": True, "model.freeze": ["model.norm.weight"]}
    train_on_ranks(run_config(folder, folder / "run", zero=1, steps=1, **changes))
    written = load_file(exported(folder / "run", folder / "out") / "model.safetensors")
    assert all(torch.equal(written[key], source[key]) for key in (bias, "model.norm.weight"))


@pytest.mark.parametrize(
    ("changes", "copied"),
    [({}, 2), ({"model.overrides": {"rms_norm_eps": 1e-3}}, 1), ({"model.init": "random"}, 0)],
    ids=describe,
)
def test_what_the_model_does_not_load_is_copied_where_it_still_fits(tmp_path, changes, copied):
    folder = make_workspace(tmp_path, model_type="qwen3_5_text", layer_types=["full_attention"] * 2)
    source = load_file(file := folder / "model" / "model.safetensors")
    extra = {"mtp.fc.weight": torch.randn(4, 8).bfloat16(), "model.layers.2.stray": torch.ones(1)}
    save_file(source | extra, file)
    train_on_ranks(run_config(folder, folder / "run", steps=1, **changes))
    written = load_file(exported(folder / "run", folder / "out") / "model.safetensors")
    assert_close({key: written[key] for key in written.keys() - source}, dict(list(extra.items())[:copied]))


def test_an_export_has_the_source_s_own_names_and_types(tmp_path):
    """This source leaves out the prefix, stores its tied head too, and has tensors of three types."""
    folder = _workspace(tmp_path, zoo_model("gpt2"))
    stored = load_file(file := folder / "model" / "model.safetensors")
    source = {
        key.removeprefix("transformer."): each.bfloat16() if each.ndim > 1 else each for key, each in stored.items()
    }
    source |= {"lm_head.weight": source["wte.weight"].clone(), "ln_f.bias": source["ln_f.bias"].half()}
    save_file(source, file)
    frozen = ["wpe.weight", "ln_f.bias", "ln_f.weight"]
    train_on_ranks(
        run_config(folder, folder / "run", steps=1, **SGD, **{"model.freeze": [f"*.{key}" for key in frozen]})
    )
    written = load_file(exported(folder / "run", folder / "out") / "model.safetensors")
    assert {key: each.dtype for key, each in written.items()} == {key: each.dtype for key, each in source.items()}
    assert sorted(key for key, each in source.items() if torch.equal(written[key], each)) == sorted(frozen)
    assert torch.equal(written["lm_head.weight"], written["wte.weight"])


@pytest.mark.parametrize("model_type", ["marian", "qwen3_5_moe"])
def test_a_sample_of_the_census_of_exports(model_type):
    assert export_problem(zoo_config(model_type)) is None


def _buffers_held(folder):
    context = shared_context({"pp": 2})
    model, weights = ds_tp.open_model(str(folder))
    config = deepspeed_config(bf16={"enabled": True})
    ds_tp.initialize(ds_tp.parallelize(model, context), context, config, weights=weights)
    return {name: buffer for name, buffer in model.named_buffers() if ".layers." in name}


@slow
def test_each_stage_loads_its_own_routing_biases_in_fp32(tmp_path):
    model = zoo_model("deepseek_v3", first_k_dense_replace=0)
    biases = {name: buffer.normal_() for name, buffer in model.named_buffers() if ".layers." in name}
    model.save_pretrained(tmp_path)
    first, last = SHARED.run(2, _buffers_held, tmp_path)
    assert first
    assert not first.keys() & last.keys()
    assert_close(first | last, biases, rtol=0, atol=0)
