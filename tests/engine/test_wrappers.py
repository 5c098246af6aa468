"""DDP and plain DeepSpeed around a parallel model: refused over ranks that hold different parts, else untouched."""

import deepspeed
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ds_tp
from tests.support.ranks import SHARED
from tests.support.tiny import describe, random_samples, shared_context, tiny_model, world_of


def _plain_deepspeed(model, mpu=None, **settings):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 2, **settings}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def _refusals(layout):
    context = shared_context(layout)
    models = [ds_tp.parallelize(tiny_model(), context)]
    if "tp" in layout:
        models.append(torch.nn.Sequential(ds_tp.TensorParallelMLP(4, 8, context.tp_pg)))
    for model in models:
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        for wrap, cure in (
            (DistributedDataParallel, "process_group=context.dp_cp_pg"),
            (_plain_deepspeed, "mpu=context.mpu"),
        ):
            with pytest.raises(ds_tp.UserError, match=rf"ranks \[0, 1\] as copies.*ds_tp.initialize.*{cure}"):
                wrap(model)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=describe)
def test_a_wrapper_over_all_ranks_is_refused_before_it_overwrites_a_shard(layout):
    SHARED.run(2, _refusals, layout)


def _samples_by_global_rank():
    context = shared_context({"cp": 2})
    model = DistributedDataParallel(ds_tp.parallelize(tiny_model(), context))
    with torch.no_grad():
        model(**random_samples(2, 8))
    with pytest.raises(ds_tp.UserError, match=r"different samples.*context\.dp_rank"):
        model(**random_samples(2, 8, seed=context.rank))


def test_cp_ranks_that_are_dealt_different_samples_in_any_call_are_refused():
    SHARED.run(2, _samples_by_global_rank)


def _gradient_and_loss(layout):
    context = shared_context(layout)
    samples = {"input_ids": random_samples(4, 8)["input_ids"].chunk(2)[context.dp_rank]}
    samples["labels"] = samples["input_ids"]
    model = ds_tp.parallelize(tiny_model(), context)
    wrapped = DistributedDataParallel(model, process_group=context.dp_cp_pg)
    wrapped(**samples).loss.backward()
    engine = _plain_deepspeed(ds_tp.parallelize(tiny_model(), context), mpu=context.mpu)
    return model.model.norm.weight.grad, engine(**samples).loss.detach()


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2, "dp": 2}], ids=describe)
def test_a_wrapper_over_the_data_ranks_works(layout):
    gradients, losses = zip(*SHARED.run(world_of(layout), _gradient_and_loss, layout), strict=True)
    model, input_ids = tiny_model(), random_samples(4, 8)["input_ids"]
    (loss := model(input_ids, labels=input_ids).loss).backward()
    torch.testing.assert_close(gradients, [model.model.norm.weight.grad] * len(gradients))
    torch.testing.assert_close(torch.stack(losses).mean(), loss.detach())


def _norm_of_gradients_of_one():
    context = shared_context({"tp": 2})
    model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 8))
    ds_tp.parallelize(model, context, plan={"0": "stream", "1": "column"})
    engine = _plain_deepspeed(model, context.mpu, bf16={"enabled": True})
    engine.backward(sum(parameter.sum() for parameter in model.parameters()))
    engine.step()
    return engine.get_global_grad_norm()


def test_plain_deepspeed_counts_each_weight_once_in_a_bf16_norm():
    assert SHARED.run(2, _norm_of_gradients_of_one) == pytest.approx([(4 + 4 + 32 + 8) ** 0.5] * 2)


def _kv_head_after_initialize():
    context = shared_context({"tp": 2})
    model = ds_tp.parallelize(tiny_model(seed=context.rank, num_key_value_heads=1), context)
    ds_tp.initialize(model, context, {"train_micro_batch_size_per_gpu": 2})
    return model.model.layers[1].self_attn.v_proj.weight.detach().clone()


def test_ranks_that_drew_different_weights_get_the_same_copy_of_a_kv_head():
    first = tiny_model(seed=0, num_key_value_heads=1).model.layers[1].self_attn.v_proj.weight
    assert all(torch.equal(own, first) for own in SHARED.run(2, _kv_head_after_initialize))
