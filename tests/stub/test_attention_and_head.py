"""The forms that soft-capped attention, the head and the embedding take only on CUDA."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ds_tp
from ds_tp.tensor_parallel import chunked_loss
from ds_tp.tensor_parallel.embedding import MAX_UNSORTED_IDS
from tests.support.ranks import SHARED
from tests.support.stub.library import counts
from tests.support.tiny import shared_context


def test_flex_attention_s_triton_kernels_are_right_and_are_compiled_once():
    variables = os.environ | {"TORCH_COMPILE_DISABLE": "0", "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-m", "tests.support.stub.interpreted_flex"], env=variables, check=True)


def _error_of_the_head_s_gradient(dtype, reduction):
    """Over 256 equal chunks, whose running sum in 16 bits would be far off."""
    context = shared_context({})
    torch.manual_seed(0)
    head = ds_tp.TensorParallelHead(16, 24, context.tp_pg, device=context.device, dtype=dtype)
    hidden_states, labels = torch.randn(4, 16).to(dtype).repeat(256, 1), torch.arange(4).repeat(256)
    with mock.patch.object(chunked_loss, "loss_chunk_tokens", return_value=4):
        loss = head(hidden_states.to(context.device), labels.to(context.device), reduction, scale=0.3)
        (grad,) = torch.autograd.grad(0.7 * loss.sum(), head.weight)
    weight = head.weight.detach().cpu().double().requires_grad_()
    loss = F.cross_entropy(hidden_states.double() @ weight.T, labels, reduction="sum")
    (expected,) = torch.autograd.grad(0.3 * 0.7 * loss, weight)
    return float((grad.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.bfloat16, "sum"), (torch.float16, "none")], ids=str)
def test_the_head_s_gradient_is_summed_in_fp32(dtype, reduction):
    assert SHARED.run(1, _error_of_the_head_s_gradient, dtype, reduction)[0] < torch.finfo(dtype).eps


def _kernels_of_embedding_backward():
    context = shared_context({})
    ours = ds_tp.TensorParallelEmbedding(50, 8, context.tp_pg, device=context.device, dtype=torch.bfloat16)

    def run(embed, tokens):
        out = embed(torch.arange(tokens, device=context.device).view(1, -1) % 50)
        upstream, before = torch.ones_like(out), counts().kernels
        (grad,) = torch.autograd.grad(out, ours.weight, upstream)
        return counts().kernels - before, out, grad

    def stock(ids):
        return F.embedding(ids, ours.weight)

    (padded, *actual), (_, *expected) = run(ours, 70), run(stock, 70)
    assert all(map(torch.equal, actual, expected))
    return run(stock, MAX_UNSORTED_IDS)[0], run(stock, MAX_UNSORTED_IDS + 1)[0], padded


def test_a_short_lookup_takes_the_backward_that_sorts():
    unsorted, sorting, ours = SHARED.run(1, _kernels_of_embedding_backward)[0]
    assert unsorted <= 2 < sorting <= ours
