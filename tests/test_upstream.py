"""What we rely on in torch, DeepSpeed and transformers beyond their public interfaces, and the faults we work round.

Each is tested by what it does. The attention operators and the compiler are in test_kernels.py.
"""

import cProfile
import pstats
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.comm import comm as deepspeed_comm
from deepspeed.comm.torch import TorchBackend
from deepspeed.utils import safe_get_full_fp32_param
from torch.testing import assert_close

import ds_tp
from ds_tp.engine.backend import Backend
from ds_tp.engine.traffic import METERED
from ds_tp.engine.workarounds import without_shared_memory_op
from ds_tp.verification.reference import InMemorySource
from tests.support.parity import _verdict, verdict_of
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, random_samples, shared_context, tiny_model

BF16 = {"bf16": {"enabled": True}}


def engine_for(layout, zero=0, model=None, **settings):
    context = shared_context(layout)
    return ds_tp.initialize(
        ds_tp.parallelize(tiny_model(**model or {}), context), context, deepspeed_config(zero, **settings)
    )


def _builds_of_the_shared_memory_op():
    shared_context({})
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None) as build:
        with without_shared_memory_op():
            TorchBackend("gloo", None, None)
        inside = build.call_count
        TorchBackend("gloo", None, None)
    return inside, build.call_count


def test_context_can_keep_deepspeed_from_building_its_shared_memory_op():
    assert SHARED.run(1, _builds_of_the_shared_memory_op) == [(0, 1)]


def _calls_of(layout, methods):
    engine = engine_for(layout)
    spies = {name: mock.Mock(wraps=getattr(engine, name)) for name in methods}
    vars(engine).update(spies)
    ds_tp.train_step(engine, random_samples(4, 8))
    return {name: spy.call_count for name, spy in spies.items()}


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            {"dp": 2},
            {"_backward_epilogue": 2, "_take_model_step": 1, "clip_fp32_gradients": 1, "allreduce_gradients": 2},
        ),
        ({"tp": 2}, {"allreduce_gradients": 0}),  # `enable_backward_allreduce` is off
        ({"pp": 2}, {"_aggregate_total_loss": 1, "_take_model_step": 1, "allreduce_gradients": 0}),
    ],
    ids=str,
)
def test_the_engine_calls_the_methods_that_we_replace(layout, expected):
    assert SHARED.run(2, _calls_of, layout, list(expected))[0] == expected


def _booked(method, by_name):
    context, (operation, _, parameters) = shared_context({"dp": 2}), METERED[method]
    ds_tp.engine.traffic.meter_deepspeed(context)
    whole, half = torch.ones(4), torch.ones(2)
    values = {"op": deepspeed_comm.ReduceOp.SUM, "group": context.dp_pg, "async_op": False, "src": 0, "dst": 0}
    values |= {"tensor": half if method == "all_gather" else whole, "tensors": [whole], "output": half}
    values |= {name: [half.clone(), half.clone()] for name in ("tensor_list", "input_list")}
    gathers = operation == "all_gather"
    values |= {"input_tensor": half if gathers else whole, "output_tensor": whole if gathers else half}
    given = {name: values[name] for name in parameters.split()}
    with ds_tp.Meter(context.device) as meter:
        function = getattr(deepspeed_comm.cdb, method)
        function(**given) if by_name else function(*given.values())
    return {tuple(key): cost.bytes for key, cost in meter.costs.items()}


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("method", METERED)
def test_the_backend_s_methods_take_the_parameters_that_the_meter_reads(method, by_name):
    operation = METERED[method][0]
    expected = {("dp", operation, "forward"): 16 if operation == "all_reduce" else 8}
    assert SHARED.run(2, _booked, method, by_name)[0] == expected


def _loaded_through_fragments(zero, settings):
    engine, other = engine_for({"dp": 2}, zero, **settings), tiny_model(seed=1)
    Backend(engine).load_weights(InMemorySource(other.state_dict()))
    for name, parameter in Backend(engine).model.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            assert_close(parameter.data, other.get_parameter(name).data.to(parameter.dtype), rtol=0, atol=0)
        if zero:
            assert_close(safe_get_full_fp32_param(parameter), other.get_parameter(name).data, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("zero", "settings"),
    [(0, BF16), (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}), (2, BF16), (3, BF16)],
    ids=["unfused", "bf16", "stage 1 and 2", "stage 3"],
)
def test_what_we_write_into_each_wrapper_is_what_deepspeed_reads(zero, settings):
    SHARED.run(2, _loaded_through_fragments, zero, settings)


def _driven_through_a_stock_engine():
    model = torch.nn.Linear(2, 2)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "mpu": shared_context({}).mpu}
    engine, *_ = deepspeed.initialize(model=model, config={"train_batch_size": 1}, **options)
    with pytest.raises(ds_tp.UserError, match=r"engine that ds_tp\.initialize returns"):
        ds_tp.train_step(engine, random_samples(1, 8))


def test_an_engine_that_the_user_built_is_refused():
    SHARED.run(1, _driven_through_a_stock_engine)


def _tied_elements_counted():
    engine = engine_for({"pp": 2}, model={"tie_word_embeddings": True})
    return sum(len(fragment.owned) for fragment in Backend(engine).fragments() if "embed_tokens" in fragment.name)


def test_the_pipeline_marks_the_second_copy_of_a_tied_weight():
    assert SHARED.run(2, _tied_elements_counted) == [101 * 32, 0]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_fused_optimizers_divide_by_grad_scale_and_skip_on_found_inf(kind):
    weight = torch.ones(2, requires_grad=True)
    optimizer = kind([weight], lr=0.5, fused=True)
    for found_inf in (1.0, 0.0):
        weight.grad, optimizer.grad_scale, optimizer.found_inf = (
            torch.ones(2),
            torch.tensor(4.0),
            torch.tensor(found_inf),
        )
        optimizer.step()
        assert weight.eq(1).all() == bool(found_inf)
    assert weight.grad.tolist() == [0.25, 0.25]


def test_autograd_tells_when_it_is_running():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(torch._C._current_graph_task_id()))
    leaf.backward()
    assert torch._C._current_graph_task_id() == -1 != seen[0]


def test_autograd_runs_a_queued_callback_when_the_pass_ends():
    seen, leaf = [], torch.ones((), requires_grad=True)
    result = 2 * leaf
    queue = torch.autograd.Variable._execution_engine.queue_callback
    result.register_hook(lambda _: queue(lambda: seen.append(leaf.grad)))
    result.backward()
    assert seen == [2]


def _with_deepspeed_s_own_clip(*arguments):
    def workarounds(engine, *_):
        parameters = list(engine.module.parameters())
        clip = deepspeed.runtime.utils.clip_grad_norm_

        def clip_and_keep():
            engine._global_grad_norm = clip(parameters, engine.gradient_clipping(), mpu=engine.mpu)
            return engine._global_grad_norm

        engine.clip_fp32_gradients = clip_and_keep

    ds_tp.engine.setup.apply_workarounds = workarounds
    return _verdict(*arguments)


def test_deepspeed_s_fp32_clip_is_still_wrong_in_a_tied_pipeline():
    verdict = verdict_of({"pp": 2}, model={"tie_word_embeddings": True}, steps=1, function=_with_deepspeed_s_own_clip)
    assert verdict.steps[0].grad_norm > 0.01


def _listings_of_the_parameters():
    context = shared_context({})

    def listings(optimizer):
        model = ds_tp.parallelize(tiny_model(), context)
        with cProfile.Profile() as profile:
            ds_tp.initialize(model, context, deepspeed_config(), optimizer=optimizer)
        return sum(calls for (_, _, name), (calls, *_) in pstats.Stats(profile).stats.items() if name == "ids_list")

    with pytest.raises(AssertionError, match="occurs multiple times"), pytest.warns(UserWarning, match="duplicate"):
        listings(lambda parameters: torch.optim.SGD(2 * list(parameters), lr=0.1))
    return listings(lambda parameters: torch.optim.SGD(parameters, lr=0.1))


def test_deepspeed_compares_the_parameters_in_pairs_only_if_one_is_there_twice():
    assert SHARED.run(1, _listings_of_the_parameters) == [0]
