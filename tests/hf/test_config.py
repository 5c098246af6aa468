"""The config of any causal language model: overrides, refusals, and the shape that follows from it."""

import json

import pytest

import ds_tp
from ds_tp.hf.config import build_model, computed_fields, is_tested, read_hf_config
from ds_tp.models.measure import shape_of
from ds_tp.sharding.shape import check_fit
from ds_tp.training.inputs import load_inputs
from ds_tp.verification.shrink import shrink
from tests.support.families import DELTA_NET
from tests.support.tiny import SHAPE

GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 12, "vocab_size": 300}
MIXTRAL = SHAPE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1}
MAMBA = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 50}
MAMBA_2 = MAMBA | {"model_type": "mamba2", "hidden_size": 32, "state_size": 16}
MAMBA_2 |= {"num_heads": 4, "head_dim": 16, "n_groups": 1}
FEW_HEADS = SHAPE | DELTA_NET | {"num_attention_heads": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
MISTRAL_3 = {"model_type": "mistral3", "text_config": SHAPE | {"model_type": "mistral"}, "vision_config": TOWER}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


def _read(fields):
    return read_hf_config(ds_tp.ModelConfig(overrides=fields))


def _read_stored(folder, fields, **overrides):
    (folder / "config.json").write_text(json.dumps(fields))
    return read_hf_config(ds_tp.ModelConfig(name_or_path=folder, overrides=overrides))


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_dropout": 0.1},
        DYNAMIC,
        {"partial_rotary_factor": 0.5},
        {"model_type": "gemma3_text", "attn_logit_softcapping": 5.0},
        {"model_type": "phi3", "pad_token_id": 0},
    ],
)
def test_what_the_tests_do_not_cover_is_taken_but_probed(fields):
    assert is_tested(_read(SHAPE))
    assert not is_tested(_read(SHAPE | fields))


def test_an_alias_overrides_the_stored_field(tmp_path):
    assert _read_stored(tmp_path, GPT2, hidden_size=8).n_embd == 8
    assert _read_stored(tmp_path, GPT2 | {"hidden_size": 16}, n_embd=8).n_embd == 8


def test_a_nested_block_is_merged(tmp_path):
    text = _read_stored(tmp_path, MISTRAL_3, text_config={"num_hidden_layers": 5}).text_config
    assert (text.num_hidden_layers, text.hidden_size) == (5, SHAPE["hidden_size"])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
THETA = {"rope_type": "default", "rope_theta": 1e6}
MROPE = THETA | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
LOCAL = {"rope_type": "default", "rope_theta": 30.0}
TWO_TABLES = {"full_attention": THETA, "sliding_attention": LOCAL}
GEMMA = SHAPE | {"model_type": "gemma3_text", "layer_types": None}
ROPE_SOURCES = {  # a config, and its rotary settings with YaRN
    "transformers 5": (SHAPE | {"rope_parameters": THETA}, THETA | YARN),
    "transformers 4": (SHAPE | {"rope_theta": 1e6, "rope_scaling": None}, THETA | YARN),
    "both": (SHAPE | {"rope_parameters": THETA, "rope_theta": 1e6, "rope_scaling": None}, THETA | YARN),
    "scaled": (
        SHAPE | {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.0}},
        THETA | YARN | {"type": "yarn"},
    ),
    "mrope": (SHAPE | {"model_type": "qwen3_5_text", "rope_parameters": MROPE}, MROPE | YARN),
    "two tables": (GEMMA | {"rope_parameters": TWO_TABLES}, TWO_TABLES | {"full_attention": THETA | YARN}),
    "two tables, transformers 4": (
        GEMMA | {"rope_theta": 1e6, "rope_local_base_freq": 30.0},
        TWO_TABLES | {"full_attention": THETA | YARN},
    ),
}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("type_key", ["rope_type", "type"])
@pytest.mark.parametrize("source", ROPE_SOURCES)
def test_yarn_leaves_the_other_rotary_settings(tmp_path, source, spelling, type_key):
    stored, expected = ROPE_SOURCES[source]
    yarn = {type_key if name == "rope_type" else name: value for name, value in YARN.items()}
    assert _read_stored(tmp_path, stored, **{spelling: yarn}).rope_parameters == expected


@pytest.mark.parametrize(
    "stored", [{"rope_parameters": THETA | YARN | {"beta_fast": 8.0}}, {"rope_theta": 1e6, "rope_scaling": YARN}]
)
def test_a_rotary_override_changes_one_value_and_null_removes_one(tmp_path, stored):
    def rope(**overrides):
        return _read_stored(tmp_path, SHAPE | stored, **overrides).rope_parameters

    assert rope(rope_theta=5.0) == rope(rope_parameters={"rope_theta": 5.0}) == rope() | {"rope_theta": 5.0}
    assert rope(rope_scaling={"factor": 8.0}) == rope() | {"factor": 8.0}
    assert rope(rope_parameters={"beta_fast": None}) == THETA | YARN
    assert rope(rope_scaling=None) == THETA


def test_rotary_settings_are_merged_in_a_nested_block_and_for_one_layer_type(tmp_path):
    stored = MISTRAL_3 | {"text_config": MISTRAL_3["text_config"] | {"rope_parameters": THETA}}
    text = _read_stored(tmp_path, stored, text_config={"rope_scaling": YARN}).text_config
    assert text.rope_parameters == THETA | YARN
    change = {"sliding_attention": {"rope_theta": 7.0}}
    gemma = _read_stored(tmp_path, GEMMA | {"rope_parameters": TWO_TABLES}, rope_parameters=change)
    assert gemma.rope_parameters == TWO_TABLES | {"sliding_attention": LOCAL | {"rope_theta": 7.0}}


def test_null_leaves_a_field_without_a_value_unless_it_needs_one(tmp_path):
    stored = SHAPE | {"model_type": "mistral", "sliding_window": 8, "hidden_act": "gelu"}
    read = _read_stored(tmp_path, stored, sliding_window=None, hidden_act=None)
    assert (read.sliding_window, read.hidden_act) == (None, "silu")


def test_verify_shrinks_a_model_without_undoing_its_overrides(tmp_path):
    stored = SHAPE | {"rope_parameters": THETA | YARN | {"attention_factor": 3.0}}
    overrides = {"rope_parameters": {"attention_factor": None}, "rope_theta": 9e5}
    hf_config = _read_stored(tmp_path, stored, **overrides)
    model, data = {"name_or_path": tmp_path, "overrides": overrides}, {"path": __file__, "seq_len": 64}
    small, _ = shrink(ds_tp.Config(model=model, data=data, train={"steps": 1}).resolved(), hf_config, 1e9)
    rope = read_hf_config(small.model).rope_parameters
    assert "attention_factor" not in rope and rope["rope_theta"] == 9e5


@pytest.mark.parametrize(
    ("stored", "overrides", "named"),
    [
        (SHAPE, {"rope_theta": 5.0, "rope_parameters": {"rope_theta": 6.0}}, "rope_theta is set twice"),
        (SHAPE, {"rope_scaling": "yarn"}, "rope_scaling is 'yarn'; it should be a block"),
        (SHAPE, {"rope_parameters": {"full_attention": YARN}}, "only one set for all layers"),
        (GPT2, {"n_embed": 8}, "Did you mean n_embd"),
        (GPT2, {"n_embd": 8, "hidden_size": 4}, "set twice"),
        (GPT2, {"n_layer": 10**9}, "n_layer is 1000000000"),
        (GPT2, {"attn_pdrop": -1.0}, "attn_pdrop is -1.0"),
        (GPT2, {"activation_function": "swiglu"}, "activation_function is 'swiglu'"),
        (GPT2, {"n_head": 3}, "transformers cannot build it.*divisible"),
        (MISTRAL_3, {"hidden_size": 8}, "Did you mean text_config.hidden_size"),
        (MISTRAL_3, {"text_config": {"hiden_size": 8}}, "overrides.text_config: mistral has no .* hidden_size"),
        (MISTRAL_3, {"text_config": {"hidden_size": 0}}, "text_config.hidden_size is 0"),
        ({"model_type": "deepseek_v4", "partial_rotary_factor": 0.5}, {"qk_rope_head_dim": 8}, "follows from other"),
        ({"model_type": "t5"}, {}, "'t5' is an encoder-decoder"),
        ({"model_type": "vit"}, {}, "'vit' is not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, {}, "code on the hub.*model.plugins"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused_by_key(tmp_path, stored, overrides, named):
    with pytest.raises(ds_tp.UserError, match=named):
        _read_stored(tmp_path, stored, **overrides)


@pytest.mark.parametrize(
    ("stored", "key", "cure"),
    [
        ({"model_type": "opt", "layerdrop": 0.1, "num_hidden_layers": 1}, "layerdrop", 0.0),
        ({"model_type": "bert", "num_hidden_layers": 1}, "is_decoder", True),
    ],
)
def test_a_refusal_gives_the_override_that_cures_it(tmp_path, stored, key, cure):
    with pytest.raises(ds_tp.UserError, match=f"Set model.overrides.{key}={json.dumps(cure)}"):
        _read_stored(tmp_path, stored)
    assert getattr(_read_stored(tmp_path, stored, **{key: cure}), key) == cure


@pytest.mark.parametrize("fields", [GPT2, MIXTRAL, MAMBA, MISTRAL_3], ids=lambda fields: fields["model_type"])
def test_the_shape_counts_every_parameter(fields):
    hf_config = _read(fields)
    assert shape_of(hf_config).parameters == build_model(hf_config).num_parameters()


def test_flops_leave_out_towers_and_idle_experts():
    dense = shape_of(_read(SHAPE)).training_flops(9)
    routers = 6 * SHAPE["num_hidden_layers"] * MIXTRAL["num_local_experts"] * SHAPE["hidden_size"]
    assert shape_of(_read(MISTRAL_3)).training_flops(9) == dense
    assert shape_of(_read(MIXTRAL)).training_flops(9) == dense + routers


def test_flops_count_a_recurrence_s_state_and_attention_within_chunks():
    hybrid = shape_of(_read(SHAPE | DELTA_NET))
    attention, state = 4 * 4 * 8 * 10 / 2, 6 * 4 * 8 * 8
    assert hybrid.training_flops(10) == 3 * (2 * hybrid.active_weights + hybrid.head_flops + attention + state)
    assert shape_of(_read(MAMBA_2)).scans[0].flops == 4 * 64 * 16
    llama4 = {"model_type": "llama4_text", "attention_chunk_size": 4, "no_rope_layers": [1, 0]}
    pairs = (4**2 + 4**2 + 2**2) / 2 + 10**2 / 2
    assert 2 * 10 * shape_of(_read(SHAPE | llama4)).attention_flops(10) == pytest.approx(4 * 4 * 8 * pairs)


@pytest.mark.parametrize(
    ("fields", "tp", "most"),
    [(FEW_HEADS, 2, 2), (FEW_HEADS, 4, 4), (MAMBA_2, 1, 4), (MAMBA_2, 3, 1)],
    ids=["split", "replicated", "no attention", "uneven"],
)
def test_a_ulysses_group_needs_a_head_of_each_recurrence_for_each_rank(fields, tp, most):
    shape = shape_of(_read(fields))
    check_fit(shape, ds_tp.ParallelismConfig(tp=tp, cp=most, cp_mode="ulysses"))
    with pytest.raises(ds_tp.UserError, match=f"only {most} in a recurrence. The nearest layout that works: --tp {tp}"):
        check_fit(shape, ds_tp.ParallelismConfig(tp=tp, cp=2 * most, cp_mode="ulysses"))


def test_in_place_only_what_cannot_work_is_refused():
    gpt2, ulysses = shape_of(_read(GPT2)), ds_tp.ParallelismConfig(tp=2, cp=2, cp_mode="ulysses")
    check_fit(gpt2, ds_tp.ParallelismConfig(tp=4, pp=3))
    check_fit(shape_of(_read(MAMBA)), ulysses)
    for layout, named in ((ulysses, "a rank has only 1"), (ds_tp.ParallelismConfig(pp=4), "at most 3 stages")):
        with pytest.raises(ds_tp.UserError, match=named):
            check_fit(gpt2, layout)


@pytest.mark.parametrize(
    ("fields", "named"),
    [(GPT2, r"only 12 positions \(n_positions\)"), (SHAPE | DYNAMIC | {"max_position_embeddings": 12}, "dynamic rope")],
)
def test_a_sequence_that_the_positions_cannot_take_is_refused(fields, named):
    data = {"path": __file__, "seq_len": 13}
    config = ds_tp.Config(model={"overrides": fields}, data=data, train={"steps": 1})
    with pytest.raises(ds_tp.UserError, match=f"data.seq_len is 13.*{named}"):
        load_inputs(config)


def test_a_resume_compares_what_the_model_computes():
    def computed(**changes):
        return computed_fields(_read(MISTRAL_3 | {"text_config": MISTRAL_3["text_config"] | changes}).to_dict())

    assert computed(use_cache=False, initializer_range=0.5) == computed() != computed(sliding_window=3)
