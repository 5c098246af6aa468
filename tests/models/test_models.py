"""Which models are taken, and how they are cut."""

import copy
import itertools
import json
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig

import ds_tp
from ds_tp.hf.config import read_hf_config
from ds_tp.models.measure import shape_of
from ds_tp.sharding.shape import check_fit, stage_layers
from ds_tp.sharding.source import SafetensorsSource
from ds_tp.sharding.splits import split_heads
from tests.support.families import FAMILIES
from tests.support.parity import verdict_of
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import (
    SHAPE,
    context_for,
    deepspeed_config,
    describe,
    random_samples,
    relative_error,
    shared_context,
    tiny_model,
)

RS = {"tp_mode": "reduce_scatter"}
SMOLLM2 = shape_of(
    LlamaConfig(
        hidden_size=576,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=1536,
        vocab_size=49152,
    )
)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shape_counts_the_model_s_parameters(family):
    model = tiny_model(model_type=family, **FAMILIES[family])
    assert shape_of(model.config).parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "lama"}, "no model type 'lama'. Did you mean llama"),
        ({"attention_dropout": 1.5}, "attention_dropout is 1.5"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"sliding_window": 4}, "llama has no .'sliding_window'."),
        ({"hidden_size": "wide"}, "not a valid llama config"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0; it should be a whole number from 1"),
        ({"hidden_size": -32}, "hidden_size is -32"),
        ({"intermediate_size": 44.5}, "intermediate_size is 44.5"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"model_type": "qwen2", "head_dim": 0}, "head_dim is 0"),
        ({"hidden_size": 30}, r"hidden_size \(30\) is not a multiple of num_attention_heads"),
        ({"model_type": "qwen2", "hidden_size": 2, "head_dim": None}, "less than num_attention_heads"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        ({"rope_theta": 0.0}, "rope_theta is 0.0"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ({"hidden_act": "swiglu"}, "hidden_act is 'swiglu'; transformers has gelu"),
        ({"pad_token_id": -102}, "pad_token_id is -102"),
        ({"hiden_size": 8}, "Did you mean hidden_size"),
        ({"moe_intermediate_size": 8}, "It has: attention_bias"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, named):
    with pytest.raises(ds_tp.UserError, match=named):
        read_hf_config(ds_tp.ModelConfig(overrides=SHAPE | fields))


def test_mistral_with_layer_types_is_another_family_as_in_transformers(tmp_path):
    fields = SHAPE | {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert read_hf_config(ds_tp.ModelConfig(name_or_path=tmp_path)).model_type == "ministral"


def test_every_head_is_held_and_reads_its_own_kv_head():
    for kv_heads, group, ranks in itertools.product(range(1, 6), range(1, 5), range(1, 9)):
        if ranks <= kv_heads * group:
            shares = split_heads(kv_heads * group, kv_heads, ranks)
            assert [head for share in shares for head in share.query] == list(range(kv_heads * group))
            assert all(share.query and {head // group for head in share.query} == set(share.kv) for share in shares)


def test_stages_are_balanced_with_the_head_counted():
    assert [len(layers) for layers in stage_layers(SMOLLM2, 2)] == [19, 11]  # the head costs 8 layers
    assert [len(layers) for layers in stage_layers(SMOLLM2, 4)] == [9, 10, 10, 1]


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ({"tp": 3, "cp": 4, "cp_mode": "ulysses"}, "--cp 4 --cp-mode hybrid parallelism.ulysses_size=2"),
        ({"pp": 32}, "at most 31 stages. The nearest layout that works: --tp 1 --pp 16 --cp 2"),
    ],
    ids=describe,
)
def test_a_layout_that_cannot_fit_is_refused_with_the_nearest(layout, named):
    with pytest.raises(ds_tp.UserError, match=named):
        check_fit(SMOLLM2, ds_tp.ParallelismConfig(**layout))


def test_with_more_tp_ranks_than_heads_attention_is_replicated():
    assert verdict_of({"tp": 2, **RS}, model={"num_attention_heads": 1, "num_key_value_heads": 1}, steps=1)


def _elements_read(folder):
    context = context_for({"tp": 2, "dp": 2})
    model, weights = ds_tp.open_model(str(folder))
    assert all(parameter.is_meta for parameter in model.parameters())
    whole, boxes = model.num_parameters(), []
    weights.files.read = lambda *request: boxes.append(request[2]) or SafetensorsSource.read(weights.files, *request)
    ds_tp.initialize(ds_tp.parallelize(model, context), context, deepspeed_config(3), weights=weights)
    return sum(box.size for box in boxes) / whole


def test_a_rank_reads_only_its_own_slices(tmp_path):
    tiny_model(vocab_size=96, intermediate_size=48).save_pretrained(tmp_path)  # sizes that tp 2 cuts in half
    assert run_ranks(4, _elements_read, tmp_path) == pytest.approx([0.25] * 4, abs=0.01)


def _as_in_transformers():
    context, reference, samples = context_for({"tp": 2, "cp": 2}), tiny_model(), random_samples(2, 13, masked=0.3)
    model = ds_tp.parallelize(copy.deepcopy(reference), context, **RS)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    expected = reference(**samples)
    assert_close(model(samples["input_ids"]).logits, expected.logits)
    assert_close(model(**samples).loss, expected.loss)
    with pytest.raises(ds_tp.UserError, match="ds-tp export"):
        model.save_pretrained("nowhere")

    def step(engine, own):
        loss = engine(**own).loss
        engine.backward(loss)
        engine.step()
        return loss

    assert ds_tp.verify(
        model, reference, context, deepspeed_config(accumulation=1), [samples], step=step, tolerance=1e-4
    )


def test_a_parallelized_model_is_called_as_in_transformers():
    run_ranks(4, _as_in_transformers)


def _norm_inputs_alive(recompute):
    """Of the norm before the MLP: whether its input has memory after forward, and after backward."""
    model = ds_tp.parallelize(tiny_model(num_hidden_layers=1), shared_context({}), recompute_layer=recompute)
    storages = []
    model.model.layers[0].post_attention_layernorm.register_forward_pre_hook(
        lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage()))
    )
    loss = model(**random_samples(2, 12)).loss
    after_forward = storages[0]() is not None
    loss.backward()
    return after_forward, any(storage() is not None for storage in storages)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_norm_s_input_is_freed_by_backward_and_by_recomputation(recompute):
    assert SHARED.run(1, _norm_inputs_alive, recompute)[0] == (not recompute, False)


def _error_under_autocast():
    """gpt-oss's own rotary code gives q and k in fp32. Tokens take every expert, so rounding changes no choice."""
    fields = {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 2}
    reference, samples = tiny_model(**fields), random_samples(2, 12)
    reference.set_attn_implementation("eager")
    model = ds_tp.parallelize(tiny_model(**fields), shared_context({}))
    reference(**samples).loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**samples).loss
    loss.backward()
    return relative_error(*(torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, reference)))


def test_a_model_trains_under_autocast_to_bf16_s_rounding():
    assert SHARED.run(1, _error_under_autocast)[0] < 4 * torch.finfo(torch.bfloat16).eps
