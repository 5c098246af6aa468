"""fp16 and its loss scale, against one untouched process in fp32."""

import math

import deepspeed
import pytest
import torch

import ds_tp
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import candidates
from ds_tp.engine.backend import Backend
from ds_tp.engine.precision import allowing_fp16
from ds_tp.errors import RunError
from tests.support.offload import EXPERTS, OPTIMIZER, PARAMETERS, ids
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.stock import WITH_ADAM, Stock
from tests.support.tiny import (
    column,
    deepspeed_config,
    make_workspace,
    random_samples,
    read_metrics,
    relative_error,
    reuse_groups,
    run_config,
    shared_context,
    tiny_model,
    train_on_ranks,
)

# fp16 rounds to 5e-4. A gradient that is halved or lost in one step of three is off by more than 0.1.
ROUNDING = {"tolerance": 2e-3, "update_tolerance": 2e-2}
FP32_SUMS = {"deepspeed.data_types.grad_accum_dtype": "fp32"}


def fp16(**settings):
    return WITH_ADAM | {"deepspeed.fp16": {"enabled": True, "hysteresis": 1, **settings}}


@pytest.mark.parametrize(
    ("layout", "zero", "changes"),
    [
        ({"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}, 0, {"deepspeed.fp16.auto_cast": True}),
        ({"tp": 2, "dp": 2}, 3, {}),
        ({"pp": 2, "dp": 2}, 1, FP32_SUMS),
        swept({}, 0, {}),
        swept({"tp": 2, "pp": 2}, 0, {}),
        swept({"tp": 2, "cp": 2, "cp_mode": "ulysses"}, 2, OPTIMIZER),
        swept({"tp": 2, "dp": 2, "recompute_layer": True}, 2, FP32_SUMS),
        swept({"dp": 2}, 3, OPTIMIZER | PARAMETERS),
    ],
    ids=ids,
)
def test_a_run_whose_scale_grows_equals_one_process(workspace, tmp_path, layout, zero, changes):
    """DeepSpeed alone would halve the gradients of each step in which the scale doubles."""
    settings = fp16(initial_scale_power=10, loss_scale_window=1) | changes
    rows = train_on_ranks(run_config(workspace, tmp_path, layout, zero, **settings))
    assert column(rows, "loss_scale") == [2**10, 2**10, 2**11]
    Stock(workspace).train(3).assert_matches(rows, tmp_path, **ROUNDING)


@pytest.mark.slow
def test_dualpipev_with_a_growing_scale_equals_one_process(tmp_path):
    workspace = make_workspace(tmp_path, num_hidden_layers=4, tie_word_embeddings=True)
    settings = fp16(initial_scale_power=10, loss_scale_window=1)
    settings |= {"parallelism.pp_engine": "dualpipev", "deepspeed.train_micro_batch_size_per_gpu": 2}
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {"pp": 2}, 1, **settings))
    assert column(rows, "loss_scale") == [2**10, 2**10, 2**11]
    Stock(workspace).train(3).assert_matches(rows, tmp_path / "run", **ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "zero"), [({"tp": 2, "dp": 2, "ep": 2}, 2), ({"pp": 2, "dp": 2, "ep": 2}, 0)], ids=ids
)
def test_experts_equal_one_process(tmp_path, layout, zero):
    workspace = make_workspace(tmp_path, **EXPERTS | {"num_experts_per_tok": 4})  # so that rounding changes no route
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", layout, zero, **fp16(initial_scale_power=10)))
    Stock(workspace).train(3).assert_matches(rows, tmp_path / "run", **ROUNDING)


def _train_with_overflows(config, steps):
    """In these steps, one weight's gradient overflows on the last rank."""
    reuse_groups()
    trainer = ds_tp.Trainer(config)
    if trainer.parallel_context.rank == trainer.parallel_context.world_size - 1:
        weight = trainer.model.model.layers[-1].mlp.up_proj.weight
        weight.register_hook(lambda grad: grad + math.inf if trainer.step + 1 in steps else grad)
    try:
        trainer.train()
    except RunError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "legs",
    [
        [({"tp": 2, "dp": 2}, 2, OPTIMIZER), ({"pp": 2, "cp": 2}, 1, {}), ({"tp": 2, "dp": 2}, 3, {})],
        swept([({"pp": 2}, 0, OPTIMIZER), ({"dp": 2}, 3, OPTIMIZER | PARAMETERS), ({"cp": 2}, 2, FP32_SUMS)]),
    ],
)
def test_one_ranks_overflow_skips_the_step_and_the_scale_and_schedule_survive_a_resume(workspace, tmp_path, legs):
    settings = fp16(initial_scale_power=12, hysteresis=2) | {
        "train.lr_scheduler_type": "inverse_sqrt",
        "train.warmup_steps": 2,
    }
    for steps, (layout, zero, changes) in zip((2, 4, 7), legs, strict=True):
        config = run_config(workspace, tmp_path, layout, zero, steps, **settings, **changes)
        assert set(SHARED.run(config.parallelism.world_size, _train_with_overflows, config, (2, 3, 6))) == {None}
    rows = read_metrics(tmp_path)
    assert column(rows, "loss_scale") == [4096, 4096, 4096, 2048, 2048, 2048, 1024]
    assert read_manifest(candidates(tmp_path)[-1]).loss_scale == 1024
    stock = Stock(workspace, schedule=("inverse_sqrt", 2, 7, None)).train(7, skipped=(2, 3, 6))
    stock.assert_matches(rows, tmp_path, **ROUNDING)


@pytest.mark.parametrize("scale", [{"loss_scale": 128}, {"initial_scale_power": 8, "min_loss_scale": 128}], ids=str)
def test_an_overflow_that_no_lower_scale_can_cure_is_a_fault(workspace, tmp_path, scale):
    config = run_config(workspace, tmp_path, **fp16(**scale), **{"train.lr_scheduler_type": "linear"})
    (error,) = SHARED.run(1, _train_with_overflows, config, (2, 3))
    step = 2 if "loss_scale" in scale else 3
    assert f"Step {step} gave a non-finite result" in error and "at a loss scale of 128" in error
    stock = Stock(workspace, schedule=("linear", 0, 3, None)).train(3, skipped=range(2, step))
    stock.assert_matches(train_on_ranks(config), tmp_path, **ROUNDING)


def _head_gradient(by_forward):
    """Of the rows whose tokens never occur, which is all softmax: 1 / vocabulary / targets, or 3e-8."""
    context, fields = shared_context({}), {"vocab_size": 2**14, "num_hidden_layers": 1, "initializer_range": 0.02}
    samples, reference = random_samples(8, 256, vocab=64), tiny_model(**fields)
    reference(samples["input_ids"], labels=samples["labels"]).loss.backward()
    settings = deepspeed_config(
        1, 4, 2, clip=0, fp16={"enabled": True}, optimizer={"type": "SGD", "params": {"lr": 1e3}}
    )
    engine = ds_tp.initialize(ds_tp.parallelize(tiny_model(**fields), context), context, settings)
    head = next(fragment for fragment in Backend(engine).fragments() if fragment.name == "lm_head.weight")
    ((_, master),) = head.pieces(head.master_buffer, head.elements)
    before = master.clone()
    if by_forward:
        for tokens in samples["input_ids"].split(4):
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
    else:
        ds_tp.train_step(engine, samples)
    return relative_error((before - master)[64:] / 1e3, reference.lm_head.weight.grad[64:])


@pytest.mark.parametrize("by_forward", [False, True])
def test_the_heads_small_gradients_do_not_underflow(by_forward):
    assert SHARED.run(1, _head_gradient, by_forward)[0] < 2e-3


def _update_without_zero():
    context, layer = shared_context({}), torch.nn.Linear(1, 1, bias=False)
    layer.weight.detach().zero_()
    settings = deepspeed_config(0, 1, 1, clip=0, fp16={"enabled": True, "loss_scale": 4})
    with allowing_fp16():
        optimizer = torch.optim.SGD(layer.parameters(), lr=1)
        engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=settings, mpu=context.mpu)
        engine.backward(engine(torch.ones(1, dtype=torch.float16)).sum())
    engine.step()
    return -layer.weight.item()


def test_without_zero_deepspeed_divides_by_a_scale_that_it_has_not_applied():
    """That is why stage 0 runs as stage 1."""
    assert SHARED.run(1, _update_without_zero) == [1 / 4]
