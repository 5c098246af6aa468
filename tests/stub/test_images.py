"""Images on the CUDA path. tests/gpu/cases.py checks their values."""

import pytest
import torch

import ds_tp
from tests.support.images import image_model, image_samples
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.stub.library import counts
from tests.support.tiny import deepspeed_config, shared_context


def _waits(kind):
    context = shared_context({"cp": 2})
    model = ds_tp.parallelize(image_model(kind), context, images=True)
    settings = {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}
    engine, waits = ds_tp.initialize(model, context, deepspeed_config(1, 1, 1, **settings)), []
    for shapes in ([], [], [(2, 3), (3, 2), (2, 2)]):  # the first step also sets things up
        before = counts().waits
        result = ds_tp.train_step(engine, image_samples(kind, [[shapes]]))
        waits.append(counts().waits - before)
        assert torch.isfinite(result.grad_norm)
    return waits[1:]


@pytest.mark.parametrize("kind", ["qwen3_vl", "mistral3", swept("gemma3")])
def test_images_add_no_wait_for_the_device(kind):
    for without_images, with_images in SHARED.run(2, _waits, kind):
        assert with_images == without_images
