"""Weight gradients that are taken late: where they run, and that none is lost."""

import copy
import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ds_tp
from ds_tp.comm.meter import Call
from ds_tp.sharding.placement import placement_of
from tests.support.nccl.checker import nccl_rules
from tests.support.ranks import SHARED
from tests.support.tiny import random_samples, shared_context, tiny_model

MODES = ("all_reduce", "reduce_scatter")
TOKENS = 2 * 25  # no other size in the model, so a matmul that sums over as many is a weight's gradient
WEIGHTS = {(32, 24): "down", (48, 32): "gate and up", (32, 16): "o", (32, 32): "qkv"}


def _hiding_places(switches, is_gloo):
    model = ds_tp.parallelize(
        tiny_model(num_hidden_layers=1, intermediate_size=48), shared_context({"tp": 2}), **switches
    )
    loss = model(**random_samples(2, 25)).loss
    travelling, places, transfer = {}, {}, Call.transfer

    def tracked(call, launch, *, overlap):
        wait = transfer(call, launch, overlap=overlap)
        if overlap:
            travelling[wait] = call.name.split()[0]
        return lambda: (travelling.pop(wait, None), wait())

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.mm.default and args[0].shape[1] >= TOKENS:
                places[WEIGHTS[result.shape]] = sorted(set(travelling.values()))
            return result

    with mock.patch.object(Call, "transfer", tracked), nullcontext() if is_gloo else nccl_rules(), Matmuls():
        loss.backward()
    assert not travelling
    return places


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, [["all_reduce"]] * 4),
        (
            {"tp_mode": "reduce_scatter", "tp_recompute_allgather": False},
            [["reduce_scatter"], ["all_gather"], ["reduce_scatter"], ["reduce_scatter"]],
        ),
        (
            {"tp_mode": "reduce_scatter"},  # the second gather travels until its weight's gradient needs it
            [["all_gather", "reduce_scatter"], ["all_gather"], ["all_gather", "reduce_scatter"], ["reduce_scatter"]],
        ),
        ({"tp_mode": "reduce_scatter", "tp_linear_async_communication": False}, [[]] * 4),
    ],
    ids=["all_reduce", "one gather", "reduce_scatter", "no overlap"],
)
@pytest.mark.parametrize("is_gloo", [True, False], ids=["gloo", "nccl"])
def test_each_weight_gradient_is_taken_while_a_collective_travels(switches, expected, is_gloo):
    assert SHARED.run(2, _hiding_places, switches, is_gloo)[0] == dict(zip(WEIGHTS.values(), expected, strict=True))


def _order_of_backward():
    model = ds_tp.parallelize(tiny_model(num_hidden_layers=1), shared_context({"tp": 2}), tp_mode="reduce_scatter")
    events, call = [], Call.__init__

    class Activations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            events.extend(name for name in ("silu_backward", "attention") if name in str(function))
            return function(*args, **(kwargs or {}))

    def noted(self, axis, operation, *args, **kwargs):
        events.append(operation)
        call(self, axis, operation, *args, **kwargs)

    loss = model(**random_samples(1, 24)).loss
    with mock.patch.object(Call, "__init__", noted), Activations():
        loss.backward()
    return events


def test_the_second_gather_is_under_way_before_the_gradient_reaches_its_layer():
    mlp, attention = (["all_gather", "all_gather", inner, "reduce_scatter"] for inner in ("silu_backward", "attention"))
    assert SHARED.run(2, _order_of_backward)[0][:8] == mlp + attention


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        expected, shard = reference.get_parameter(name).grad, placement_of(parameter)
        if expected is None and parameter.requires_grad and parameter.grad is not None:
            expected = torch.zeros(shard.shape if shard else parameter.shape)  # norms share one bucket
        assert_close(parameter.grad, shard.take(expected) if shard and expected is not None else expected)


def _partly_frozen():
    context, samples = shared_context({"tp": 2}), random_samples(2, 12)
    choices = ([], ["gate_proj"], ["down_proj", "q_proj"], ["_proj"], ["embed"], ["model."], ["lm_head", "layers.1"])
    for mode, frozen in itertools.product(MODES, choices):
        reference = tiny_model()
        for name, parameter in reference.named_parameters():
            parameter.requires_grad = not any(part in name for part in frozen)
        model = ds_tp.parallelize(copy.deepcopy(reference), context, tp_mode=mode)
        for either in (reference, model):
            loss = either(**samples).loss
            loss.backward(retain_graph=True)
            loss.backward()
        assert_same_gradients(model, reference)


def test_gradients_are_whole_with_frozen_weights_and_in_a_second_backward():
    SHARED.run(2, _partly_frozen)


def _after_a_partial_backward():
    context, samples = shared_context({"tp": 2}), random_samples(2, 12)
    for mode, is_whole, stop in itertools.product(MODES, (True, False), ("input", "output")):
        reference = tiny_model(num_hidden_layers=1)
        model = ds_tp.parallelize(copy.deepcopy(reference), context, tp_mode=mode)
        for either in (reference, model):
            attended = []
            either.model.layers[0].self_attn.o_proj.register_forward_hook(
                lambda _, inputs, output, keep=attended.append, at=stop: keep(inputs[0] if at == "input" else output)
            )
            loss = either(**samples).loss
            with nccl_rules():  # which fails on a gather that is left in flight
                torch.autograd.grad(loss, attended, retain_graph=True)
            (3 * loss if is_whole else attended[0].sum()).backward()
        assert_same_gradients(model, reference)


def test_a_backward_that_stops_inside_a_layer_leaves_nothing_for_the_next():
    SHARED.run(2, _after_a_partial_backward)


def _phases_of_training_the_head_alone():
    context = shared_context({"tp": 2})
    model = ds_tp.parallelize(tiny_model(), context)
    model.model.requires_grad_(False)
    with ds_tp.Meter(context.device) as meter:
        model(**random_samples(2, 12)).loss.backward()
    return {key.phase for key in meter.costs}


def test_a_frozen_body_is_sent_no_gradient():
    assert SHARED.run(2, _phases_of_training_the_head_alone)[0] == {"forward"}
