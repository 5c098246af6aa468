"""What checkpoint format 2 adds: buffers, and the config of a transformers model."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint.manifest import BUFFERS, read_manifest
from ds_tp.hf.config import hf_config_from
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, random_samples, shared_context, tiny_model

FORMAT_2 = Path(__file__).parents[1] / "stored" / "checkpoint-format-2"
SGD = {"type": "SGD", "params": {"lr": 0.1}}


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.register_buffer("mask", torch.zeros(2, 3, dtype=torch.bool).T)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)


def own_engine(layout, zero=0, bf16=False, block=Block):
    context = shared_context(layout)
    torch.manual_seed(0)
    blocks = [block().to(torch.bfloat16 if bf16 else torch.float32) for _ in range(2)]
    model = ds_tp.pipeline_module(blocks, context, nn.MSELoss()) if layout.get("pp") else nn.Sequential(*blocks)
    settings = deepspeed_config(zero, 8, 1, optimizer=SGD, bf16={"enabled": bf16})
    return ds_tp.initialize(model, context, settings)


def buffers_of(engine):
    return {name: buffer.clone() for name, buffer in engine.module.named_buffers()}


def _train_and_save(layout, zero, bf16, folder):
    engine = own_engine(layout, zero, bf16)
    rank = engine.parallel_context.rank
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(rank)).to(next(engine.parameters()).dtype)
    if layout.get("pp"):
        engine.train_batch(iter([(inputs, inputs)]))
    else:
        engine.backward(engine(inputs).square().mean())
        engine.step()
    for block in engine.module.children():
        if isinstance(block, Block):
            block.mask[1, 1], block.scratch[0] = True, 1
            block.count += 2**40 + 1  # which no float32 holds
    ds_tp.save_checkpoint(engine, folder, {"own": 1})
    return buffers_of(engine)


def _load(layout, zero, bf16, folder):
    engine = own_engine(layout, zero, bf16)
    assert ds_tp.load_checkpoint(engine, folder) == {"own": 1}
    return buffers_of(engine)


@pytest.mark.parametrize(
    ("layout", "zero", "bf16"), [({"dp": 2}, 3, False), ({"tp": 2}, 1, True), ({"pp": 2}, 0, False)], ids=str
)
def test_each_rank_gets_its_own_buffers_back_and_another_layout_the_first_ranks(tmp_path, layout, zero, bf16):
    case = zero, bf16, tmp_path / "saved"
    saved = SHARED.run(2, _train_and_save, layout, *case)
    saved = [{name: value * 0 if "scratch" in name else value for name, value in own.items()} for own in saved]
    assert not torch.equal(
        saved[0]["0.1.running_mean"], saved[1]["1.1.running_mean" if "pp" in layout else "0.1.running_mean"]
    )
    torch.testing.assert_close(SHARED.run(2, _load, layout, *case), saved, rtol=0, atol=0)
    first = saved[1] | saved[0]
    torch.testing.assert_close(SHARED.run(1, _load, {}, *case)[0], first, rtol=0, atol=0)


def _with_slopes(layout, size, folder, save=False):
    def block():
        layer = nn.Linear(4, 4)
        layer.register_buffer("slopes", None if size is None else torch.full((size,), float(save)))
        return layer

    engine = own_engine(layout, block=block)
    if save:
        return ds_tp.save_checkpoint(engine, folder)
    with warnings.catch_warnings(record=True) as caught:
        try:
            ds_tp.load_checkpoint(engine, folder)
        except ds_tp.UserError as error:
            return str(error)
    return str(caught[0].message)


def test_equal_copies_are_stored_once_and_a_buffer_that_does_not_fit_is_named(tmp_path):
    folder = tmp_path / "saved"
    SHARED.run(2, _with_slopes, {"tp": 2}, 2, folder, save=True)
    assert read_manifest(folder).files_holding(BUFFERS) == ["buffers-00000-0.safetensors"]
    assert "0.slopes has shape (2,)" in SHARED.run(2, _with_slopes, {"tp": 2}, 3, folder)[1]
    assert "holds 0.slopes, which the model lacks" in SHARED.run(1, _with_slopes, {}, None, folder)[0]
    assert "It was saved at tp 2, and is not restored" in SHARED.run(1, _with_slopes, {}, 4, folder)[0]


def _save_from_an_own_loop(layout, source, folder):
    context = shared_context(layout)
    model = AutoModelForCausalLM.from_pretrained(source)
    settings = deepspeed_config(optimizer=SGD)
    ds_tp.save_checkpoint(ds_tp.initialize(ds_tp.parallelize(model, context), context, settings), folder)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_an_own_loops_checkpoint_holds_the_whole_models_config(workspace, tmp_path, layout):
    SHARED.run(2, _save_from_an_own_loop, layout, workspace / "model", tmp_path / "saved")
    manifest = read_manifest(tmp_path / "saved")
    hf_config = hf_config_from(manifest.hf_config)
    assert (hf_config.num_hidden_layers, hf_config.num_attention_heads, hf_config.vocab_size) == (2, 4, 101)
    assert (manifest.hf_config["_name_or_path"], manifest.metadata) == (str(workspace / "model"), {})


def stored_model_engine():
    """The model of the stored sample, which dp rank `r` of 2 saved with `seen` at `2**40 + r`."""
    context = shared_context({"dp": 2})
    sizes = {"vocab_size": 11, "hidden_size": 4, "intermediate_size": 4, "head_dim": 2, "num_hidden_layers": 1}
    model = ds_tp.parallelize(tiny_model(**sizes), context)
    model.register_buffer("seen", torch.tensor(0))
    return ds_tp.initialize(model, context, deepspeed_config(optimizer={"type": "AdamW", "params": {"lr": 1e-2}}))


def _two_steps_from_the_stored_sample():
    engine = stored_model_engine()
    metadata = ds_tp.load_checkpoint(engine, FORMAT_2)
    losses = [float(ds_tp.train_step(engine, random_samples(4, 8, vocab=11)).loss) for _ in range(2)]
    return int(engine.module.seen), engine.global_steps, losses, metadata["next_losses"]


def test_the_stored_checkpoint_of_format_2_opens():
    for rank, (seen, step, losses, expected) in enumerate(SHARED.run(2, _two_steps_from_the_stored_sample)):
        assert (seen, step, losses) == (2**40 + rank, 4, pytest.approx(expected, rel=1e-5))
    assert hf_config_from(read_manifest(FORMAT_2).hf_config).vocab_size == 11
