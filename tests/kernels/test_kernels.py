"""Each fast kernel against its plain form and against the textbook, in values and gradients; and the choice."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ds_tp
from ds_tp.kernels import choice
from ds_tp.kernels.attention import cudnn, masked
from ds_tp.kernels.attention.flash import CudaFlash
from ds_tp.kernels.attention.flex import FlexAttention
from ds_tp.kernels.attention.interface import AttentionTile
from ds_tp.kernels.attention.plain import PlainAttention
from ds_tp.sharding.placement import placement_of
from ds_tp.sharding.splits import aligned_split
from tests.support.attention_reference import attention_errors, random_tensors
from tests.support.elementwise_reference import OPERATIONS, form_errors
from tests.support.nccl import attention_operators
from tests.support.nccl.attention_operators import attending_with
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.tiny import random_samples, shared_context, tiny_model

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
KERNELS = {"flash": CudaFlash, "cudnn": cudnn.CudaCudnn, "efficient": masked.CudaEfficient}
SWEPT = ("norm", "loss", "swiglu", "squared relu with no gate", "down biases", "router with no norm", "balancing")
SWEPT += ("LoRA's dropout", "gated norm", "divergence")
EVERYTHING = AttentionTile(slice(None), slice(None), slice(None), causal=True)


@pytest.fixture(autouse=True)
def default_choice():
    yield
    choice.configure()
    choice._activate_flash_3.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, swept(torch.bfloat16)], ids=str)
@pytest.mark.parametrize("operation", [swept(name) if name in SWEPT else name for name in OPERATIONS])
def test_both_forms_give_the_textbook_s_values_and_gradients(operation, dtype):
    errors = SHARED.run(1, form_errors, operation, "cpu", dtype, timeout=400)[0]
    assert all(error < (1e-6 if dtype == torch.float32 else 1e-2) for error in errors), errors


def _norm_under_the_user_s_compile():
    choice.configure(compile=True)
    norm, rows = ds_tp.TensorParallelRMSNorm(8, shared_context({}).tp_pg), torch.randn(3, 8)
    torch.testing.assert_close(torch.compile(norm, backend="eager")(rows), F.rms_norm(rows, (8,), eps=1e-6))
    with pytest.raises(RuntimeError, match=r"size 8 .* shape \(3, 16\)"):
        norm(torch.randn(3, 16))
    choice.configure()


def test_a_layer_can_be_compiled_by_its_user_and_refuses_another_width():
    SHARED.run(1, _norm_under_the_user_s_compile)


def _attention(name, cp):
    context, errors = shared_context({"cp": cp}), []
    attention_operators.calls.clear()
    with mock.patch.object(masked, "MASK_TILE", 16), mock.patch.object(cudnn, "TOKEN_MULTIPLE", 4):
        for documents in ([48], [20, 3, 25], 0.1):
            positions = random_samples(2, 48, documents=documents)["position_ids"]
            for window, head_dim in ((None, 8), (1, 8), (17, 8), (None, 6)):
                # Only fixed shapes are offered to cuDNN.
                with attending_with(CudaFlash() if name == "cudnn" else KERNELS[name](), KERNELS[name]()):
                    tensors = random_tensors(2, 48, 4, 2, head_dim)
                    errors += attention_errors(context, tensors, positions, torch.float64, window)
    return errors, set(attention_operators.calls)


@pytest.mark.parametrize("cp", [1, 3])
@pytest.mark.parametrize("name", KERNELS)
def test_our_use_of_cuda_s_attention_operators_equals_plain_attention(name, cp):
    errors, operators = SHARED.run(cp, _attention, name, cp)[0]
    assert all(error < 1e-10 for error in errors)
    assert operators == ({name} if name == "efficient" else {name, "flash", "flash with documents"})


@pytest.mark.parametrize("block", [EVERYTHING, EVERYTHING._replace(causal=False), EVERYTHING._replace(window_left=100)])
@pytest.mark.parametrize("name", KERNELS)
def test_torch_s_own_shape_rules_take_our_arguments(name, block):
    kernel = KERNELS[name]()
    q, k = (torch.empty(2, 384, heads, 64, device="meta", dtype=torch.bfloat16) for heads in (8, 2))
    out, lse = kernel.forward(q, k, k, block, 0.125)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    grads = kernel.backward(out, q, k, k, out, lse, block, 0.125)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


def test_cudnn_builds_only_a_few_plans():
    attention_operators.register()
    attention_operators.calls.clear()
    kernel = cudnn.CudaCudnn()
    for rows, tokens in [(1, 100), *((rows, 128) for rows in range(1, cudnn.MAX_PLANS + 2)), (1, 128)]:
        q = torch.zeros(rows, tokens, 1, 8)
        kernel.forward(q, q, q, EVERYTHING, 1.0)
    assert attention_operators.calls == ["flash", *["cudnn"] * cudnn.MAX_PLANS, "flash", "cudnn"]


@pytest.mark.parametrize(
    ("capability", "dtype", "has_flash_3", "named"),
    [
        ((9, 0), torch.bfloat16, False, "cuDNN attention on unpacked rows, else FlashAttention-2"),
        ((9, 0), torch.bfloat16, True, "FlashAttention-3"),
        ((9, 0), torch.float32, True, "memory-efficient attention"),
        ((8, 0), torch.bfloat16, True, "FlashAttention-2"),
        ((7, 0), torch.float16, False, "memory-efficient attention"),
    ],
)
def test_the_attention_kernel_of_each_card(monkeypatch, tmp_path, capability, dtype, has_flash_3, named):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(choice, "_torch_prefers_cudnn", lambda *_: capability >= (9, 0))
    monkeypatch.setattr(choice, "_compiler_problem", lambda device: None)
    if has_flash_3:
        (tmp_path / "flash_attn_interface.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.ops, "flash_attn_3", SimpleNamespace(fwd=None, bwd=None), raising=False)
    try:
        assert choice.describe(GPU, dtype, 128) == f"{named}; compiled gates, rotary, norms and loss"
    finally:
        sys.modules.pop("flash_attn_interface", None)
        if torch.nn.attention.current_flash_attention_impl():
            torch.nn.attention.restore_flash_attention_impl()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, FlexAttention(50.0)),
        ({"head_dim": 192}, FlexAttention(50.0, small_tiles=True)),
        ({"capability": (8, 6), "shared_kib": 99}, FlexAttention(50.0, small_tiles=True)),
        ({"capability": (7, 0)}, PlainAttention(50.0)),
        ({"dtype": torch.float32}, PlainAttention(50.0)),
        ({"device": CPU}, PlainAttention(50.0)),
        ({"compile": False}, PlainAttention(50.0)),
        ({"dropout": 0.1}, PlainAttention(50.0, 0.1)),
    ],
    ids=str,
)
def test_the_kernel_under_a_soft_cap_and_its_name_in_the_banner(monkeypatch, changes, expected):
    h100 = {"device": GPU, "capability": (9, 0), "shared_kib": 227, "compile": True}
    case = SimpleNamespace(**h100 | {"dtype": torch.bfloat16, "head_dim": 256, "dropout": 0.0} | changes)
    properties = SimpleNamespace(shared_memory_per_block_optin=case.shared_kib * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: case.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(choice, "_compiler_problem", lambda device: None)
    monkeypatch.setattr(choice, "_torch_prefers_cudnn", lambda *_: False)  # torch's CUDA build would want a driver
    choice.configure(compile=case.compile)
    facts = case.device, case.dtype, case.head_dim, 50.0, case.dropout
    assert choice.cap_or_dropout_kernel(*facts) == expected
    assert choice.describe(*facts).startswith(f"{expected.name};")


def test_torch_answers_which_backend_it_prefers():
    q, kv = torch.empty(1, 2, 128, 8), torch.empty(1, 1, 128, 8)
    backend = torch._fused_sdp_choice(q.requires_grad_(), kv, kv, is_causal=True, enable_gqa=True)
    assert backend == torch.nn.attention.SDPBackend.FLASH_ATTENTION.value


def test_a_cpu_compiles_nothing_by_default(monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    assert choice.describe(CPU, torch.float32, 8) == "CPU flash attention; plain gates, rotary, norms and loss"


def test_without_a_compiler_the_default_is_plain_and_a_request_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("Failed to find C compiler.\nMore.")))
    with pytest.warns(UserWarning, match="plain kernels.*Failed to find C compiler.$"):
        assert not choice.compiles(GPU)
    choice.configure(compile=True)
    with pytest.raises(ds_tp.UserError, match=r"train\.compile is true.*Failed to find C compiler"):
        choice.compiles(CPU)
    monkeypatch.setattr(torch, "compile", lambda function, options: function)
    with pytest.raises(ds_tp.UserError, match="switched off"):
        choice.compiles(CPU)


class RoundingAsOnCuda(TorchDispatchMode):
    """CUDA rounds a device tensor with no dimensions to the other operand's type. A CPU keeps it in fp32."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mul, torch.ops.aten.mul_):
            dtype = torch.result_type(*args)
            args = [arg.to(dtype) if isinstance(arg, torch.Tensor) and arg.ndim == 0 else arg for arg in args]
        return function(*args, **(kwargs or {}))


def _common_errors_of_the_gradients(before, after):
    """Over those of a loss that is not scaled. The head is given one factor, and the loss is multiplied by another."""
    torch.manual_seed(0)
    head = ds_tp.TensorParallelHead(64, 4, shared_context({}).tp_pg, dtype=torch.bfloat16)
    inputs, labels = (
        (torch.randn(800, 64, dtype=torch.bfloat16, requires_grad=True), head.weight),
        torch.arange(800) % 4,
    )
    with RoundingAsOnCuda():
        plain = torch.autograd.grad(head(inputs[0], labels), inputs)
        scaled = torch.autograd.grad(head(inputs[0], labels, scale=torch.tensor(before)) * after, inputs)
    return [
        float(a.double().norm() / b.double().norm()) / before / after - 1 for a, b in zip(scaled, plain, strict=True)
    ]


@pytest.mark.parametrize("factors", [(0.2744, 1.0), (1.0, 0.2744)])  # in bf16 it would be 0.35% off
def test_the_loss_scale_stays_in_fp32(factors):
    assert SHARED.run(1, _common_errors_of_the_gradients, *factors)[0] == pytest.approx([0, 0], abs=5e-4)


def test_slices_are_cut_on_multiples_of_8():
    assert [len(span) for span in aligned_split(49152, 5)] == [9832, 9832, 9832, 9832, 9824]
    assert [len(span) for span in aligned_split(50257, 2)] == [25128, 25129]
    assert [len(span) for span in aligned_split(23, 3)] == [8, 8, 7]
    for total in range(5, 100):
        assert [at for span in aligned_split(total, 5) for at in span] == list(range(total))
        assert all(aligned_split(total, 5))


def _widths():
    context = shared_context({"tp": 3})
    model = ds_tp.parallelize(tiny_model(vocab_size=104, intermediate_size=56), context)
    own_mlp, mlp = ds_tp.TensorParallelMLP(4, 56, context.tp_pg), model.model.layers[0].mlp
    layers = model.model.embed_tokens, model.lm_head, mlp.up_proj, mlp.down_proj, own_mlp.up_proj
    torch.manual_seed(0)
    hidden_states, labels = torch.randn(5, 32), torch.tensor([0, 39, 40, 72, 103])
    logits = model.lm_head(hidden_states)
    losses = ds_tp.vocab_parallel_cross_entropy(logits, labels, context.tp_pg, 104, spans=model.lm_head.spans)
    whole = tiny_model(vocab_size=104, intermediate_size=56).lm_head(hidden_states)
    torch.testing.assert_close(losses, F.cross_entropy(whole, labels, reduction="none"))
    return [len(placement_of(layer.weight).spans[0]) for layer in layers]


def test_a_transformers_model_gets_aligned_slices_and_a_layer_built_by_hand_even_ones():
    assert SHARED.run(3, _widths) == [[40, 40, 24, 24, 19], [32, 32, 16, 16, 19], [32, 32, 16, 16, 18]]
