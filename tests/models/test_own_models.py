"""Losses, modules and pipelines of the user's own."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ds_tp
from ds_tp.models.reference import per_document_loss
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import context_for, deepspeed_config, describe, random_samples, shared_context, tiny_model

RS = {"tp_mode": "reduce_scatter"}


def _own_loss(layout, zero):
    context, reference = context_for(layout), tiny_model(tie_word_embeddings=True)
    model = ds_tp.parallelize(copy.deepcopy(reference), context, ds_tp.ParallelismConfig(**layout))

    def loss_fn(logprobs, samples):
        return (logprobs.sum(1) / 20 + samples["target"]).square().mean()

    def logprobs_of(model, samples):
        logits = model(samples["input_ids"]).logits[:, :-1].transpose(1, 2)
        return F.pad(-F.cross_entropy(logits, samples["labels"][:, 1:], reduction="none"), (1, 0))

    def step(engine, samples):
        if engine.global_steps == 0:  # with a shorter last micro-batch
            fewer = {name: field[:3] for name, field in samples.items()}
            assert_close(ds_tp.token_logprobs(engine, fewer), logprobs_of(reference, fewer).detach())
        return ds_tp.train_step(engine, samples, loss_fn).loss

    def reference_step(model, samples):
        loss = loss_fn(logprobs_of(model, samples), samples)
        loss.backward()
        return loss

    rows = 4 * layout.get("dp", 1)
    batches = [random_samples(rows, length, masked=0.3) | {"target": torch.arange(rows)} for length in (21, 10)]
    return ds_tp.verify(
        model,
        reference,
        context,
        deepspeed_config(zero),
        batches,
        step=step,
        reference_step=reference_step,
        tolerance=1e-4,
    )


@pytest.mark.parametrize(
    ("layout", "zero"), [({"tp": 2, "cp": 2, **RS}, 3), ({"pp": 2, "dp": 2}, 1), ({"pp": 2, "cp": 2}, 0)], ids=describe
)
def test_a_loss_on_token_logprobs_has_one_process_s_gradients(layout, zero):
    verdict = run_ranks(4, _own_loss, layout, zero)[0]
    assert verdict, str(verdict)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(11, 6), nn.LayerNorm(6), nn.Dropout(0.0)
        self.up, self.inner, self.down = nn.Linear(6, 12), nn.LayerNorm(4), nn.Linear(12, 6)

    def forward(self, ids):
        stream = self.embed(ids)
        return stream + self.drop(self.down(self.inner(self.up(self.norm(stream)).unflatten(-1, (-1, 4))).flatten(-2)))


PLAN = {
    "embed": "embedding",
    "norm": "stream",
    "drop": "dropout",
    "up": ("column", 4),
    "inner": "per_head",
    "down": ("row", 4),
}


def _planned(mode, zero):
    context = context_for({"tp": 2})
    torch.manual_seed(context.rank)  # verify must hand rank 0's weights to all
    reference = Plain()
    for plan, named in [
        (PLAN | {"nothing": "row"}, "matches no submodule"),
        ({"embed": "embedding"}, "does not place the parameter norm.weight"),
        (PLAN | {"up": "sideways"}, "'sideways' is unknown"),
        (PLAN | {"norm": "column"}, "takes an nn.Linear"),
    ]:
        with pytest.raises(ds_tp.UserError, match=named):
            ds_tp.parallelize(Plain(), context, plan=plan)
    model = ds_tp.parallelize(copy.deepcopy(reference), context, plan=PLAN, tp_mode=mode, sequence_dim=1)

    def step(engine, samples):
        stream = engine(samples["input_ids"])
        loss = (ds_tp.gather_sequence(stream, context.tp_pg, 1) if mode == "reduce_scatter" else stream).square().mean()
        engine.backward(loss)
        engine.step()
        return loss

    def reference_step(model, samples):
        loss = model(samples["input_ids"]).square().mean()
        loss.backward()
        return loss

    batches, config = (
        [random_samples(2, 8, seed, vocab=11) for seed in range(2)],
        deepspeed_config(zero, accumulation=1),
    )
    return ds_tp.verify(
        model, reference, context, config, batches, step=step, reference_step=reference_step, tolerance=1e-4
    )


@pytest.mark.parametrize(("mode", "zero"), [("all_reduce", 0), ("reduce_scatter", 1), ("reduce_scatter", 3)])
def test_any_module_is_sharded_by_a_plan(mode, zero):
    verdict = run_ranks(2, _planned, mode, zero)[0]
    assert verdict, str(verdict)


def _nested_and_thawed():
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2))).requires_grad_(False)
    model.shift = nn.Parameter(torch.zeros(2))
    plan = {"0": "stream", "0.1": "replicated", "shift": "stream"}
    ds_tp.parallelize(model, context_for({"tp": 2}), plan=plan, **RS).requires_grad_()
    vectors = model[0][0].bias, model[0][1].bias, model.shift
    sum(vectors).sum().backward()
    return [vector.grad[0].item() for vector in vectors]


def test_the_nearest_rule_decides_even_for_a_weight_thawed_later():
    assert run_ranks(2, _nested_and_thawed)[0] == [2, 1, 2]


class Nested(nn.Module):
    """`blocks.0.norm` and `blocks.0.attn.norm`, which is applied to each head, or else to the hidden states."""

    def __init__(self, per_head):
        super().__init__()
        attn = nn.ModuleDict({"q": nn.Linear(6, 8), "norm": nn.LayerNorm(4 if per_head else 6), "o": nn.Linear(8, 6)})
        self.blocks, self.per_head = nn.ModuleList([nn.ModuleDict({"norm": nn.LayerNorm(6), "attn": attn})]), per_head

    def forward(self, hidden_states):
        hidden_states, attn = self.blocks[0].norm(hidden_states), self.blocks[0].attn
        if self.per_head:
            return attn.o(attn.norm(attn.q(hidden_states).unflatten(-1, (-1, 4))).flatten(-2))
        return attn.o(attn.q(attn.norm(hidden_states)))


def _crossing_dots():
    context = shared_context({"tp": 2})
    plan = {"blocks.*.norm": "stream", "*.q": ("column", 4), "*.o": ("row", 4)}

    def assert_right(per_head, plan):
        torch.manual_seed(0)
        reference, hidden_states = Nested(per_head), torch.randn(5, 6)
        model = ds_tp.parallelize(copy.deepcopy(reference), context, plan=plan)
        for each in (model, reference):
            each(hidden_states).square().sum().backward()
        for name in ("blocks.0.norm.weight", "blocks.0.attn.norm.weight"):
            assert_close(model.get_parameter(name).grad, reference.get_parameter(name).grad)

    with pytest.raises(ds_tp.UserError, match=r"so blocks.0.attn.norm gets the rule 'stream'.*'blocks.\*.attn.norm'"):
        ds_tp.parallelize(Nested(per_head=True), context, plan=plan)
    for scaling in (nn.PReLU(), nn.Linear(4, 4)):  # a scalar, and a matrix for each head
        model = Nested(per_head=True)
        model.blocks[0].attn.norm = nn.Sequential(scaling)
        with pytest.raises(ds_tp.UserError, match=r"gives blocks.0.attn.norm the rule 'stream'. If that is applied"):
            ds_tp.parallelize(model, context, plan=plan)
    with pytest.warns(UserWarning, match="besides blocks.0.norm, it gives blocks.0.attn.norm the rule 'stream'"):
        assert_right(False, plan)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_right(True, plan | {"blocks.*.attn.norm": "per_head"})
        assert_right(False, plan | {"blocks.*.attn.norm": "stream"})


def test_a_star_that_crosses_dots_is_refused_where_it_is_wrong_and_still_works_elsewhere():
    SHARED.run(2, _crossing_dots)


def _own_pipeline():
    context = context_for({"tp": 2, "pp": 2})
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 6), nn.Linear(6, 4))
    layers = ds_tp.parallelize(copy.deepcopy(reference), context, plan={"[02]": "column", "[13]": "row"})
    model = ds_tp.pipeline_module(list(layers), context, F.mse_loss)

    def reference_step(model, samples):
        loss = F.mse_loss(model(samples["x"]), samples["y"])
        loss.backward()
        return loss

    def step(engine, samples):
        return engine.train_batch(zip(samples["x"].chunk(2), samples["y"].chunk(2), strict=True))

    batches = [{"x": torch.randn(4, 4), "y": torch.randn(4, 4)} for _ in range(2)]
    return ds_tp.verify(
        model, reference, context, deepspeed_config(), batches, step=step, reference_step=reference_step, tolerance=1e-4
    )


def test_a_pipeline_of_the_user_s_own_layers():
    verdict = run_ranks(4, _own_pipeline)[0]
    assert verdict, str(verdict)


class OwnLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, hidden_states):
        q, k, v = self.qkv(self.norm(hidden_states)).unflatten(-1, (-1, 3, 4)).permute(3, 0, 2, 1, 4)
        return hidden_states + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class OwnLanguageModel(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(11, 8), nn.ModuleList(OwnLayer() for _ in range(3))
        self.norm, self.head, self.skips = nn.LayerNorm(8), nn.Linear(8, 11, bias=False), skips
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden_states = first = self.embed(ids)
        for layer in self.layers:
            hidden_states = layer(hidden_states + first if self.skips else hidden_states)
        return self.head(self.norm(hidden_states)) / 2


LANGUAGE_PLAN = {
    "embed": "embedding",
    "layers.*.norm": "stream",
    "layers.*.qkv": ("column", 12),
    "layers.*.out": ("row", 4),
    "norm": "stream",
    "head": "column",
}


def _own_language_model(layout, skips=False):
    context, model = shared_context(layout), OwnLanguageModel(skips)
    ds_tp.parallelize(model, context, ds_tp.ParallelismConfig(**layout), plan=LANGUAGE_PLAN, sequence_dim=1)

    def reference_step(reference, samples):
        def as_transformers(input_ids, **_):
            return SimpleNamespace(logits=reference(input_ids))

        as_transformers.parameters = reference.parameters
        return per_document_loss(as_transformers, samples)

    batches = [random_samples(4, 21, seed, vocab=11, documents=0.15, masked=0.2) for seed in range(2)]
    arguments = model, OwnLanguageModel(skips), context, deepspeed_config(), batches
    try:
        return ds_tp.verify(*arguments, reference_step=reference_step, tolerance=1e-4)
    except ds_tp.UserError as error:
        return str(error)


@pytest.mark.parametrize(
    "layout", [{"tp": 2, "cp": 2}, {"tp": 2, "pp": 2, "recompute_layer": True, **RS}], ids=describe
)
def test_a_language_model_with_a_plan_gets_cp_pp_and_recomputation(layout):
    result = SHARED.run(4, _own_language_model, layout)[0]
    assert result.passed, str(result)


def test_a_pipeline_is_refused_if_a_layer_takes_more_than_the_one_before_gave():
    assert "layer 1 takes more than" in SHARED.run(2, _own_language_model, {"pp": 2}, True)[0]


def _own_language_model_in_bf16():
    context, model, ids = shared_context({"tp": 2}), OwnLanguageModel(), random_samples(4, 8, vocab=11)["input_ids"]
    expected = F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:]).item()
    ds_tp.parallelize(model, context, plan=LANGUAGE_PLAN)
    engine = ds_tp.initialize(model, context, deepspeed_config(bf16={"enabled": True}))
    return engine(ids).shape[-1], float(ds_tp.train_step(engine, {"input_ids": ids}).loss) / expected


def test_a_model_with_a_plan_keeps_its_own_forward_and_trains_in_bf16():
    widths, ratios = zip(*SHARED.run(2, _own_language_model_in_bf16), strict=True)
    assert widths == (6, 5) and ratios == pytest.approx((1, 1), rel=0.02)
