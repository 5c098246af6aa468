"""A parallel model computes cross-entropy only where the untouched one would, and on the same tokens."""

import copy

import pytest
import torch
from torch.testing import assert_close

import ds_tp
from ds_tp.hf.own_loss import OwnLoss, own_loss_of
from ds_tp.models.recurrence import torch_form
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, random_samples, shared_context, tiny_model

BAMBA = {"model_type": "bamba", "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
BART = {"model_type": "bart", "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attention_dropout": 0.5}, OwnLoss.NEXT_TOKEN),
        ({"model_type": "mixtral", "output_router_logits": True}, OwnLoss.NEXT_TOKEN),
        (BAMBA, OwnLoss.NEXT_TOKEN),
        (BAMBA | {"z_loss_coefficient": 1e-5}, OwnLoss.OTHER),
        (BART, OwnLoss.UNSHIFTED),
    ],
)
def test_a_model_s_loss_is_told_from_its_value(fields, expected):
    with torch_form(model := tiny_model(**fields).train()):
        assert own_loss_of(model) is expected


def _with_a_z_loss():
    context, samples = shared_context({"tp": 2}), random_samples(1, 8)
    model = ds_tp.parallelize(tiny_model(**BAMBA, z_loss_coefficient=1e-4), context)
    engine = ds_tp.initialize(model, context, deepspeed_config(0, 1, 1))
    with pytest.raises(ds_tp.UserError, match="z_loss_coefficient"):
        ds_tp.train_step(engine, samples)
    assert ds_tp.train_step(engine, samples, lambda logprobs, _: -logprobs.mean()).loss > 0


@pytest.mark.slow
def test_a_step_refuses_to_drop_a_z_loss_but_takes_the_script_s_loss():
    SHARED.run(2, _with_a_z_loss)


def _with_masks():
    context, reference = shared_context({"tp": 2}), tiny_model()
    model = ds_tp.parallelize(copy.deepcopy(reference), context)
    ids, lengths = random_samples(2, 9)["input_ids"], torch.tensor([[4], [8]])
    mask = (torch.arange(9) < lengths).long()

    def loss(of, last_label):
        return of(ids, mask, labels=ids.masked_fill(torch.arange(9) > last_label, -100)).loss

    assert_close(loss(model, lengths), loss(reference, lengths))
    assert_close(loss(model, 8), loss(reference, lengths - 1))


def test_a_label_just_behind_the_mask_counts_unless_all_the_padding_is_labelled():
    SHARED.run(2, _with_masks)


def _with_hooks():
    context, model, reference = shared_context({"tp": 2}), tiny_model(), tiny_model()
    hook = model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ds_tp.UserError, match=r"layers\.0\.mlp\.up_proj has a hook"):
        ds_tp.parallelize(model, context)
    hook.remove()
    for each in (model, reference):
        each.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 3 * output)
    samples = random_samples(2, 8)
    assert_close(ds_tp.parallelize(model, context)(**samples).loss, reference(**samples).loss)


def test_a_hook_on_a_block_runs_and_one_inside_it_is_refused():
    SHARED.run(2, _with_hooks)
