"""A sequence classifier on the CUDA path, against one untouched process on the CPU."""

import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

import ds_tp
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, shared_context, tiny_model


def _scores_before_and_after_a_step():
    context, config = shared_context({"tp": 2}), tiny_model(pad_token_id=0, num_labels=1).config
    model, reference = (AutoModelForSequenceClassification.from_config(config) for _ in range(2))
    model.load_state_dict(reference.state_dict())
    ds_tp.parallelize(model, context, tp_mode="reduce_scatter")
    settings = deepspeed_config(3, 2, 1, clip=0.0, optimizer={"type": "SGD", "params": {"lr": 0.01}})
    engine, optimizer = ds_tp.initialize(model, context, settings), torch.optim.SGD(reference.parameters(), 0.01)
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8, 9], [4, 2, 0, 0, 0]]), "labels": torch.tensor([1.0, -1.0])}
    for _ in range(2):
        output, expected = engine(**{name: each.to(context.device) for name, each in batch.items()}), reference(**batch)
        assert_close(output.logits.cpu(), expected.logits, rtol=1e-4, atol=1e-4)
        engine.backward(output.loss)
        engine.step()
        expected.loss.backward()
        optimizer.step()


def test_a_classifier_trains():
    SHARED.run(2, _scores_before_and_after_a_step)
