"""Convolutions, scans and selected attention on simulated cp ranks, against their definitions, a token at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ds_tp.comm.simulated import simulate
from ds_tp.context_parallel import selected
from ds_tp.context_parallel.halo import context_parallel_convolution
from ds_tp.context_parallel.recurrence import context_parallel_scan
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels import scan
from ds_tp.kernels.scan import ScanInputs

LENGTH = 24
# One document that spans all ranks; some of one token; and some that end just where a rank's tokens do.
POSITIONS = torch.stack(
    [torch.cat([*map(torch.arange, row)]) for row in ([24], [1, 1, 2, 17, 1, 2], [6, 6, 4, 8], [1] * 24)]
)
ROWS = len(POSITIONS)
LAYOUTS = [(1, 1), (2, 1), (3, 1), (6, 1), (2, 2), (3, 3), (4, 2), (6, 3)]  # cp, and the size of a Ulysses group
cp_layouts = pytest.mark.parametrize(("cp", "ulysses"), LAYOUTS)


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_same_on_ranks(cp, ulysses, on_rank, by_definition, by_token, shared=()):
    """`by_token` are `[rows, length, ...]`, and `shared` are weights. Outputs and all gradients are compared."""
    leaves = [each.requires_grad_() for each in (*by_token, *shared)]
    expected = by_definition(*leaves)
    cotangent = random(*expected.shape)
    expected_grads = torch.autograd.grad(expected, leaves, cotangent)

    def one_rank(topology):
        split = SequenceSplit(POSITIONS, topology.cp_pg, ulysses)
        output = on_rank(split, *(split.take(each).flatten(0, 1) for each in by_token), *shared)
        assert_close(output, split.take(expected).flatten(0, 1))
        return torch.autograd.grad(output, leaves, split.take(cotangent).flatten(0, 1))

    assert_close([sum(terms) for terms in zip(*simulate(1, cp, one_rank), strict=True)], [*expected_grads])


@cp_layouts
@pytest.mark.parametrize(("width", "silu"), [(4, True), (2, False)])
def test_a_convolution_stays_within_documents(cp, ulysses, width, silu):
    def by_definition(tokens, weight, bias):
        taps = (tokens.roll(back, 1) * (back <= POSITIONS[..., None]) * weight[:, -1 - back] for back in range(width))
        return (F.silu if silu else torch.clone)(bias + sum(taps))

    def on_rank(split, tokens, weight, bias):
        return context_parallel_convolution(tokens, weight, bias, split, silu=silu)

    torch.manual_seed(0)
    assert_same_on_ranks(cp, ulysses, on_rank, by_definition, [random(ROWS, LENGTH, 3)], [random(3, width), random(3)])


def scan_by_definition(q, k, v, log_decay, beta=None):
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
    if beta is not None:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    state, outputs = v.new_zeros(ROWS, *k.shape[2:], v.shape[3]), []
    for at in range(LENGTH):
        state = state * (POSITIONS[:, at] > 0).view(-1, 1, 1, 1) * log_decay[:, at].exp().view(*state.shape[:2], -1, 1)
        value = v[:, at]
        if beta is not None:
            value = beta[:, at, :, None] * (value - torch.einsum("bhk,bhkv->bhv", k[:, at], state))
        state = state + k[:, at, :, :, None] * value[:, :, None]
        outputs.append(0.5 * torch.einsum("bhk,bhkv->bhv", q[:, at], state))
    return torch.stack(outputs, 1)


@cp_layouts
@pytest.mark.parametrize("kind", ["gated delta rule", "KDA", "Mamba-2"])
def test_a_scan_carries_its_state_through_a_document_and_no_further(cp, ulysses, kind, monkeypatch):
    def on_rank(split, *inputs):
        return context_parallel_scan(ScanInputs(*inputs), split, scale=0.5, normalizes=kind != "Mamba-2")

    monkeypatch.setattr(scan, "_CHUNK", 3)
    torch.manual_seed(0)
    q, k, v = random(ROWS, LENGTH, 2, 4), random(ROWS, LENGTH, 2, 4), random(ROWS, LENGTH, 4, 3)
    log_decay = -0.1 * random(ROWS, LENGTH, 4, *[4] * (kind == "KDA")).abs()  # slow, so that the state stays alive
    beta = [] if kind == "Mamba-2" else [random(ROWS, LENGTH, 4).sigmoid()]
    assert_same_on_ranks(cp, ulysses, on_rank, scan_by_definition, [q, k, v, log_decay, *beta])


@cp_layouts
@pytest.mark.parametrize("selections", [1, 2], ids=["one selection", "one for each kv head"])
def test_a_query_attends_to_the_keys_that_were_selected_for_it(cp, ulysses, selections, monkeypatch):
    torch.manual_seed(0)
    indices = (torch.rand(selections, ROWS, LENGTH, 3) * (POSITIONS[..., None] + 1)).long()
    indices[..., 2] = -1
    starts = (torch.arange(LENGTH) - POSITIONS)[..., None]
    is_selected = F.one_hot(starts + indices[..., :2], LENGTH).any(3).transpose(0, 1)

    def by_definition(q, k, v):
        scores = 0.5 * torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2))
        weights = scores.masked_fill(~is_selected.repeat_interleave(4 // selections, 1), -torch.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))

    def on_rank(split, *qkv):
        local = split.take(indices.movedim(0, 2)).flatten(0, 1).transpose(0, 1)
        by_row = (each.unflatten(0, split.local_shape) for each in qkv)
        return selected.selected_attention(*by_row, local, split, 0.5).flatten(0, 1)

    monkeypatch.setattr(selected, "PAIRS_PER_TILE", 5 * LENGTH)
    qkv = [random(ROWS, LENGTH, *shape) for shape in ((4, 5), (2, 5), (2, 3))]
    assert_same_on_ranks(cp, ulysses, on_rank, by_definition, qkv)
