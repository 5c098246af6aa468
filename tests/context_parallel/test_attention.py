"""Attention across cp ranks, its plan of blocks, and the collator."""

import random
from contextlib import nullcontext
from itertools import combinations, product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ds_tp
from ds_tp.comm.simulated import SimulatedGroup, simulate
from ds_tp.context_parallel import attention
from ds_tp.context_parallel.look_ahead import MutualSpan
from ds_tp.context_parallel.ring import _merge, _Sum
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.kernels.attention import block_mask, masked, plain
from ds_tp.kernels.attention.flex import FlexAttention
from tests.support.attention_reference import attention_errors, drawn_dropout, errors_on_split, random_tensors, visible
from tests.support.nccl import as_on_gpus
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import context_for, random_samples, shared_context, tiny_model

MODES = [{}, {"cp_mode": "ulysses"}, {"cp_mode": "hybrid", "ulysses_size": 2}]


def in_order(rows, length):
    return torch.arange(length).repeat(rows, 1)


def _all_modes():
    context = context_for({"cp": 4})
    masked.MASK_TILE = 3
    errors = []
    for modes in MODES:
        errors += attention_errors(context, random_tensors(3, 16, 4, 4, 6), in_order(3, 16), torch.float64, **modes)
        for seed, window in enumerate((None, 1, 4, 9, 20)):
            positions = random_samples(3, 48, seed, documents=0.05)["position_ids"]
            errors += attention_errors(
                context, random_tensors(3, 48, 6, 2, 4), positions, torch.float64, window, **modes
            )
    return errors


def test_every_mode_equals_plain_attention():
    assert all(error < 1e-10 for error in run_ranks(4, _all_modes)[0])


def _with_mutual_spans(is_as_on_gpus):
    """Spans of one token, of equal lengths, across one chunk's end and across several, and up to a document's end."""
    context, errors = shared_context({"cp": 4}), []
    positions = torch.stack([torch.arange(48), torch.cat([torch.arange(11), torch.arange(37)])])
    edges = [(0, 0, 1), (0, 1, 4), (0, 7, 10), (0, 10, 14), (0, 16, 40), (1, 5, 11), (1, 11, 14), (1, 41, 48)]
    spans = [MutualSpan(row, range(start, stop)) for row, start, stop in edges]
    with as_on_gpus() if is_as_on_gpus else nullcontext():
        for modes, (window, options) in product(MODES, [(None, {}), (2, {}), (9, OPTIONS[-1][0])]):
            tensors, options = random_tensors(2, 48, 6, 2, 4), options | {"spans": spans}
            errors += attention_errors(context, tensors, positions, torch.float64, window, options, **modes)
    return errors


@pytest.mark.parametrize("is_as_on_gpus", [False, True], ids=["on CPUs", "as on GPUs"])
def test_the_tokens_of_a_span_see_each_other(is_as_on_gpus):
    assert all(error < 1e-10 for error in SHARED.run(4, _with_mutual_spans, is_as_on_gpus)[0])


OPTIONS = [
    ({"softcap": 1.5}, 4),
    ({"dropout": 0.3}, 4),
    ({"has_sinks": True}, 4),
    ({}, 3),
    ({"has_sinks": True}, 6),
    ({"softcap": 1.5, "dropout": 0.3, "has_sinks": True}, 3),
]
"""Each with the head size of the values. That of q and k is 4."""


def _all_options(is_as_on_gpus):
    context, errors = shared_context({"cp": 4}), []
    positions = random_samples(2, 48, 1, documents=0.05)["position_ids"]
    with mock.patch.object(plain, "CPU_STRIP", 5), as_on_gpus() if is_as_on_gpus else nullcontext():
        for modes, (options, value_dim) in product(MODES, OPTIONS[-2:] if is_as_on_gpus else OPTIONS):
            for window in (9,) if is_as_on_gpus else (None, 9):
                tensors = random_tensors(2, 48, 6, 2, 4, value_dim)
                errors += attention_errors(context, tensors, positions, torch.float64, window, options, **modes)
    return errors


@pytest.mark.parametrize("is_as_on_gpus", [False, True])
def test_soft_caps_dropout_sinks_and_other_value_sizes_are_exact_in_every_mode(is_as_on_gpus):
    assert all(error < 1e-10 for error in SHARED.run(4, _all_options, is_as_on_gpus)[0])


def _flex_errors():
    """In the operators' eager form, which asks the mask function about every pair and reads no block."""
    context, errors = shared_context({"cp": 4}), []
    flex = mock.patch.object(attention, "cap_or_dropout_kernel", return_value=FlexAttention(1.5))
    options, masks = {"softcap": 1.5, "has_sinks": True}, [([48], None), (0.05, 9), ([5, 2, 41], 20), (0.1, None)]
    with flex as chosen, torch.compiler.set_stance("force_eager"):
        for modes, (documents, window) in zip([{}, *MODES], masks, strict=True):
            positions = random_samples(2, 48, 1, documents=documents)["position_ids"]
            tensors = random_tensors(2, 48, 6, 2, 4, 3)
            errors += attention_errors(context, tensors, positions, torch.float64, window, options, **modes)
    assert chosen.called
    return errors


def test_flex_attention_is_exact_in_every_mode():
    assert all(error < 1e-10 for error in SHARED.run(4, _flex_errors)[0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("cp", [1, 2])
def test_the_options_on_simulated_ranks(cp, dtype, tolerance):
    def errors_of(topology):
        positions, errors = in_order(2, 160), []
        split = SequenceSplit(positions, topology.cp_pg)
        for options, value_dim in OPTIONS:
            tensors = [tensor.to(dtype) for tensor in random_tensors(2, 160, 4, 2, 4, value_dim)]
            errors += errors_on_split(split, tensors, positions, **options)
        return errors

    assert all(error < tolerance for error in simulate(1, cp, errors_of)[0])


def test_dropout_masks_have_the_right_rate_and_are_independent():
    positions = torch.cat([in_order(1, 256), in_order(1, 256) % 128])
    q, k, *_ = random_tensors(2, 256, 4, 2, 4)

    def masks_of(topology):
        split = SequenceSplit(positions, topology.cp_pg)
        return [drawn_dropout(split, q, k, None, 0.25, seed) != 0 for seed in (1, 1, 2)]

    kept, again, other = simulate(1, 2, masks_of)[0]
    seen = visible(positions)[:, None].expand_as(kept)
    assert torch.equal(kept, again) and not kept[~seen].any()
    assert kept[seen].float().mean() == pytest.approx(0.75, abs=0.005)
    by_chance = 0.75**2 + 0.25**2
    assert (kept == other)[seen].float().mean() == pytest.approx(by_chance, abs=0.005)
    # Squares of one zigzag chunk a side: they come from all ranks, hops, tiles, strips and heads.
    squares, is_seen = (mask.unfold(2, 64, 64).unfold(3, 64, 64).flatten(0, 3) for mask in (kept, seen))
    for (first, first_seen), (second, second_seen) in combinations(
        zip(squares[is_seen[:, -1, 0]], is_seen[is_seen[:, -1, 0]], strict=True), 2
    ):
        assert (first == second)[first_seen & second_seen].float().mean() == pytest.approx(by_chance, abs=0.06)


def test_dropout_draws_from_the_global_generator_only_without_a_seed():
    q, k, v, _ = random_tensors(1, 16, 2, 2, 4)
    split, before = SequenceSplit(in_order(1, 16), SimulatedGroup()), torch.get_rng_state()
    out = ds_tp.context_parallel_attention(q.requires_grad_(), k, v, split, dropout=0.5, dropout_seed=0)
    assert torch.equal(*(torch.autograd.grad(out.sum(), q, retain_graph=True)[0] for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), before)
    first, second = (ds_tp.context_parallel_attention(q, k, v, split, dropout=0.5) for _ in range(2))
    torch.set_rng_state(before)
    assert torch.equal(ds_tp.context_parallel_attention(q, k, v, split, dropout=0.5), first)
    assert not torch.equal(first, second)


def test_the_options_run_on_meta_tensors():
    q, sinks = torch.empty(1, 300, 2, 4, device="meta", requires_grad=True), torch.empty(2, device="meta")
    split = SequenceSplit(in_order(1, 300), SimulatedGroup())
    ds_tp.context_parallel_attention(q, q, q, split, softcap=1, dropout=0.1, sinks=sinks).sum().backward()
    assert q.grad.shape == q.shape


@pytest.mark.parametrize("bad", [{"window": 0}, {"softcap": 0}, {"dropout": 1}, {"sinks": torch.zeros(1)}])
def test_a_bad_option_is_refused(bad):
    q = torch.zeros(1, 4, 2, 4)
    with pytest.raises(ValueError, match=next(iter(bad))):
        ds_tp.context_parallel_attention(q, q, q, SequenceSplit(in_order(1, 4), SimulatedGroup()), **bad)


def _short_documents():
    context, positions = context_for({"cp": 2}), torch.cat([torch.arange(700), torch.arange(100)]).unsqueeze(0)
    tensors = random_tensors(1, 800, 4, 2, 4)
    return [attention_errors(context, tensors, positions, torch.float64, window) for window in (None, 150)]


def test_causal_blocks_that_the_cpu_takes_in_tiles():
    assert all(error < 1e-10 for errors in run_ranks(2, _short_documents)[0] for error in errors)


def _far_apart_scores():
    q, k, v, upstream = random_tensors(1, 16, 2, 2, 4)
    q[..., 0], k[:, :4, :, 0], k[:, 4:, :, 0] = 20, -10, 10  # scores of -100 in the first chunk, +100 after
    return attention_errors(context_for({"cp": 2}), (q, k, v, upstream), in_order(1, 16), torch.float32)


def test_blocks_whose_scores_are_200_apart_merge_well():
    assert all(error < 1e-4 for error in run_ranks(2, _far_apart_scores)[0])


def _bf16_errors(cp):
    return attention_errors(context_for({"cp": cp}), random_tensors(1, 512, 4, 2, 32), in_order(1, 512), torch.bfloat16)


def test_a_bf16_ring_errs_at_most_half_again_as_much_as_one_device():
    alone, *rings = (SHARED.run(cp, _bf16_errors, cp)[0] for cp in (1, 2, 4, 8))
    for ring in rings:
        assert all(0 < error <= 1.5 * base for error, base in zip(ring, alone, strict=True)), (ring, alone)


@pytest.mark.parametrize("values", [[], [256], [256, 2], [256, 1, 1], [257.0, 1]], ids=str)
@pytest.mark.parametrize("first", [(), (slice(1),)], ids=["whole", "partial"])
def test_the_ring_rounds_a_sum_of_gradients_once(values, first):
    """bf16 has no 257. A float stands for the fp32 term of a kernel that works in fp32."""
    total = _Sum(torch.empty(2, dtype=torch.bfloat16), len(values))
    for number, value in enumerate(values):
        term = torch.full((2,), value, dtype=torch.float32 if isinstance(value, float) else torch.bfloat16)
        index = () if number else first
        total.add(term[index], index)
    expected = torch.tensor([sum(values), sum(values[len(first) :])], dtype=torch.bfloat16)
    torch.testing.assert_close(total.result(), expected, rtol=0, atol=0)


def test_a_merge_into_bf16_rounds_once():
    torch.manual_seed(0)
    (out, tile_out), (lse, tile_lse) = torch.randn(2, 1, 64, 2, 8).bfloat16(), torch.randn(2, 1, 64, 2)
    tile_lse[0, 0], tile_lse[0, 1] = -torch.inf, 200
    weight = torch.sigmoid(tile_lse.double() - lse).unsqueeze(-1)
    expected = out.double().lerp(tile_out.double(), weight)
    _merge(out, lse, tile_out, tile_lse)
    assert ((out - expected).abs() <= (expected.bfloat16() - expected).abs() + 1e-6).all()


def _gradient_of_a_shared_value():
    """Each query sees itself alone, and one head's gradient is 256. Added to that in bf16, a 1 would be lost."""
    collate, ids = ds_tp.ContextParallelCollator(shared_context({"cp": 4}), cp_mode="ulysses"), in_order(1, 4)
    q, v = (torch.zeros(1, 1, heads, 1, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1))
    out = ds_tp.context_parallel_attention(q, v.detach(), v, collate({"input_ids": ids}).split, window=1)
    return float(torch.autograd.grad(out, v, out.new_tensor([256, 1, 1, 0]).view_as(out))[0])


def test_ulysses_sums_the_gradients_of_a_shared_kv_head_in_fp32():
    assert SHARED.run(4, _gradient_of_a_shared_value) == [258] * 4


def split_at(place, size, position_ids):
    return SequenceSplit(position_ids, SimpleNamespace(size=lambda: size, rank=lambda: place))


def covered(split, hops, window):
    counts = torch.zeros(*split.local_shape, split.local_shape[1], dtype=torch.long)
    for block in split.tiles(hops, window):
        area = counts[block.rows, block.queries, block.keys]
        mask = torch.ones_like(area).tril() if block.causal else torch.ones_like(area)
        mask = mask if block.window_left is None else mask.triu(-block.window_left)
        assert mask.any(2).all() and mask.any(1).all(), "a block holds a wholly masked query or key"
        assert block.window_left is None or area.shape[1] <= area.shape[2], "FlashAttention misplaces such a window"
        area += mask
    return counts


def test_blocks_cover_each_visible_pair_once_and_only_empty_hops_are_skipped():
    draw = random.Random(0)
    for seed in range(150):
        size, window = draw.randint(1, 6), draw.choice([None, draw.randint(1, 20)])
        length = 2 * size * draw.randint(1, 6)
        positions = random_samples(2, length, seed, documents=draw.choice([0, 0.1, 0.5]))["position_ids"]
        splits = [split_at(place, size, positions) for place in range(size)]
        tokens = [split.take(in_order(1, length))[0] for split in splits]
        for place, split in enumerate(splits):
            for hops in range(size):
                expected = visible(positions, window)[:, tokens[place]][:, :, tokens[place - hops]]
                assert torch.equal(covered(split, hops, window), expected.long())
        has_keys = [any(split.tiles(hops, window) for split in splits) for hops in range(size)]
        assert all(split.hops(window) == [hops for hops in range(size) if has_keys[hops]] for split in splits)


def listed(counts, indices):
    """How often a block mask's table lists each pair of blocks."""
    indices = indices.view(len(counts), -1).long()
    is_read = torch.arange(indices.shape[1]) < counts.unsqueeze(1)
    return torch.zeros(len(counts), len(counts), dtype=torch.long).scatter_add(1, indices, is_read.long())


def test_a_block_mask_holds_the_visible_pairs_and_its_blocks_agree_with_it(monkeypatch):
    monkeypatch.setattr(block_mask, "BLOCK", 4)
    draw = random.Random(0)
    for seed in range(150):
        size, window = draw.randint(1, 4), draw.choice([None, draw.randint(1, 30)])
        rows, length, place = draw.randint(1, 2), 2 * size * draw.randint(1, 13), draw.randrange(size)
        positions = random_samples(rows, length, seed, documents=draw.choice([0, 0.05, 0.5]))["position_ids"]
        split = split_at(place, size, positions)
        tokens = [split_at(rank, size, positions).take(in_order(1, length))[0] for rank in range(size)]
        for hops in range(size):
            expected = torch.block_diag(*visible(positions, window)[:, tokens[place]][:, :, tokens[place - hops]])
            tiles = split.masked_tiles(hops, window, positions.device)
            assert len(tiles) == expected.any() and tiles is split.masked_tiles(hops, window, positions.device)
            for start, stop, *tables in (tile.mask for tile in tiles):
                keys = torch.arange(len(start))
                seen = (start.unsqueeze(1) <= keys) & (keys < stop.unsqueeze(1))
                assert torch.equal(seen.nonzero(), expected.nonzero())
                pairs = seen.unfold(0, 4, 4).unfold(1, 4, 4).sum((2, 3))
                for counts, own in ((pairs, tables[:4]), (pairs.T, tables[4:])):
                    partial, full = listed(*own[:2]), listed(*own[2:])
                    assert torch.equal(full, (counts == 16).long())
                    assert (partial + full).le(1).all() and (partial + full)[counts > 0].all()
                    assert size > 1 or rows * length <= 4 or not partial[counts == 0].any()


def test_the_block_mask_of_a_million_tokens_in_short_documents_is_linear_in_size():
    (tile,) = split_at(0, 1, in_order(1, 2**20) % 1000).masked_tiles(0, None, torch.device("cpu"))
    assert sum(tensor.nbytes for tensor in tile.mask) < 10 * 2**20


def test_zigzag_gives_every_rank_the_same_work_in_one_call_a_step():
    splits = [split_at(place, 4, in_order(2, 64)) for place in range(4)]
    assert len({int(sum(covered(split, hops, None).sum() for hops in range(4))) for split in splits}) == 1
    assert all(len(split.tiles(hops, None)) == 1 for split in splits for hops in range(4))


def _collated():
    collate = ds_tp.ContextParallelCollator(context_for({"cp": 2}))
    rows = [{"input_ids": [10, 11, 12, 13, 14, 15, 16], "position_ids": [0, 1, 2, 0, 1, 2, 3]}, {"input_ids": [20, 21]}]
    with pytest.raises(ds_tp.UserError, match="Pad on the right"):
        collate({"input_ids": [[1, 2]], "attention_mask": [[0, 1]]})
    with pytest.raises(ds_tp.UserError, match="labels has shape"):
        collate({"input_ids": [[1, 2]], "labels": [[1]]})
    batch = collate(rows)
    return batch.input_ids[0].tolist(), batch.labels.tolist(), batch.position_ids[0].tolist(), batch.counted


def test_the_collator_shifts_before_it_slices():
    assert run_ranks(2, _collated) == [
        ([10, 11, 16, 0], [[11, 12, -100, -100], [21, -100, -100, -100]], [0, 1, 3, 1], 6),
        ([12, 13, 14, 15], [[-100, 14, 15, 16], [-100] * 4], [2, 0, 1, 2], 6),
    ]


def _logits_before_and_after():
    context = context_for({"cp": 4})
    samples = random_samples(1, 32, documents=[5, 13, 1, 13])
    changed = samples["input_ids"].clone()
    changed[0, 1] = (changed[0, 1] + 1) % 101
    for modes in MODES:
        model = ds_tp.parallelize(tiny_model(), context, **modes)
        before, after = (
            model(ids, position_ids=samples["position_ids"]).logits for ids in (samples["input_ids"], changed)
        )
        assert torch.equal(before[:, 5:], after[:, 5:])
        assert not torch.allclose(before[:, 4], after[:, 4])


def test_changing_one_document_leaves_the_others_logits():
    run_ranks(4, _logits_before_and_after)
