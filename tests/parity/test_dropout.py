"""A model's own dropout. One process would draw other masks, so gradients are checked by finite differences."""

import pytest
import torch
import torch.distributed as dist

import ds_tp
from ds_tp.sharding.placement import placement_of
from ds_tp.tensor_parallel.mappings import all_reduced
from tests.support.ranks import SHARED
from tests.support.tiny import describe, random_samples, shared_context
from tests.support.zoo import zoo_model


def _with_dropout(layout):
    context, model = shared_context(layout), zoo_model("gpt2", attention=None, n_head=4, n_embd=256).double()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.2
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout))
    samples = random_samples(2, 24, documents=0.1)

    def loss_with(seed):
        torch.manual_seed(seed)
        return model(**samples).loss

    (loss := loss_with(0)).backward()
    parameters = list(model.parameters())
    grads = [all_reduced(each.grad, context.cp_pg) / context.cp_pg.size() for each in parameters]
    is_whole = [placement_of(each) is None for each in parameters]
    whole = torch.cat([grad.flatten() for grad, flag in zip(grads, is_whole, strict=True) if flag])
    dist.all_gather_object(copies := [None] * context.tp_pg.size(), whole, context.tp_pg)
    squares = sum(grad.square().sum() for grad, flag in zip(grads, is_whole, strict=True) if not flag)
    slope = all_reduced(squares, context.tp_pg) + whole.square().sum()
    with torch.no_grad():
        others = loss_with(1), loss_with(0), model.eval()(**samples).loss
        model.train()
        torch._foreach_add_(parameters, grads, alpha=1e-7)
        rise = (loss_with(0) - loss) / 1e-7
    return float(loss.detach()), list(map(float, others)), float(rise / slope), copies


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "cp": 2, "recompute_layer": True}, {"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}],
    ids=describe,
)
def test_gradients_are_those_of_the_masks_that_were_drawn(layout):
    for loss, (other_seed, same_seed, without), slope_ratio, copies in SHARED.run(4, _with_dropout, layout):
        assert same_seed == loss and len({loss, other_seed, without}) == 3
        assert slope_ratio == pytest.approx(1, rel=1e-3)
        torch.testing.assert_close(*copies, rtol=0, atol=0)
