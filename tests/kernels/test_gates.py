"""Which activations and gates are recognised, and how their kernels are compiled."""

import importlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2CLS, ACT2FN

from ds_tp.kernels import choice, forms
from ds_tp.kernels.gate import ACTIVATIONS, Formula
from ds_tp.models.blocks.experts import _gate_of
from ds_tp.tensor_parallel.mlp import gated_form, plain_form
from tests.support.elementwise_reference import gate_case
from tests.support.ranks import SHARED
from tests.support.tiny import relative_error

NOT_FOR_GATES = {"prelu", "xielu", "sqrtsoftplus"}  # two have weights, and one scores experts
NAMES = sorted(ACT2CLS.keys() - NOT_FOR_GATES)


def assert_computes(formula, function):
    torch.manual_seed(0)
    features = (6 * torch.randn(50, 64)).requires_grad_()
    result = function(features)
    grad = torch.randn_like(result)
    torch.testing.assert_close(formula.forward(features), result, rtol=1e-4, atol=1e-4)
    expected = torch.autograd.grad(result, features, grad)[0]
    torch.testing.assert_close(formula.backward(grad, features), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", [gated_form, plain_form])
def test_each_activation_of_transformers_has_a_formula(form):
    gates = {name: form(ACT2FN[name]) for name in NAMES}
    assert [name for name, gate in gates.items() if gate.formula is None] == []
    assert {gate.formula.activation for gate in gates.values()} == set(ACTIVATIONS)
    for gate in gates.values():
        assert_computes(gate.formula, gate.function)


@pytest.mark.parametrize(
    ("model_type", "name", "formula"),
    [
        ("gpt_oss", "GptOssExperts", Formula("silu", "interleaved", 7.0, alpha=1.702, up_offset=1)),
        ("deepseek_v4", "DeepseekV4Experts", Formula("silu", limit=7.0)),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", Formula("silu", limit=7.0, alpha=1.702, up_offset=1)),
        ("step3p7", "Step3p7Experts", Formula("silu", limit=7.0, limits_result=True)),
    ],
)
def test_the_clamped_gates_of_transformers_have_formulas(model_type, name, formula):
    kind = getattr(importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}"), name)
    prefix = "swiglu_" * model_type.startswith("minimax")
    experts = SimpleNamespace(has_gate=True, act_fn=F.silu, **{f"{prefix}limit": 7.0, f"{prefix}alpha": 1.702})
    experts._apply_gate = kind._apply_gate.__get__(experts)
    assert _gate_of(experts).formula == formula
    assert_computes(formula, experts._apply_gate)


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(F.softsign, id="another function"),
        pytest.param(nn.LeakyReLU(0.011), id="another constant"),
        pytest.param(lambda x: F.silu(x).clamp(max=6e4), id="a distant clamp"),
        pytest.param(lambda x: x + (F.relu(x) - x).detach(), id="another gradient"),
        pytest.param(lambda x: F.layer_norm(x, (16,)), id="a width of its own"),
    ],
)
def test_any_other_activation_runs_as_it_is(activation, monkeypatch):
    monkeypatch.setattr("ds_tp.kernels.gate.compiles", lambda device: True)
    assert gated_form(activation).formula is None
    assert all(error < 1e-6 for error in map(relative_error, *gate_case(activation, True, torch.randn, 9, 16)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(torch.device, "meta")])
def test_recognition_works_wherever_a_model_is_built_and_draws_no_random_numbers(context):
    state = torch.get_rng_state()
    with context():
        assert gated_form(nn.GELU()).formula == Formula("gelu")
    assert torch.equal(state, torch.get_rng_state())


def test_a_gate_keeps_its_dtype_where_autocast_would_widen_its_result(monkeypatch):
    """CUDA's autocast takes a square in fp32, which the next grouped matmul would refuse."""
    gate, square = plain_form(ACT2FN["relu2"]), torch.Tensor.square
    monkeypatch.setattr(torch.Tensor, "square", lambda x: square(x.float()))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr("ds_tp.kernels.gate.compiles", lambda device: True)
    assert gate.forward(torch.ones(3, 7, dtype=torch.bfloat16)).dtype == torch.bfloat16


def _compiled_errors(name):
    choice.configure(compile=True)
    try:
        return list(map(relative_error, *gate_case(ACT2FN[name], True, torch.randn, 19, 32)))
    finally:
        choice.configure()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_activation_compiles_to_its_own_values_and_gradients(name):
    assert all(error < 1e-6 for error in SHARED.run(1, _compiled_errors, name, timeout=400)[0])


def _is_compiled(rows):
    return rows + torch.compiler.is_compiling()


def test_a_kernel_is_compiled_for_any_number_of_widths():
    compile, limit = torch.compile, torch._dynamo.config.recompile_limit
    with mock.patch.object(
        torch, "compile", lambda function, dynamic, options: compile(function, backend="eager", dynamic=dynamic)
    ):
        kernel = forms.compiled(_is_compiled)
        assert all(kernel(torch.zeros(3, width)).all() for width in range(1, limit + 4))
    assert torch._dynamo.config.recompile_limit == limit


def _workers_of_each_compilation():
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx, config

    seen = []

    def noting(graph, *args, **kwargs):
        seen.append(config.compile_threads)
        return make_boxed_func(graph.forward)

    with (
        config.patch(compile_threads=32, fx_graph_cache=False),
        mock.patch.object(compile_fx, "compile_fx_forward", noting),
    ):
        assert forms.compiled(_is_compiled)(torch.zeros(3, 2)).all()
        return seen, config.compile_threads


def test_our_kernels_start_no_compile_workers_and_leave_the_user_s_setting():
    assert SHARED.run(1, _workers_of_each_compilation, timeout=400)[0] == ([1], 32)
