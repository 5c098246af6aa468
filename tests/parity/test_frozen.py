"""Pipelines with frozen weights, against one untouched process."""

import pytest
import torch
from torch import nn

import ds_tp
from tests.support.ranks import SHARED
from tests.support.tiny import (
    deepspeed_config,
    describe,
    random_samples,
    relative_error,
    shared_context,
    stored,
    tiny_model,
    world_of,
)

SGD = {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.9}}
# Of two stages, the first holds the embedding and layer 0.
FROZEN = {
    "embedding": ("embed_tokens",),
    "first stage": ("embed_tokens", "layers.0."),
    "last stage": ("embed_tokens", "layers.1.", "model.norm"),
}


def frozen_model(frozen):
    model = tiny_model(tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16().float()  # so that both precisions start alike
        parameter.requires_grad = not any(part in name for part in FROZEN[frozen])
    return model


def _train(layout, zero, bf16, frozen, folder):
    context = shared_context(layout)
    model = ds_tp.parallelize(frozen_model(frozen), context)
    trains = any(parameter.requires_grad for parameter in model.parameters())
    settings = deepspeed_config(zero, 2 // context.data_parallel_size, optimizer=SGD, bf16={"enabled": bf16})
    engine = ds_tp.initialize(model, context, settings)
    results = []
    for step in range(2):
        samples = random_samples(4, 8, step)["input_ids"].chunk(context.data_parallel_size)[context.dp_rank]
        results += map(float, ds_tp.train_step(engine, {"input_ids": samples}))
        ds_tp.save_checkpoint(engine, folder / str(step))
        ds_tp.load_checkpoint(engine, folder / str(step))
    return trains, results


@pytest.mark.parametrize(
    ("layout", "zero", "bf16", "frozen"),
    [
        *[({"pp": 2}, zero, True, "embedding") for zero in (0, 1)],
        *[({"pp": 2}, zero, bf16, "first stage") for zero in (0, 1) for bf16 in (False, True)],
        *[({"pp": 2}, zero, bool(zero), "last stage") for zero in (0, 1)],
        ({"pp": 2, "dp": 2}, 1, False, "first stage"),
    ],
    ids=describe,
)
def test_a_pipeline_trains_what_is_not_frozen(tmp_path, layout, zero, bf16, frozen):
    trains, results = zip(*SHARED.run(world_of(layout), _train, layout, zero, bf16, frozen, tmp_path), strict=True)
    assert (trains[0], trains[-1]) == (frozen != "first stage", frozen != "last stage")
    model, start, expected = frozen_model(frozen), frozen_model(frozen).state_dict(), []
    optimizer = torch.optim.SGD(model.parameters(), **SGD["params"])
    for step in range(2):
        input_ids = random_samples(4, 8, step)["input_ids"]
        optimizer.zero_grad()
        (loss := model(input_ids, labels=input_ids).loss).backward()
        expected += loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.step()
    tolerance, weights = 5e-2 if bf16 else 1e-4, stored(tmp_path / "1")
    assert results[0] == pytest.approx(expected, rel=tolerance)
    assert weights.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert relative_error(weights[name] - start[name], parameter.detach() - start[name]) < tolerance, name
        else:
            assert torch.equal(weights[name], start[name]), name


def _own_layers():
    torch.manual_seed(0)
    return [nn.Tanh(), nn.Linear(4, 4)], torch.randn(2, 4)


def _train_own_pipeline(folder):
    context, (layers, inputs) = shared_context({"pp": 2}), _own_layers()
    settings = deepspeed_config(1, 2, 1, clip=0, optimizer=SGD)
    engine = ds_tp.initialize(ds_tp.pipeline_module(layers, context, nn.MSELoss()), context, settings)
    engine.train_batch(iter([(inputs, inputs)]))
    ds_tp.save_checkpoint(engine, folder)
    with pytest.raises(ds_tp.UserError, match="nothing to train"):
        ds_tp.initialize(ds_tp.parallelize(tiny_model().requires_grad_(False), context), context, settings)


def test_an_own_stage_may_have_no_parameter_but_some_stage_must_train(tmp_path):
    SHARED.run(2, _train_own_pipeline, tmp_path / "saved")
    layers, inputs = _own_layers()
    model = nn.Sequential(*layers)
    nn.MSELoss()(model(inputs), inputs).backward()
    torch.optim.SGD(model.parameters(), **SGD["params"]).step()
    torch.testing.assert_close(stored(tmp_path / "saved"), dict(model.state_dict()))
