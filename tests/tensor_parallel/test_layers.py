"""The tensor-parallel layers against their plain torch forms."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ds_tp
from ds_tp.sharding import splits
from ds_tp.sharding.placement import Box, placement_of
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.nccl.checker import nccl_rules
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import context_for, shared_context, tiny_model

MODES = ("all_reduce", "reduce_scatter")


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def own(whole, pg, dim, split=True):
    return whole.tensor_split(pg.size(), dim)[pg.rank()] if split else whole


def adopt(layer, **wholes):
    for name, whole in wholes.items():
        shard = placement_of(getattr(layer, name))
        getattr(layer, name).detach().copy_(shard.take(whole) if shard else whole)


def assert_grads(layer, **wholes):
    for name, whole in wholes.items():
        shard = placement_of(getattr(layer, name))
        assert_close(getattr(layer, name).grad, shard.take(whole.grad) if shard else whole.grad)


def _linears(tp):
    pg = context_for({"tp": tp}).tp_pg
    splits.MIN_PIECE_ROWS = 2
    for mode, overlaps, regathers, dim in itertools.product(MODES, (True, False), (True, False), (0, 1)):
        torch.manual_seed(0)
        split, options = mode == "reduce_scatter", {"dtype": torch.float64, "async_communication": overlaps}
        x, weight, bias, upstream = leaf(12, 8, 5), leaf(7, 5), leaf(7), torch.randn(12, 8, 7, dtype=torch.float64)
        expected = F.linear(x, weight, bias)
        expected.backward(upstream)
        column = ds_tp.TensorParallelColumnLinear(
            5, 7, pg, mode, tp_recompute_allgather=regathers, sequence_dim=dim, **options
        )
        row = ds_tp.TensorParallelRowLinear(5, 7, pg, mode, sequence_dim=dim, **options)
        sides = {column: ((dim, split), (2, True)), row: ((2, True), (dim, split))}
        for layer, (before, after) in sides.items():
            adopt(layer, weight=weight, bias=bias)
            given = own(x.detach(), pg, *before).requires_grad_()
            result = layer(given)
            result.backward(own(upstream, pg, *after))
            assert_close(result, own(expected, pg, *after))
            assert_close(given.grad, own(x.grad, pg, *before))
            assert_grads(layer, weight=weight, bias=bias)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_linears_give_outputs_and_all_gradients(tp):
    run_ranks(tp, _linears, tp)


def _functional_forms():
    pg = context_for({"tp": 2}).tp_pg
    torch.manual_seed(0)
    x, up, down = torch.randn(6, 4), torch.randn(8, 4), torch.randn(4, 8)
    for mode in ds_tp.TensorParallelLinearMode:
        split = mode is ds_tp.TensorParallelLinearMode.REDUCE_SCATTER
        hidden = ds_tp.column_linear(own(x, pg, 0, split), own(up, pg, 0), None, pg, tp_mode=mode)
        assert_close(
            ds_tp.row_linear(hidden, own(down, pg, 1), None, pg, tp_mode=mode), own(x @ up.T @ down.T, pg, 0, split)
        )
    weight = own(up, pg, 0).clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        result = ds_tp.column_linear(x, weight, None, pg)
        head = ds_tp.TensorParallelHead(4, 9, pg)
        losses = head(x.bfloat16(), torch.arange(6)) + head(x.bfloat16(), torch.arange(6), "none").sum()
    (result.sum() + losses).backward()
    assert head.weight.grad.dtype == torch.float32
    assert (result.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(ValueError, match="5 does not split over 2"):
        ds_tp.row_linear(torch.randn(5, 4), own(down, pg, 1), None, pg, tp_mode="reduce_scatter")


def test_functional_forms():
    run_ranks(2, _functional_forms)


def _vocabulary():
    pg = context_for({"tp": 4}).tp_pg
    splits.MIN_CHUNK_LOGITS = 101 * 2
    torch.manual_seed(0)
    ids, labels = torch.randint(101, (12, 2)), torch.randint(101, (12, 2))
    ids[0, 0], labels[:3, 0] = 30, torch.tensor([0, 100, -100])
    upstream = torch.randn(12, 2, dtype=torch.float64)
    for mode, path in itertools.product(MODES, ("sum", "none", "logits")):
        weight = leaf(101, 3)
        expected = F.cross_entropy((F.embedding(ids, weight, 30) @ weight.T).movedim(2, 1), labels, reduction="none")
        embedding = ds_tp.TensorParallelEmbedding(101, 3, pg, mode, padding_idx=30, dtype=torch.float64)
        head = ds_tp.TensorParallelHead(3, 101, pg, mode)
        head.weight = embedding.weight
        adopt(embedding, weight=weight)
        if path == "logits":
            actual = ds_tp.vocab_parallel_cross_entropy(head(embedding(ids)), labels, pg, 101)
        else:
            actual = head(embedding(ids), labels, path)
        expected, grad = (expected.sum(), upstream[0, 0]) if path == "sum" else (expected, upstream)
        expected.backward(grad)
        actual.backward(grad)
        assert_close(actual, expected)
        assert_grads(embedding, weight=weight)


def test_embedding_and_losses_over_an_uneven_vocabulary():
    run_ranks(4, _vocabulary)


def _either_split():
    context = shared_context({"tp": 3})
    # At 73, rank 1 has 24 tokens in both splits, but not the same ones. At 96 the two splits agree.
    for vocab, rules in itertools.product((73, 96, 104), (nullcontext, nccl_rules)):
        head = ds_tp.parallelize(tiny_model(vocab_size=vocab), context).lm_head
        for layer in (head, ds_tp.TensorParallelColumnLinear(32, vocab, context.tp_pg)):
            torch.manual_seed(0)
            whole, labels = leaf(vocab + 1, vocab), torch.tensor([*range(vocab), -100])
            logits = whole.detach()[:, layer.span].requires_grad_()
            with rules():
                actual = ds_tp.vocab_parallel_cross_entropy(logits, labels, context.tp_pg, vocab)
            expected = F.cross_entropy(whole, labels, reduction="none")
            (actual.sum() + expected.sum()).backward()
            assert_close(actual, expected)
            assert_close(logits.grad, whole.grad[:, layer.span])
    with pytest.raises(ValueError, match="Expected logits of shape"):
        ds_tp.vocab_parallel_cross_entropy(whole, labels, context.tp_pg, vocab)


def test_the_cross_entropy_needs_no_spans_for_a_transformers_head_or_for_our_layers():
    SHARED.run(3, _either_split)


def _head_on_rows():
    pg = context_for({"tp": 2}).tp_pg
    splits.MIN_CHUNK_LOGITS = 11 * 4
    for overlaps, reduction in itertools.product((True, False), ("sum", "none")):
        torch.manual_seed(0)
        x, weight, labels = leaf(3, 10, 4), leaf(11, 4), torch.randint(11, (3, 10))
        expected = F.cross_entropy((2 * torch.tanh(x @ weight.T / 2)).movedim(2, 1), labels, reduction=reduction)
        upstream = torch.randn_like(expected)
        expected.backward(upstream)
        head = ds_tp.TensorParallelHead(
            4, 11, pg, "reduce_scatter", None, torch.float64, overlaps, sequence_dim=-2, softcap=2
        )
        adopt(head, weight=weight)
        given = own(x.detach(), pg, 1).clone().requires_grad_()
        with ActivationMeter() as saved:
            actual = head(given, buffer := labels.T.contiguous().T, reduction)
        buffer.zero_()
        actual.backward(upstream)
        assert_close(actual, expected)
        assert_close(given.grad, own(x.grad, pg, 1))
        assert_grads(head, weight=weight)
        assert saved.peak_bytes == given.nbytes + (reduction == "sum") * head.weight.nbytes
    with pytest.raises(ValueError, match=r"labels of shape \(3, 10\), not \(3, 5\)"):
        head(given, own(labels, pg, 1))


def test_the_head_takes_any_sequence_dim_and_keeps_only_its_own_shard():
    run_ranks(2, _head_on_rows)


def _gradient_sum():
    torch.manual_seed(0)
    logits = torch.randn(8, 2**17).index_fill_(1, torch.tensor([0]), 18).requires_grad_()
    ds_tp.vocab_parallel_cross_entropy(
        logits, torch.zeros(8, dtype=torch.long), context_for({}).tp_pg, 2**17
    ).sum().backward()
    return logits.grad.double().sum(1).abs().max()


def test_a_peaked_softmax_over_a_large_vocabulary_still_sums_to_one():
    assert run_ranks(1, _gradient_sum)[0] < 2e-6


def test_a_token_outside_the_vocabulary_is_in_no_rank_s_span():
    from ds_tp.tensor_parallel.loss import Vocabulary

    rows, elsewhere = Vocabulary(10, range(5, 10), None).locate(torch.tensor([-1, 3, 7, 10]))
    assert (rows.tolist(), elsewhere.tolist()) == ([-6, 0, 2, 5], [False, True, False, False])


def _norms_and_mlp():
    pg = context_for({"tp": 2}).tp_pg
    for mode in MODES:
        torch.manual_seed(0)
        split, options = mode == "reduce_scatter", {"dtype": torch.float64}
        x, scale, shift, gain, up, down = leaf(6, 4), leaf(4), leaf(4), leaf(4), leaf(5, 4), leaf(4, 5)
        expected = F.gelu(F.rms_norm(F.layer_norm(x, (4,), scale, shift), (4,), gain, 1e-6) @ up.T) @ down.T
        expected.square().sum().backward()
        layer_norm = ds_tp.TensorParallelLayerNorm(4, pg, mode, **options)
        rms_norm = ds_tp.TensorParallelRMSNorm(4, pg, mode, **options)
        mlp = ds_tp.TensorParallelMLP(4, 5, pg, mode, activation=torch.nn.GELU(), gated=False, **options)
        wholes = {
            layer_norm: {"weight": scale, "bias": shift},
            rms_norm: {"weight": gain},
            mlp.up_proj: {"weight": up},
            mlp.down_proj: {"weight": down},
        }
        for layer, weights in wholes.items():
            adopt(layer, **weights)
        stream = ds_tp.split_sequence(x.detach(), pg) if split else x.detach()
        actual = mlp(rms_norm(layer_norm(stream)))
        actual = ds_tp.gather_sequence(actual, pg) if split else actual
        actual.square().sum().backward()
        assert_close(actual, expected)
        for layer, weights in wholes.items():
            assert_grads(layer, **weights)


def test_norms_and_mlp():
    run_ranks(2, _norms_and_mlp)


def _fresh_weight(tp):
    pg = context_for({"tp": tp}).tp_pg
    torch.manual_seed(3)
    layer = ds_tp.TensorParallelRowLinear(700, 300, pg, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert layer.weight.tensor_model_parallel  # DeepSpeed's norm depends on it, and to_empty makes a new parameter
    return layer.weight.detach()


def test_one_seed_gives_one_layer_at_any_tp():
    (whole,) = run_ranks(1, _fresh_weight, 1)
    assert torch.equal(torch.cat(run_ranks(3, _fresh_weight, 3), 1), whole)
    assert whole.std() == pytest.approx(torch.nn.Linear(700, 300).weight.std().item(), rel=0.02)


def _dropout_masks():
    context = context_for({"tp": 2, "cp": 2})
    masks = {}
    for mode in MODES:
        torch.manual_seed(0)
        dropout, x = ds_tp.TensorParallelDropout(0.5, context.tp_pg, mode), torch.ones(500, requires_grad=True)
        result = torch.utils.checkpoint.checkpoint(dropout, x, use_reentrant=False)
        result.sum().backward()
        assert torch.equal(x.grad, result)  # the recomputed mask is the same
        assert not torch.equal(dropout(x), result)
        assert dropout.eval()(x) is x
        masks[mode] = tuple(result.tolist())
    torch.manual_seed(context.rank)
    with pytest.raises(ds_tp.UserError, match="manual_seed"):
        ds_tp.TensorParallelDropout(0.5, context.tp_pg)(x)
    return masks


def test_dropout_masks_differ_across_shards_and_agree_across_replicas():
    ranks = run_ranks(4, _dropout_masks)
    replicated, sharded = ([masks[mode] for masks in ranks] for mode in MODES)
    assert replicated[0] == replicated[1] != replicated[2] == replicated[3]
    assert len(set(sharded)) == 4
    assert all(set(mask) == {0, 2} and 200 < mask.count(0) < 300 for mask in sharded)


def test_a_run_of_elements_is_cut_into_at_most_three_boxes():
    whole, box = torch.arange(80).view(8, 10), Box(range(2, 6), range(3, 8))
    outer = Box.full((8, 10))
    for start, stop in itertools.combinations(range(box.size + 1), 2):
        parts = [whole[part.within(outer)].flatten() for part in box.cut(range(start, stop))]
        assert len(parts) <= 3
        assert torch.equal(torch.cat(parts), whole[box.within(outer)].flatten()[start:stop])
