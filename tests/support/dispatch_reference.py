"""One layer of experts with biases and LoRA, through our dispatch and token by token in fp64."""

import torch
import torch.nn.functional as F

from ds_tp.expert_parallel.dispatch import run_experts
from ds_tp.expert_parallel.experts import ExpertMLPs, GroupedLinear
from ds_tp.tensor_parallel.mlp import gated_form
from tests.support.tiny import relative_error

WIDTH, INNER, RANK, TOP_K, SCALE = 32, 16, 8, 2, 0.5


def _weights(experts, inputs, outputs):
    shapes = (outputs, inputs), (outputs,), (RANK, inputs), (outputs, RANK)
    return [torch.randn(experts, *shape) / 4 for shape in shapes]


def _textbook(hidden_states, choices, scores, weights, activation):
    def linear(rows, expert, matrix, bias, A, B):
        return F.linear(rows, matrix[expert] + SCALE * B[expert] @ A[expert], bias[expert])

    total = 0
    for expert in range(len(weights[0])):
        gate, up = linear(hidden_states, expert, *weights[:4]).chunk(2, -1)
        score = (scores * (choices == expert)).sum(-1, keepdim=True)
        total = total + score * linear(activation(gate) * up, expert, *weights[4:])
    return total


def dispatch_errors(pg, device, dtype, tokens, experts, chosen=None, activation=F.silu):
    """Of the result and of every gradient. Tokens choose among `chosen`; the other experts' gradients must be zero."""
    torch.manual_seed(0)
    chosen, shape = list(chosen or range(experts)), (pg.size(), tokens)
    choices = torch.tensor(chosen)[torch.rand(*shape, len(chosen)).topk(TOP_K).indices].to(device)
    full = [torch.randn(*shape, WIDTH), torch.rand(*shape, TOP_K)]
    full += _weights(experts, WIDTH, 2 * INNER) + _weights(experts, INNER, WIDTH)
    full, upstream = [tensor.to(device, dtype) for tensor in full], torch.randn(*shape, WIDTH).to(device, dtype)

    leaves = [tensor.double().requires_grad_() for tensor in full]
    result = _textbook(leaves[0], choices, leaves[1], leaves[2:], activation)
    expected = result.detach(), *torch.autograd.grad(result, leaves, upstream.double())

    def local(tensor):
        return tensor.chunk(pg.size())[pg.rank()]

    hidden_states, scores, *weights = leaves = [local(tensor).requires_grad_() for tensor in full]
    mlps = ExpertMLPs(GroupedLinear(*weights[:4], SCALE), gated_form(activation), GroupedLinear(*weights[4:], SCALE))
    result = run_experts(hidden_states[0], local(choices)[0], scores[0], mlps, pg)[None]
    actual = result.detach(), *torch.autograd.grad(result, leaves, local(upstream))
    is_idle = local(torch.tensor([expert not in chosen for expert in range(experts)], device=device))
    assert not any(gradient[is_idle].any() for gradient in actual[3:]), "an expert with no rows has a gradient"
    return [relative_error(ours, local(true)) for ours, true in zip(actual, expected, strict=True) if local(true).any()]
