"""Weight gradients that are taken late: where they run, and that none is lost."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ds_tp
from ds_tp.comm.meter import Call
from ds_tp.tensor.shard import shard_of
from tests.ranks import run_ranks
from tests.tiny import context_for, random_samples, tiny_model

MODES = ("all_reduce", "reduce_scatter")
TOKENS = 2 * 25  # no other size in the model, so a matmul that sums over as many is a weight's gradient
WEIGHTS = {(32, 24): "down", (48, 32): "gate and up", (32, 16): "o", (32, 32): "qkv"}


def _hiding_places(switches):
    model = ds_tp.parallelize(tiny_model(num_hidden_layers=1, intermediate_size=48), context_for({"tp": 2}), **switches)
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

    with mock.patch.object(Call, "transfer", tracked), Matmuls():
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
        ({"tp_mode": "reduce_scatter", "tp_linear_async_communication": False}, [[]] * 4),
    ],
    ids=["all_reduce", "reduce_scatter", "no overlap"],
)
def test_each_weight_gradient_is_taken_while_a_collective_travels(switches, expected):
    assert run_ranks(2, _hiding_places, switches)[0] == dict(zip(WEIGHTS.values(), expected, strict=True))


def _partly_frozen():
    context, samples = context_for({"tp": 2}), random_samples(2, 12)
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
        for name, parameter in model.named_parameters():
            expected, shard = reference.get_parameter(name).grad, shard_of(parameter)
            assert_close(parameter.grad, shard.take(expected) if shard and expected is not None else expected)


def test_gradients_are_whole_with_frozen_weights_and_in_a_second_backward():
    run_ranks(2, _partly_frozen)
